//! Ties plain types to clap, so that no other module depends on it.

/// Declares options for clap, and their conversion to a plain struct with the same fields.
macro_rules! args_for {
    ($(#[$own:meta])* $name:ident => $plain:path { $($(#[$arg:meta])* $field:ident: $type:ty,)* }) => {
        #[derive(clap::Args, Default)]
        $(#[$own])*
        pub struct $name { $($(#[$arg])* pub $field: $type,)* }

        impl From<$name> for $plain {
            fn from(args: $name) -> Self {
                Self { $($field: args.$field,)* }
            }
        }
    };
}

/// Gives each variant of an enum its spelling on the command line, and perhaps a help text.
macro_rules! value_enum {
    ($type:ty: $($variant:ident $name:literal $(($help:literal))?),*) => {
        impl clap::ValueEnum for $type {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),*]
            }

            fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
                Some(match self {
                    $(Self::$variant => clap::builder::PossibleValue::new($name)$(.help($help))?,)*
                })
            }
        }
    };
}

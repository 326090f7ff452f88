//! Generates the kernels' C++ declarations from Rust types, so that the two cannot differ.

use std::sync::atomic::{AtomicU32, AtomicU64};

/// A type that the kernels can name.
pub(super) trait CType {
    fn name() -> &'static str;

    /// Such as `[32]` for an array.
    fn dimensions() -> String {
        String::new()
    }
}

impl<T: CType, const N: usize> CType for [T; N] {
    fn name() -> &'static str {
        T::name()
    }

    fn dimensions() -> String {
        format!("[{N}]{}", T::dimensions())
    }
}

macro_rules! c_types {
    ($($rust:ty => $c:expr),*) => {$(
        impl $crate::gpu::header::CType for $rust {
            fn name() -> &'static str { $c }
        }
    )*};
}

c_types!(u16 => "u16", u32 => "u32", u64 => "u64", AtomicU32 => "u32", AtomicU64 => "u64");

/// Defines `repr(C)` structs, and `struct_declarations()` with the same in C++. A `u64` that is an
/// address gives its pointer type after `as`.
macro_rules! shared_structs {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty $(as $pointer:literal)?,)* })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(bytemuck::Zeroable)]
            pub(super) struct $name { $($(#[$doc])* pub $field: $type,)* }
            $crate::gpu::header::c_types!($name => stringify!($name));
        )*

        fn struct_declarations() -> String {
            use $crate::gpu::header::CType;
            [$(format!(
                "struct {0} {{\n{1}}};\nstatic_assert(sizeof({0}) == {2}, \"\");\n",
                stringify!($name),
                [$(format!("  {} {}{};\n", [$($pointer,)? <$type>::name()][0], stringify!($field), <$type>::dimensions())),*].concat(),
                size_of::<$name>(),
            )),*].concat()
        }
    };
}

/// Declares each of these Rust constants in C++, under the same name.
macro_rules! constant_declarations {
    ($($name:ident)*) => {
        [$(format!("constexpr auto {} = {}u;\n", stringify!($name), $name)),*].concat()
    };
}

pub(super) use {c_types, constant_declarations, shared_structs};

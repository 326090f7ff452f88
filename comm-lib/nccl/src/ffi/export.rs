//! The macro that defines the library's symbols.

/// Exports functions that are written to return a `Result`. C gets an `ncclResult_t`, a panic is
/// caught, and the error message starts with the function's name. `#[unguarded]` exports a function
/// as written, for the few that return no `ncclResult_t`.
///
/// Each also gets its alias in NCCL's profiling interface (`pncclSend` for `ncclSend`), through
/// which a tool that interposes the function reaches the library. `#[no_alias]` leaves that out.
macro_rules! export {
    ($($(#[$($attribute:tt)*])* fn $name:ident $args:tt $(-> $result:ty)? $body:block)*) => {
        $(export!(@one $(#[$($attribute)*])* fn $name $args $(-> $result)? $body);)*
    };
    (@one #[doc = $doc:literal] $($function:tt)*) => { export!(@one $($function)*); };
    (@one #[unguarded] #[no_alias] $($function:tt)*) => {
        // SAFETY: only a real NCCL defines the same names, and with the same signatures.
        #[unsafe(no_mangle)]
        pub extern "C" $($function)*
    };
    (@one #[unguarded] fn $name:ident($($arg:ident: $type:ty),* $(,)?)
        $(-> $result:ty)? $body:block) => {
        export!(@one #[unguarded] #[no_alias] fn $name($($arg: $type),*) $(-> $result)? $body);
        const _: () = {
            // SAFETY: only a real NCCL defines the same alias, and with the same signature.
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            extern "C" fn alias($($arg: $type),*) $(-> $result)? {
                // `-Bsymbolic` in build.rs keeps this call from reaching an interposer.
                $name($($arg),*)
            }
        };
    };
    (@one $(#[$no_alias:ident])? fn $name:ident $args:tt -> $result:ty $body:block) => {
        export!(@one #[unguarded] $(#[$no_alias])? fn $name $args -> $crate::result::ResultCode {
            $crate::result::guard(stringify!($name), || -> $result { $body })
        });
    };
}

pub(crate) use export;

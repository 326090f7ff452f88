//! Compiles the kernels that a release carries. It needs NVRTC 12.8 or a later 12, and no GPU.

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [folder] if !folder.as_encoded_bytes().starts_with(b"-") => {
            comm_lib::internal::package_kernels(folder.as_ref()).map_err(|error| error.to_string())
        }
        _ => Err("usage: comm-kernels OUT_DIR".to_owned()),
    };
    outcome
        .inspect_err(|why| eprintln!("comm-kernels: {why}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

//! This test also makes `cargo test` build the program, which the merge check then packages.

use std::process::Command;

#[test]
fn it_tells_its_version_without_a_gpu() {
    let output = Command::new(env!("CARGO_BIN_EXE_comm-bench")).arg("--version").output().unwrap();
    let wanted = concat!("comm-bench ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), wanted.as_bytes()));
}

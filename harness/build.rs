//! Compiles the preload library, which the harness carries inside itself. Cargo cannot yet hand one
//! package another's shared library.

use std::env::var;
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=preload/src");
    let output = Path::new(&var("OUT_DIR")?).join("preload.so");
    let target = var("TARGET")?;
    if target != "x86_64-unknown-linux-gnu" {
        return Ok(std::fs::write(output, "")?);
    }
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args([
        "preload/src/lib.rs",
        "--crate-name=harness_preload",
        "--crate-type=cdylib",
        "--edition=2024",
    ]);
    rustc.args([
        "--target",
        &target,
        "-Copt-level=2",
        "-Ccodegen-units=1",
        "-Cpanic=abort",
        "-Cstrip=symbols",
    ]);
    // Debuggers unwind through its hooks.
    rustc.arg("-Cforce-unwind-tables=yes");
    // Its functions must find each other, whatever else a test has preloaded.
    rustc.arg("-Clink-arg=-Wl,-Bsymbolic");
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    match rustc.arg("-o").arg(output).status()?.success() {
        true => Ok(()),
        false => Err("the preload library did not compile".into()),
    }
}

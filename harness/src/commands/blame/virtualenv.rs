//! A virtualenv that has the packages of the user's, and keeps for itself what a step installs.

use std::os::unix::fs::symlink;
use std::path::Path;

use harness_triage::error::{At, Result};

/// A larger program is a binary, which does not name its virtualenv.
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

pub fn is_virtualenv(dir: &Path) -> bool {
    dir.join("pyvenv.cfg").is_file()
}

pub fn make_overlay(base: &Path, overlay: &Path) -> Result<()> {
    let make = || {
        std::fs::create_dir_all(overlay.join("bin"))?;
        std::fs::copy(base.join("pyvenv.cfg"), overlay.join("pyvenv.cfg"))?;
        for entry in base.join("bin").read_dir()? {
            copy_program(&entry?.path(), base, overlay)?;
        }
        for python in base.join("lib").read_dir()? {
            let packages = Path::new("lib").join(python?.file_name()).join("site-packages");
            std::fs::create_dir_all(overlay.join(&packages))?;
            // The name sorts last, so that the overlay's own editable installs come first.
            let path = serde_json::json!(base.join(&packages).to_string_lossy());
            let line = format!("import site; site.addsitedir({path})\n");
            std::fs::write(overlay.join(packages).join("~base.pth"), line)?;
        }
        symlink("lib", overlay.join("lib64"))
    };
    make().at(base)
}

/// A script's first line names the virtualenv's Python, and must name the overlay's.
fn copy_program(program: &Path, base: &Path, overlay: &Path) -> std::io::Result<()> {
    let (copy, metadata) = (
        overlay.join("bin").join(program.file_name().unwrap_or_default()),
        program.symlink_metadata()?,
    );
    if metadata.is_symlink() {
        return symlink(program.read_link()?, copy);
    }
    let is_small = metadata.is_file() && metadata.len() <= MAX_SCRIPT_BYTES;
    match is_small.then(|| std::fs::read_to_string(program)) {
        Some(Ok(script)) => {
            std::fs::write(
                &copy,
                script.replace(&*base.to_string_lossy(), &overlay.to_string_lossy()),
            )?;
            std::fs::set_permissions(copy, metadata.permissions())
        }
        _ => symlink(program, copy),
    }
}

//! Writes a first config for the project in the current directory.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::config::{Config, DEFAULT_LIST, DEFAULT_PATHS};
use crate::store::list_file::EMPTY_LIST;
use harness_triage::error::{At, Result};

const CMAKE_STEPS: &str = r#"# A new build directory when CMake's files change: an old one keeps removed programs and tests.
[[setup]]
name = "build"
run = [["cmake", "-S", ".", "-B", "{build}"]]
cache_on = ["**/CMakeLists.txt", "**/*.cmake"]

[[setup]]
name = "compile"
run = [["cmake", "{build}"], ["cmake", "--build", "{build}", "--parallel", "4"]]

"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Project {
    Pytest,
    Ctest,
    Cargo,
}

impl Project {
    const ALL: [Self; 3] = [Self::Pytest, Self::Ctest, Self::Cargo];

    fn is_here(self) -> bool {
        match self {
            Self::Pytest => Path::new("pytest.ini").exists() || has_python_tests(),
            Self::Ctest => Path::new("CMakeLists.txt").exists(),
            Self::Cargo => Path::new("Cargo.toml").exists(),
        }
    }

    fn suite(self) -> String {
        let (name, before, settings) = match self {
            Self::Pytest => {
                let mut venvs = [".venv/bin/python", "venv/bin/python"].into_iter();
                let python = venvs.find(|python| Path::new(python).exists()).unwrap_or("python3");
                ("pytest", "", format!(r#"command = ["{python}", "-m", "pytest"]"#))
            }
            Self::Ctest => {
                ("ctest", CMAKE_STEPS, "setup = [\"build\", \"compile\"]\ndir = \"{build}\"".into())
            }
            Self::Cargo => ("cargo", "", "args = [\"--workspace\"]".into()),
        };
        format!(
            "\n{before}[[suite]]\nname = \"{name}\"\nkind = \"{name}\"\n{settings}\n\
             timeout = \"10m\"  # for each test; `harness timeouts` recommends one\n\
             # jobs = 1       # if its tests cannot run side by side\n\
             # gpus = 2       # if each test needs GPUs of its own\n"
        )
    }
}

fn has_python_tests() -> bool {
    let is_own = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_foreign = name.starts_with('.')
            || ["build", "dist", "node_modules", "target", "third_party"].contains(&&*name)
            || entry.path().join("pyvenv.cfg").exists();
        entry.depth() == 0 || !is_foreign
    };
    let files = walkdir::WalkDir::new(".").max_depth(4).into_iter().filter_entry(is_own).flatten();
    files.into_iter().any(|file| {
        let name = file.file_name().to_string_lossy();
        name.starts_with("test_") && name.ends_with(".py") || name.ends_with("_test.py")
    })
}

/// Returns the names of the files that it created. It never changes an existing file.
pub fn init(wanted: &[Project]) -> Result<Vec<&'static str>> {
    if let Some(config) = Config::default_path() {
        bail!(Usage, "{} already exists; `harness doctor` checks it", config.display());
    }
    let is_taken = |project: &Project| {
        if wanted.is_empty() { project.is_here() } else { wanted.contains(project) }
    };
    let suites: String = Project::ALL.into_iter().filter(is_taken).map(Project::suite).collect();
    if suites.is_empty() {
        bail!(
            Usage,
            "this directory has no Python tests, CMakeLists.txt or Cargo.toml; name the kind with --kind"
        );
    }
    let config = format!("known = \"{DEFAULT_LIST}\"\n{suites}");
    let mut files = vec![(DEFAULT_PATHS[0], &*config)];
    if Path::new(DEFAULT_LIST).symlink_metadata().is_err() {
        files.push((DEFAULT_LIST, EMPTY_LIST));
    }
    // The config comes last, since `init` does not run again once it is there.
    for (name, text) in files.iter().rev() {
        create_atomically(name, text).at(Path::new(name))?;
    }
    let ignore = Config::cache(None).join(".gitignore");
    // The `.gitignore` is optional, so an error is ignored.
    let _ = std::fs::create_dir_all(Config::cache(None))
        .and_then(|()| std::fs::File::create_new(ignore)?.write_all(b"*\n"));
    Ok(files.into_iter().map(|(name, _)| name).collect())
}

/// Creates the file atomically, so that a full disk leaves no partial file.
fn create_atomically(name: &str, text: &str) -> std::io::Result<()> {
    let mut temporary =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(".")?;
    temporary.write_all(text.as_bytes())?;
    temporary.as_file().sync_all()?;
    Ok(temporary.persist_noclobber(name).map(drop)?)
}

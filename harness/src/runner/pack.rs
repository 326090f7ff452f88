//! A directory of built binaries, so that suites can run on a node without cargo.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::adapters::cargo::{self, TestBinary};
use super::progress::Progress;
use super::setup::Setup;
use crate::config::{Config, Runner, Suite};
use crate::files::display_path;
use crate::git::checkout::Checkout;
use harness_triage::error::{At, Result};
use harness_triage::model::Facts;

const MANIFEST: &str = "pack.json";
const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Pack {
    version: u32,
    /// By variant label. Files are relative to the pack, and packages to the suite's directory.
    test_binaries: BTreeMap<String, Vec<TestBinary>>,
    /// The content hash of the checkout that built it. Absent outside a checkout, and in old packs.
    #[serde(default)]
    pub content: Option<String>,
    /// By variant label, the facts of the `source` that the pack was built from.
    #[serde(default)]
    sources: BTreeMap<String, Facts>,
    #[serde(skip)]
    dir: PathBuf,
}

impl Pack {
    pub fn open(dir: &Path) -> Result<Self> {
        let manifest = dir.join(MANIFEST);
        let pack: Self = serde_json::from_str(&crate::files::read(&manifest)?).at(&manifest)?;
        if pack.version > VERSION {
            bail!(InvalidData, "{}: a newer harness wrote this", manifest.display());
        }
        Ok(Self { dir: dir.canonicalize().at(dir)?, ..pack })
    }

    /// Fails if the pack was built from other content. Returns a warning if that is unknown.
    pub fn check_content(&self, checkout: Option<&Checkout>) -> Result<Option<String>> {
        let dir = display_path(&self.dir);
        match (&self.content, checkout.map(Checkout::content).transpose()?) {
            (Some(packed), Some(current)) if *packed == current => Ok(None),
            (Some(_), Some(_)) => {
                let why = "was built from other content than this checkout has";
                bail!(ContentMismatch, "the pack {dir} {why}; pack again")
            }
            (None, _) => Ok(Some(format!("the pack {dir} does not say what it was built from"))),
            (_, None) => {
                Ok(Some(format!("there is no git checkout to hold the pack {dir} against")))
            }
        }
    }

    pub fn check_source(&self, suite: &str, facts: &Facts) -> Result<()> {
        let mut packed = self.sources.get(suite).into_iter().flatten();
        if let Some((name, value)) = packed.find(|(name, value)| facts.get(*name) != Some(value)) {
            let why = format!("was built from another source, with {name} {value}");
            bail!(ContentMismatch, "the pack {} {why}; pack again", display_path(&self.dir));
        }
        Ok(())
    }

    pub fn artifact(&self, step: &str, built: &Path) -> PathBuf {
        self.dir.join("artifacts").join(step).join(built.file_name().unwrap_or_default())
    }

    pub fn test_binaries(&self, suite: &str, suite_dir: &Path) -> Result<Vec<TestBinary>> {
        let missing =
            || error!(ContentMismatch, "{} was packed without this suite", self.dir.display());
        let resolve = |binary: &TestBinary| TestBinary {
            file: self.dir.join(&binary.file),
            package: suite_dir.join(&binary.package),
            ..binary.clone()
        };
        Ok(self.test_binaries.get(suite).ok_or_else(missing)?.iter().map(resolve).collect())
    }
}

/// Writes this program, the steps' artifacts and the cargo suites' test binaries to `dir`.
pub fn pack(config: &Config, suites: &[&Suite], dir: &Path) -> Result<()> {
    crate::supervisor::cancel::catch_signals()?;
    let manifest = dir.join(MANIFEST);
    // Hash first: the manifest is what excludes an earlier pack's files from the content.
    let content = Checkout::find(config)?.map(|checkout| checkout.content()).transpose()?;
    let mut pack = Pack { version: VERSION, content, dir: dir.to_owned(), ..Pack::default() };
    // A pack that is half old and half new must not be usable.
    if manifest.exists() {
        std::fs::remove_file(&manifest).at(&manifest)?;
    }
    let (progress, logs) = (Progress::new(), config.cache.join("pack-logs"));
    let mut setup = Setup::new(config, None, logs.clone(), &progress);
    setup.only_builds = true;
    let variants: Vec<_> = suites.iter().flat_map(|suite| suite.variants()).collect();
    setup.reserve(&variants);
    for variant in &variants {
        let (suite, (environment, source)) = (variant.suite, setup.prepare(variant)?);
        pack.sources.insert(variant.label.clone(), source);
        for step in config.steps_of(suite).filter(|step| step.artifact.is_some()) {
            let built = &environment.placeholders[step.name()];
            copy(built, &pack.artifact(&setup.name(step, suite, &environment), built))?;
        }
        if suite.kind != Runner::Cargo {
            continue;
        }
        let log = logs.join(format!("{}.build.log", variant.file_name()));
        let mut binaries = cargo::build(suite, &environment, &log, &progress)?;
        let subdir = variant.name.as_ref().map(|_| variant.file_name()).unwrap_or_default();
        let suite_dir = environment.dir.canonicalize().at(&environment.dir)?;
        for binary in &mut binaries {
            let name = binary.file.file_name().unwrap_or_default();
            let file = Path::new("tests").join(&subdir).join(name);
            copy(&binary.file, &dir.join(&file))?;
            binary.file = file;
            binary.package = pathdiff::diff_paths(&binary.package, &suite_dir).unwrap_or_default();
        }
        pack.test_binaries.insert(variant.label.clone(), binaries);
    }
    copy(Path::new(crate::supervisor::THIS_PROGRAM), &dir.join("harness"))?;
    std::fs::write(&manifest, serde_json::to_string_pretty(&pack).at(&manifest)?).at(&manifest)?;
    progress.clear();
    let dir = dir.display();
    progress.line(&format!(
        "Packed. Beside the same checkout, use: {dir}/harness run --prebuilt {dir}"
    ));
    Ok(())
}

/// Copies through a temporary file, since `to` may be a running program.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let dir = to.parent().unwrap_or(to);
    std::fs::create_dir_all(dir).at(dir)?;
    let temporary = tempfile::NamedTempFile::new_in(dir).at(dir)?;
    std::fs::copy(from, &temporary).at(from)?;
    temporary.persist(to).map(drop).at(to)
}

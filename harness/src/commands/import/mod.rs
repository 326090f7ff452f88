//! `import`: carries the lines of other tools' lists over to a list of known failures.

mod category;
mod deqp;
mod line;
mod overlap;
mod reason;
mod waives;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

pub use category::Category;
pub use deqp::DeqpFile;

use crate::files;
use crate::store::list_file::StoredList;
use category::Categories;
use harness_triage::error::{At, Result};
use harness_triage::known::{Condition, Document, FactMatcher, List};
use line::{Line, Meaning, NewEntry};
use overlap::Fate;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Deqp,
    Waives,
}

pub struct Options {
    pub source: Source,
    /// Without it, each file's name or content must tell.
    pub deqp_file: Option<DeqpFile>,
    /// The fact that a waive's `full:PLATFORM/` becomes.
    pub platform_fact: Option<String>,
    pub suite: Option<String>,
    pub when: Vec<(String, String)>,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Import {
    pub version: u32,
    pub list: String,
    pub written: bool,
    /// The entries that are added.
    pub edits: Vec<Addition>,
    /// The categories that are added.
    pub categories: Vec<Category>,
    /// How many of the files' entries the list had already.
    pub already_listed: usize,
    /// Lines that need no entry: another entry covers them, or they expect no failure.
    pub not_needed: Vec<Remark>,
    /// Lines that cannot be carried over. If there is one, the exit code is 1.
    pub not_imported: Vec<Remark>,
    /// What to do so that the entries take effect.
    pub notes: Vec<String>,
    /// A unified diff.
    pub diff: String,
    #[serde(skip)]
    pub text: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Addition {
    pub file: String,
    pub line: usize,
    pub key: String,
    /// As it is written in the list.
    pub entry: Map<String, Value>,
}

#[derive(Serialize, JsonSchema)]
pub struct Remark {
    pub file: String,
    pub line: usize,
    /// The line's own text.
    pub text: String,
    pub why: String,
}

/// The meaningful lines of one file.
pub struct SourceFile {
    name: String,
    lines: Vec<Line>,
}

impl Options {
    fn check(&self) -> Result<()> {
        if self.deqp_file.is_some() && self.source != Source::Deqp {
            bail!(Usage, "--as applies only to --from deqp");
        }
        if self.platform_fact.is_some() && self.source != Source::Waives {
            bail!(Usage, "--platform-fact applies only to --from waives");
        }
        for (index, (fact, value)) in self.when.iter().enumerate() {
            if self.when[..index].iter().any(|(earlier, _)| earlier == fact) {
                bail!(Usage, "--when names the fact {fact:?} twice");
            }
            Condition::new(fact, &FactMatcher::Text(value.clone()))
                .map_err(|error| error!(Usage, "--when {fact}: {error}"))?;
        }
        Ok(())
    }

    fn platform_fact(&self) -> &str {
        self.platform_fact.as_deref().unwrap_or(waives::PLATFORM_FACT)
    }

    /// Confines a line's entries to `--suite` and `--when`.
    fn confine(&self, entries: &mut [NewEntry]) -> Result<(), String> {
        for entry in entries {
            entry.suite.clone_from(&self.suite);
            for (fact, value) in &self.when {
                let own = entry.when.entry(fact.clone()).or_insert_with(|| value.clone());
                if own != value {
                    return Err(format!("it is for {fact} {own}, and --when asks for {value}"));
                }
            }
        }
        Ok(())
    }
}

pub fn read(paths: &[PathBuf], options: &Options) -> Result<Vec<SourceFile>> {
    options.check()?;
    paths.iter().map(|path| read_file(path, options)).collect()
}

fn read_file(path: &Path, options: &Options) -> Result<SourceFile> {
    let text = files::read(path)?;
    if text.contains('\0') {
        return Err("this is not text in UTF-8, or in UTF-16 with a byte order mark").at(path);
    }
    let mut lines = match options.source {
        Source::Deqp => deqp::read(path, &text, options.deqp_file)?,
        Source::Waives => waives::read(&text, options.platform_fact()),
    };
    for line in &mut lines {
        let Meaning::Entries(entries) = &mut line.meaning else { continue };
        if entries.iter().any(|entry| entry.key.contains(char::REPLACEMENT_CHARACTER)) {
            line.meaning = Meaning::Refused("the test's name is not valid UTF-8".into());
        } else if let Err(why) = options.confine(entries) {
            line.meaning = Meaning::Refused(why);
        }
    }
    Ok(SourceFile { name: files::display_path(path), lines })
}

/// Works out the edits, and writes nothing.
pub fn plan(stored: &StoredList, sources: &[SourceFile], options: &Options) -> Result<Import> {
    let list = stored.path.display().to_string();
    let faults_before = List::parse(&stored.text, &list)?.faults.len();
    let old: Value = serde_json::from_str(&stored.text).at(&stored.path)?;
    let lines = || sources.iter().flat_map(|file| file.lines.iter().map(move |line| (file, line)));
    let entries: Vec<_> = lines().flat_map(|(_, line)| line.entries()).collect();
    let mut fates = overlap::fates(&old, &entries).into_iter();

    let mut import = Import { version: 1, list, ..Import::default() };
    let (mut document, mut categories) = (Document::parse(&stored.text), Categories::of(&old));
    for (file, line) in lines() {
        let remark = |why: String| Remark {
            file: file.name.clone(),
            line: line.number,
            text: line.text.clone(),
            why,
        };
        match &line.meaning {
            Meaning::NoFailure(why) => import.not_needed.push(remark(why.clone())),
            Meaning::Refused(why) => import.not_imported.push(remark(why.clone())),
            Meaning::Entries(_) => {}
        }
        for (new, fate) in line.entries().iter().zip(&mut fates) {
            match fate {
                Fate::Listed => import.already_listed += 1,
                Fate::Covered(why) => import.not_needed.push(remark(why)),
                Fate::Refused(why) => import.not_imported.push(remark(why)),
                Fate::Added => {
                    let entry =
                        new.fields(&categories.name_for(&line.reason), line.reason.ticket());
                    document.add_entry(&new.key, &json!(entry));
                    let (file, key) = (file.name.clone(), new.key.clone());
                    import.edits.push(Addition { file, line: line.number, key, entry });
                }
            }
        }
    }
    import.categories = categories.added;
    for Category { name, description } in &import.categories {
        document.add_category(name, description);
    }
    import.text = document.to_text();
    if !import.edits.is_empty()
        && let Some(fault) = List::parse(&import.text, &import.list)?.faults.get(faults_before)
    {
        bail!(InvalidData, "the import would leave a fault in {}: {}", import.list, fault.problem);
    }
    import.notes = notes(&import.edits, options);
    import.diff = diff(stored, &import.text);
    Ok(import)
}

fn notes(edits: &[Addition], options: &Options) -> Vec<String> {
    let has = |is_it: &dyn Fn(&Map<String, Value>) -> bool| edits.iter().any(|it| is_it(&it.entry));
    let fact = options.platform_fact();
    let mut notes = Vec::new();
    match options.source {
        Source::Deqp if has(&|entry| entry.contains_key("skip")) => notes.push(
            "deqp-runner starts its own tests, so it still needs the skips file as --skips".into(),
        ),
        Source::Waives
            if fact == waives::PLATFORM_FACT
                && has(&|entry| entry.get("when").is_some_and(|when| when[fact].is_string())) =>
        {
            notes.push(format!(
                "a line with full:NAME/ applies only to runs with --fact {fact}=NAME; \
                 to go by the GPU's name instead, import with --platform-fact gpu"
            ));
        }
        _ => {}
    }
    notes
}

fn diff(stored: &StoredList, new: &str) -> String {
    let name = stored.path.display().to_string();
    let (old_name, old) = if stored.exists() { (&*name, &*stored.text) } else { ("/dev/null", "") };
    similar::TextDiff::from_lines(old, new).unified_diff().header(old_name, &name).to_string()
}

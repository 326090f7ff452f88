//! Runs the suites of a scope, one after another, into a run folder.

mod adapters;
mod environment;
mod machine;
mod pack;
mod process;
mod progress;
mod session;
mod setup;

use std::path::PathBuf;

use chrono::Utc;

pub use pack::pack;

use crate::config::{Config, FactSource, Hardware, Suite};
use crate::error::{At, Error, Result};
use crate::model::{LeftOut, Run};
use crate::record::{self, Event, PlannedSuite};
use crate::text::shown;
use machine::{Lack, Machine};
use pack::Pack;
use progress::Progress;
use session::Session;
use setup::Setup;

#[derive(clap::Args)]
pub struct Options {
    /// The run folder, which must be new or empty [default: a new one in the config's cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Use the binaries that `harness pack` wrote, and do not build them
    #[arg(long, value_name = "DIR")]
    prebuilt: Option<PathBuf>,
    /// Leave out no optional suite for lack of this hardware
    #[arg(long, value_name = "HARDWARE")]
    require: Vec<Hardware>,
    /// Of the scope's suites, run only this one
    #[arg(long = "suite", value_name = "NAME")]
    suites: Vec<String>,
    /// Run only the tests with this name, or `Class.name`
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    test: Option<String>,
}

/// A run whose input has been checked. What goes wrong from here on is no fault of usage.
pub struct Prepared<'a> {
    config: &'a Config,
    scope: &'a str,
    options: &'a Options,
    suites: Vec<&'a Suite>,
    pack: Option<Pack>,
    folder: PathBuf,
}

pub fn prepare<'a>(
    config: &'a Config,
    scope: &'a str,
    options: &'a Options,
) -> Result<Prepared<'a>> {
    let mut suites = config.suites_in(scope)?;
    if let Some(name) =
        options.suites.iter().find(|name| suites.iter().all(|suite| suite.name() != *name))
    {
        let advice = crate::text::suggest(name, suites.iter().map(|suite| suite.name()));
        return Err(Error(format!("the scope {scope:?} has no suite {name:?}; {advice}")));
    }
    suites.retain(|suite| {
        options.suites.is_empty() || options.suites.iter().any(|name| name == suite.name())
    });
    let pack = options.prebuilt.as_deref().map(Pack::open).transpose()?;
    let folder = options.out.clone().unwrap_or_else(|| {
        let name = format!("{}-{}", Utc::now().format("%Y%m%d-%H%M%S"), std::process::id());
        config.cache.join("runs").join(name)
    });
    std::fs::create_dir_all(&folder).at(&folder)?;
    if folder.read_dir().at(&folder)?.next().is_some() {
        return Err(Error(format!("{} is not empty; give --out a new folder", folder.display())));
    }
    Ok(Prepared {
        config,
        scope,
        options,
        suites,
        pack,
        folder: folder.canonicalize().at(&folder)?,
    })
}

impl Prepared<'_> {
    pub fn execute(&self, given_facts: &[(String, String)]) -> Result<Run> {
        process::catch_interrupts()?;
        let machine = Machine::inspect(&self.config.root);
        let lacks_hardware =
            |suite: &Suite| suite.requires.and_then(|hardware| machine.lacks(hardware));
        let is_optional = |suite: &Suite| {
            suite.optional
                && !suite.requires.is_some_and(|needed| self.options.require.contains(&needed))
        };
        let (mut suites, mut left_out) = (Vec::new(), Vec::new());
        for &suite in &self.suites {
            match lacks_hardware(suite) {
                Some(Lack { reason, is_sick: false }) if is_optional(suite) => {
                    left_out.push(LeftOut { suite: suite.name().into(), reason })
                }
                _ => suites.push(suite),
            }
        }

        let mut record = record::Writer::create(&self.folder)?;
        let mut facts = machine.facts.clone();
        facts.extend(self.pack.as_ref().map(|_| ("prebuilt".into(), "true".into())));
        facts.extend(given_facts.iter().cloned());
        record.write(&Event::Start {
            version: record::VERSION,
            time: Utc::now(),
            scope: self.scope.into(),
            options: self.choosing_options(),
            facts,
            suites: suites
                .iter()
                .map(|suite| PlannedSuite {
                    name: suite.name().into(),
                    minimum: if self.options.test.is_some() { 0 } else { suite.minimum.max(1) },
                })
                .collect(),
            every_suite: suites.len() == self.config.suites.len(),
            left_out,
        });

        let progress = Progress::new();
        let mut setup =
            Setup::new(self.config, self.pack.as_ref(), self.folder.join("setup"), &progress);
        for suite in suites.into_iter().take_while(|_| !process::is_interrupted()) {
            record.check()?;
            let ran = match lacks_hardware(suite) {
                Some(lack) => Err(Error(lack.reason)),
                None => self.run_suite(suite, &mut setup, &mut record, &progress, given_facts),
            };
            if let Err(Error(text)) = ran {
                record.write(&Event::Problem { suite: suite.name().into(), text });
            }
        }
        if !process::is_interrupted() {
            record.write(&Event::End { time: Utc::now() });
        }
        record.check()?;

        let path = self.folder.join(record::FILE);
        let run = record::read(std::fs::File::open(&path).at(&path)?, &path)?;
        let run = Run { source: shown(&self.folder), ..run };
        crate::report::write_junit(&run, &self.folder.join("junit.xml"))?;
        progress.finish(&format!("The run is in {}", shown(&self.folder)));
        Ok(run)
    }

    fn choosing_options(&self) -> Vec<String> {
        let is_default = Config::default_place() == Some(&self.config.file);
        let options = [
            ("--config", (!is_default).then(|| shown(&self.config.file))),
            ("--scope", Some(self.scope.to_owned())),
            ("--prebuilt", self.options.prebuilt.as_deref().map(shown)),
        ];
        options
            .into_iter()
            .filter_map(|(name, value)| Some([name.to_owned(), value?]))
            .flatten()
            .collect()
    }

    fn run_suite(
        &self,
        suite: &Suite,
        setup: &mut Setup,
        record: &mut record::Writer,
        progress: &Progress,
        given_facts: &[(String, String)],
    ) -> Result<()> {
        let environment = setup.prepare(suite, |_| true)?;
        let logs = self.folder.join("logs").join(suite.name());
        let mut session = Session {
            suite,
            environment,
            logs,
            pack: self.pack.as_ref(),
            only: self.options.test.as_deref(),
            record,
            progress,
        };
        let mut facts = crate::model::Facts::new();
        for (index, (name, source)) in suite.facts.iter().enumerate() {
            let value = match source {
                FactSource::Value(value) => value.clone(),
                FactSource::Command(words) => session
                    .output_of(session.environment.command(words)?, &format!("fact-{index}"))?,
            };
            facts.insert(name.clone(), value.trim().to_owned());
        }
        facts.extend(given_facts.iter().cloned());
        session.record.write(&Event::Facts { suite: suite.name().into(), facts });
        adapters::run(&mut session)
    }
}

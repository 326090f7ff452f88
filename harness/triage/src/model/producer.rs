//! What wrote a suite's results, and so how to run one of its tests again.

use super::{BASELINE_FILE, Facts, LIBRARY_FILE, SOURCE_COMMIT, SOURCE_DIR};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Producer {
    #[default]
    Unknown,
    Harness {
        options: Box<RunOptions>,
    },
    Tool(Dialect),
}

/// Another tool whose reports the harness reads. The reader defines each one.
#[derive(Clone, Debug)]
pub struct Dialect {
    pub name: &'static str,
    /// The command that runs a test again, from its classname, its name, and whether it is a real
    /// test and not an error outside the tests.
    pub rerun: fn(&str, &str, bool) -> Option<Vec<String>>,
}

impl PartialEq for Dialect {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// The options with which `harness run` runs the same suites on the same software again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunOptions {
    pub config: Option<String>,
    pub scope: Option<String>,
    pub prebuilt: Option<String>,
    pub virtual_gpus: Option<u8>,
    pub libraries: Vec<String>,
    pub baseline: Option<String>,
    pub source: Option<String>,
    pub include_skipped: bool,
    pub record_calls: Option<bool>,
    pub faults: Vec<String>,
}

const INCLUDE_SKIPPED: &str = "--include-skipped";
const RECORD_CALLS: [&str; 2] = ["--record-calls=false", "--record-calls"];

impl RunOptions {
    /// Drops the options that do not apply to the suite with these `facts`.
    pub fn for_suite(&self, facts: &Facts) -> Self {
        let (mut own, has) = (self.clone(), |fact| facts.contains_key(fact));
        own.libraries.retain(|_| has(LIBRARY_FILE));
        own.baseline.take_if(|_| !has(BASELINE_FILE));
        own.source.take_if(|_| !has(SOURCE_COMMIT) && !has(SOURCE_DIR));
        own
    }

    /// The command-line arguments, which records and XML also store.
    pub fn to_words(&self) -> Vec<String> {
        let gpus = self.virtual_gpus.map(|count| count.to_string());
        let options = [
            ("--config", self.config.as_slice()),
            ("--scope", self.scope.as_slice()),
            ("--prebuilt", self.prebuilt.as_slice()),
            ("--virtual-gpus", gpus.as_slice()),
            ("--library", &self.libraries),
            ("--baseline", self.baseline.as_slice()),
            ("--source", self.source.as_slice()),
            ("--inject", &self.faults),
        ];
        let pairs = options
            .iter()
            .flat_map(|(flag, values)| values.iter().map(move |value| [*flag, value]));
        let recording = self.record_calls.map(|is_on| RECORD_CALLS[usize::from(is_on)]);
        let flags = recording.into_iter().chain(self.include_skipped.then_some(INCLUDE_SKIPPED));
        pairs.flatten().chain(flags).map(Into::into).collect()
    }

    /// Reads the stored form.
    pub fn from_words(words: &[String]) -> Box<Self> {
        // The flags follow the pairs of an option and its value.
        let is_flag = |word: &String| word == INCLUDE_SKIPPED || RECORD_CALLS.contains(&&**word);
        let paired = words.iter().step_by(2).take_while(|word| !is_flag(word)).count() * 2;
        let (words, flags) = words.split_at(paired.min(words.len()));
        let has = |flag: &&str| flags.iter().any(|word| word == flag);
        let all = |flag| {
            words.chunks_exact(2).filter(move |pair| pair[0] == flag).map(|pair| pair[1].clone())
        };
        Box::new(Self {
            config: all("--config").next(),
            scope: all("--scope").next(),
            prebuilt: all("--prebuilt").next(),
            virtual_gpus: all("--virtual-gpus").find_map(|count| count.parse().ok()),
            libraries: all("--library").collect(),
            baseline: all("--baseline").next(),
            source: all("--source").next(),
            include_skipped: has(&INCLUDE_SKIPPED),
            record_calls: RECORD_CALLS.iter().position(has).map(|index| index == 1),
            faults: all("--inject").collect(),
        })
    }
}

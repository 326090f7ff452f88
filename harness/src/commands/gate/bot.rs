//! The commands that a pull-request comment can give.

use crate::config::{Config, Stage, StageTiming};
use harness_triage::error::Result;
use harness_triage::text::suggest;

pub const NAME: &str = "/bot";

pub enum Command {
    Run(BotOptions),
    Kill,
    Skip { comment: String },
    ReusePipeline,
    Help(String),
}

/// Parses the text after `/bot`. `cli` provides it, since the parser uses clap.
pub type Parser = fn(&str) -> Result<Command>;

/// The options of `/bot run`, which `/bot help` describes.
#[derive(Default)]
pub struct BotOptions {
    pub stage_list: Option<Vec<String>>,
    pub extra_stage: Option<Vec<String>>,
    pub gpu_type: Option<Vec<String>>,
    pub post_merge: bool,
    pub add_multi_gpu_test: bool,
    pub only_multi_gpu_test: bool,
    pub disable_multi_gpu_test: bool,
    pub skip_test: bool,
    pub disable_fail_fast: bool,
}

/// The text after `/bot`, if the comment starts with it. A quoted or mentioned command is ignored.
pub fn addressed(comment: &str) -> Option<&str> {
    let rest = comment.trim_start_matches(['\r', '\n']).strip_prefix(NAME)?;
    rest.chars().next().is_none_or(char::is_whitespace).then_some(rest)
}

/// Splits `--commit HASH`, which any command takes, from the rest of the command.
pub fn take_commit(text: &str) -> Result<(Option<String>, String)> {
    let line = text.lines().next().unwrap_or_default();
    let option = regex::Regex::new(r"\s(?:--|—)commit\b[= ]*(\S*)").expect("a valid pattern");
    for found in option.captures_iter(line) {
        let (range, hash) = (found.get_match().range(), found[1].trim_matches(['`', '"', '\'']));
        let (before, after) = (&text[..range.start], &text[range.end..]);
        if hash.len() >= 7 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok((Some(hash.to_ascii_lowercase()), format!("{before}{after}")));
        } else if !before.contains("--comment") {
            // Only a skip's reason may merely mention the option.
            bail!(Usage, "--commit needs at least 7 digits of a commit's hash");
        }
    }
    Ok((None, text.into()))
}

/// Splits a flag's values at commas. `A, B` may arrive as one word or as two.
fn names<'a>(flag: &str, words: &'a Option<Vec<String>>) -> Result<Vec<&'a str>> {
    let parts = words.iter().flatten().flat_map(|word| word.split(',')).map(str::trim);
    let names: Vec<_> = parts.filter(|name| !name.is_empty()).collect();
    if words.is_some() && names.is_empty() {
        bail!(Usage, "{flag} names nothing");
    }
    Ok(names)
}

impl BotOptions {
    /// No merge waits for a post-merge run, so it goes on after a failure and shows all that is
    /// broken.
    pub fn at(timing: StageTiming) -> Self {
        let is_merged = timing == StageTiming::PostMerge;
        Self { post_merge: is_merged, disable_fail_fast: is_merged, ..Self::default() }
    }

    /// The flag, if any, that keeps the run from satisfying the check.
    pub fn narrowed_by(&self) -> Option<&'static str> {
        let flags = [
            (self.skip_test, "--skip-test"),
            (self.stage_list.is_some(), "--stage-list"),
            (self.gpu_type.is_some(), "--gpu-type"),
            (self.only_multi_gpu_test, "--only-multi-gpu-test"),
            (self.disable_multi_gpu_test, "--disable-multi-gpu-test"),
        ];
        flags.into_iter().find_map(|(is_given, flag)| is_given.then_some(flag))
    }

    /// The stages that these options select, in the config's order.
    pub fn stages<'a>(&self, config: &'a Config) -> Result<Vec<&'a Stage>> {
        let listed = names("--stage-list", &self.stage_list)?;
        let extra = names("--extra-stage", &self.extra_stage)?;
        let types = names("--gpu-type", &self.gpu_type)?;
        listed.iter().chain(&extra).try_for_each(|name| config.stage(name).map(drop))?;
        let is_on = |stage: &Stage, wanted: &str| {
            stage.gpu.as_ref().is_some_and(|gpu| gpu.eq_ignore_ascii_case(wanted))
        };
        let is_unknown = |wanted: &&&str| !config.stages.iter().any(|stage| is_on(stage, wanted));
        if let Some(unknown) = types.iter().find(is_unknown) {
            let known: indexmap::IndexSet<_> =
                config.stages.iter().filter_map(|stage| stage.gpu.as_deref()).collect();
            let advice = suggest(unknown, known);
            bail!(Usage, "no stage is on the GPU type {unknown:?}; {advice}");
        }
        let takes = |stage: &Stage, post_merge: bool| {
            let is_due = stage.when == StageTiming::PreMerge || post_merge;
            let is_offered = match self.stage_list {
                Some(_) => listed.contains(&stage.name()),
                None => is_due || self.only_multi_gpu_test,
            };
            let is_barred = if stage.multi_gpu {
                self.disable_multi_gpu_test
            } else {
                self.only_multi_gpu_test
            };
            let fits = types.is_empty() || types.iter().any(|wanted| is_on(stage, wanted));
            (is_offered || stage.multi_gpu && self.add_multi_gpu_test) && fits && !is_barred
                || extra.contains(&stage.name())
        };
        let stages: Vec<_> =
            config.stages.iter().filter(|stage| takes(stage, self.post_merge)).collect();
        match (stages.is_empty(), self.narrowed_by()) {
            (true, Some(flag)) => {
                let would_help = config.stages.iter().any(|stage| takes(stage, true));
                let advice = if would_help { "; --post-merge adds some" } else { "" };
                Err(error!(Usage, "{flag} leaves no stage to run{advice}"))
            }
            (true, None) => Err(error!(Usage, "the config has no pre-merge [[stage]]")),
            (false, _) => Ok(stages),
        }
    }
}

//! The commands that a pull-request comment can give.

use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser};

use crate::config::{Config, Moment, Stage};
use crate::error::{Error, Result};
use crate::text::suggest;

const NAME: &str = "/bot";

#[derive(Parser)]
#[command(name = NAME, bin_name = NAME, about = "Commands the merge gate", flatten_help = true)]
#[command(disable_help_subcommand = true, color = clap::ColorChoice::Never)]
#[command(after_help = "With --commit HASH, a command is refused unless that is the head.")]
pub enum Command {
    /// Run the pre-merge stages
    Run(Wishes),
    /// Stop this pull request's runs
    Kill,
    /// Pass the check for this commit with nothing tested
    Skip {
        /// Why. The check shows it
        #[arg(long, value_name = "REASON")]
        comment: String,
    },
    /// Judge the latest run again, if it tested the same content
    ReusePipeline,
    #[command(hide = true)]
    Help,
}

#[derive(Args, Default)]
pub struct Wishes {
    /// Only these stages. Does not satisfy the check
    #[arg(long, value_name = "A,B", num_args = 1.., conflicts_with = "post_merge")]
    stage_list: Option<Vec<String>>,
    /// These stages too
    #[arg(long, value_name = "A,B", num_args = 1..)]
    extra_stage: Option<Vec<String>>,
    /// Only the stages on these GPUs. Does not satisfy the check
    #[arg(long, value_name = "A,B", num_args = 1..)]
    gpu_type: Option<Vec<String>>,
    /// The post-merge stages too
    #[arg(long)]
    post_merge: bool,
    /// Every multi-GPU stage too
    #[arg(long, conflicts_with_all = ["only_multi_gpu_test", "disable_multi_gpu_test"])]
    add_multi_gpu_test: bool,
    /// Only the multi-GPU stages. Does not satisfy the check
    #[arg(long, conflicts_with = "disable_multi_gpu_test")]
    only_multi_gpu_test: bool,
    /// No multi-GPU stage. Does not satisfy the check
    #[arg(long)]
    disable_multi_gpu_test: bool,
    /// Only build and list the tests. Does not satisfy the check
    #[arg(long)]
    pub skip_test: bool,
    /// Let the other jobs go on when one fails
    #[arg(long)]
    pub disable_fail_fast: bool,
}

pub fn help() -> String {
    Command::command().render_help().to_string()
}

/// What follows `/bot`, if the comment starts with it. A quoted or mentioned command is none.
pub fn addressed(comment: &str) -> Option<&str> {
    let rest = comment.trim_start_matches(['\r', '\n']).strip_prefix(NAME)?;
    rest.chars().next().is_none_or(char::is_whitespace).then_some(rest)
}

/// Splits `--commit HASH`, which any command takes, from the rest of the command.
pub fn take_commit(text: &str) -> Result<(Option<String>, String)> {
    let line = text.lines().next().unwrap_or_default();
    let option = regex::Regex::new(r"\s(?:--|—)commit\b[= ]*(\S*)").expect("a valid pattern");
    for found in option.captures_iter(line) {
        let (place, hash) = (found.get_match().range(), found[1].trim_matches(['`', '"', '\'']));
        let (before, after) = (&text[..place.start], &text[place.end..]);
        if hash.len() >= 7 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok((Some(hash.to_ascii_lowercase()), format!("{before}{after}")));
        } else if !before.contains("--comment") {
            // Only a skip's reason may merely mention the option.
            return Err(Error("--commit needs at least 7 digits of a commit's hash".into()));
        }
    }
    Ok((None, text.into()))
}

impl Command {
    /// Only the first line counts, except in a reason.
    pub fn parse(text: &str) -> Result<Self> {
        // Phones and editors curl quotes, and join two hyphens.
        let line = text.lines().next().unwrap_or_default().replace(['“', '”'], "\"");
        let words = match reason_in(text) {
            Some("") => return Err(Error("a skip needs a reason after --comment".into())),
            Some(reason) => return Ok(Self::Skip { comment: reason.to_owned() }),
            None => shlex::split(&line.replace('—', "--"))
                .ok_or_else(|| Error("a quote in the command is not closed".into()))?,
        };
        match Self::try_parse_from(std::iter::once(NAME.to_owned()).chain(words)) {
            Ok(Self::Skip { comment }) if !comment.contains(char::is_alphanumeric) => {
                Err(Error("a skip needs a reason after --comment".into()))
            }
            Ok(command) => Ok(command),
            Err(error) => match error.kind() {
                ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
                    Ok(Self::Help)
                }
                _ => Err(Error(error.to_string().trim_start_matches("error: ").trim().into())),
            },
        }
    }
}

/// A reason is prose, so it needs no quotes and may hold any.
fn reason_in(text: &str) -> Option<&str> {
    let rest = text.trim_start_matches(' ').strip_prefix("skip ")?.trim_start_matches(' ');
    let rest = rest.strip_prefix("--comment")?;
    let reason = rest.strip_prefix(|c: char| c == '=' || c.is_whitespace())?.trim();
    let unquoted = [('"', '"'), ('\'', '\''), ('“', '”')]
        .into_iter()
        .find_map(|(open, close)| reason.strip_prefix(open)?.strip_suffix(close));
    Some(unquoted.unwrap_or(reason).trim())
        .map(|reason| if reason.contains(char::is_alphanumeric) { reason } else { "" })
}

/// `A, B` may come as one word or as two.
fn names<'a>(flag: &str, words: &'a Option<Vec<String>>) -> Result<Vec<&'a str>> {
    let parts = words.iter().flatten().flat_map(|word| word.split(',')).map(str::trim);
    let names: Vec<_> = parts.filter(|name| !name.is_empty()).collect();
    match words.is_some() && names.is_empty() {
        true => Err(Error(format!("{flag} names nothing"))),
        false => Ok(names),
    }
}

impl Wishes {
    /// Nothing waits on a run after the merge, so it shows all that is broken.
    pub fn at(moment: Moment) -> Self {
        let is_merged = moment == Moment::PostMerge;
        Self { post_merge: is_merged, disable_fail_fast: is_merged, ..Self::default() }
    }

    /// The flag by which the run cannot satisfy the check.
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

    /// In the config's order.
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
            return Err(Error(format!("no stage is on the GPU type {unknown:?}; {advice}")));
        }
        let takes = |stage: &Stage, post_merge: bool| {
            let is_offered = match self.stage_list {
                Some(_) => listed.contains(&stage.name()),
                None => stage.when == Moment::PreMerge || post_merge || self.only_multi_gpu_test,
            };
            let is_barred = match stage.multi_gpu {
                true => self.disable_multi_gpu_test,
                false => self.only_multi_gpu_test,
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
                Err(Error(format!("{flag} leaves no stage to run{advice}")))
            }
            (true, None) => Err(Error("the config has no pre-merge [[stage]]".into())),
            (false, _) => Ok(stages),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_reason_arrives_as_it_was_typed(reason in "[a-z][ -~\n]{0,40}[a-z]", quoted: bool) {
            let quote = if quoted { "\"" } else { "" };
            let parsed = Command::parse(&format!(" skip --comment {quote}{reason}{quote}"));
            let arrived = matches!(parsed, Ok(Command::Skip { comment }) if comment == reason);
            prop_assert!(arrived);
        }

        #[test]
        fn no_skip_lacks_a_reason(rest in r#"( |--comment|=|"|'|\n|\\|\.|\u{200b}){0,8}"#) {
            if let Ok(Command::Skip { comment }) = Command::parse(&format!(" skip {rest}")) {
                prop_assert!(comment.contains("comment"), "{:?}", comment);
            }
        }
    }
}

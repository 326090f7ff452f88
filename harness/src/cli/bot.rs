//! Parses the `/bot` command of a pull-request comment.

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::commands::gate::bot::{BotOptions, Command, NAME};
use harness_triage::error::Result;

#[derive(Parser)]
#[command(name = NAME, bin_name = NAME, about = "Commands the merge gate", flatten_help = true)]
#[command(disable_help_subcommand = true, color = clap::ColorChoice::Never)]
#[command(after_help = "With --commit HASH, a command is refused unless that is the head.")]
enum BotCommand {
    /// Run the pre-merge stages
    Run(RunArgs),
    /// Stop this pull request's runs
    Kill,
    /// Pass the check for this commit without running tests
    Skip {
        /// The reason, which the check shows
        #[arg(long, value_name = "REASON")]
        comment: String,
    },
    /// Reuse the latest run, if it tested the same files
    ReusePipeline,
    #[command(hide = true)]
    Help,
}

args_for! {
    RunArgs => BotOptions {
        /// Only these stages. Does not satisfy the check
        #[arg(long, value_name = "A,B", num_args = 1.., conflicts_with = "post_merge")]
        stage_list: Option<Vec<String>>,
        /// Also run these stages
        #[arg(long, value_name = "A,B", num_args = 1..)]
        extra_stage: Option<Vec<String>>,
        /// Only the stages on these GPUs. Does not satisfy the check
        #[arg(long, value_name = "A,B", num_args = 1..)]
        gpu_type: Option<Vec<String>>,
        /// Also run the post-merge stages
        #[arg(long)]
        post_merge: bool,
        /// Also run every multi-GPU stage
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
        skip_test: bool,
        /// Keep the other jobs running when one fails
        #[arg(long)]
        disable_fail_fast: bool,
    }
}

/// Parses the text after `/bot`. Only its first line counts, except in a skip's reason.
pub fn parse(text: &str) -> Result<Command> {
    let skip = |comment: &str| match comment.contains(char::is_alphanumeric) {
        true => Ok(Command::Skip { comment: comment.into() }),
        false => Err(error!(Usage, "a skip needs a reason after --comment")),
    };
    if let Some(reason) = reason_in(text) {
        return skip(reason);
    }
    // Phones and editors curl quotes, and join two hyphens.
    let line = text.lines().next().unwrap_or_default().replace(['“', '”'], "\"").replace('—', "--");
    let unclosed = || error!(Usage, "a quote in the command is not closed");
    let words = shlex::split(&line).ok_or_else(unclosed)?;
    let help = || Command::Help(BotCommand::command().render_help().to_string());
    let asks_for_help =
        [ErrorKind::DisplayHelp, ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand];
    match BotCommand::try_parse_from(std::iter::once(NAME.to_owned()).chain(words)) {
        Ok(BotCommand::Skip { comment }) => skip(&comment),
        Ok(BotCommand::Run(args)) => Ok(Command::Run(args.into())),
        Ok(BotCommand::Kill) => Ok(Command::Kill),
        Ok(BotCommand::ReusePipeline) => Ok(Command::ReusePipeline),
        Ok(BotCommand::Help) => Ok(help()),
        Err(error) if asks_for_help.contains(&error.kind()) => Ok(help()),
        Err(error) => bail!(Usage, "{}", error.to_string().trim_start_matches("error: ").trim()),
    }
}

/// The reason of `skip --comment REASON`. It is prose, so it needs no quotes and may contain any.
fn reason_in(text: &str) -> Option<&str> {
    let rest = text.trim_start_matches(' ').strip_prefix("skip ")?.trim_start_matches(' ');
    let rest = rest.strip_prefix("--comment")?;
    let reason = rest.strip_prefix(|c: char| c == '=' || c.is_whitespace())?.trim();
    let unquote = |(open, close): (char, char)| reason.strip_prefix(open)?.strip_suffix(close);
    let unquoted = [('"', '"'), ('\'', '\''), ('“', '”')].into_iter().find_map(unquote);
    Some(unquoted.unwrap_or(reason).trim())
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
            let parsed = parse(&format!(" skip --comment {quote}{reason}{quote}"));
            let arrived = matches!(parsed, Ok(Command::Skip { comment }) if comment == reason);
            prop_assert!(arrived);
        }

        #[test]
        fn no_skip_lacks_a_reason(rest in r#"( |--comment|=|"|'|\n|\\|\.|\u{200b}){0,8}"#) {
            if let Ok(Command::Skip { comment }) = parse(&format!(" skip {rest}")) {
                prop_assert!(comment.contains("comment"), "{:?}", comment);
            }
        }
    }
}

//! The parts of `--help` that clap does not derive: groups of commands, examples and terms.

use clap::Command;

/// Arguments, and a remark on them.
type Example = (&'static str, &'static str);
type CommandExamples = (&'static str, &'static [Example]);

/// Each group's title, and its commands.
const GROUPS: [(&str, &[CommandExamples]); 6] = [
    (
        "Start here",
        &[
            ("init", &[("init", "write harness.toml and an empty list")]),
            ("doctor", &[("doctor --scope smoke", "check what this scope needs")]),
        ],
    ),
    (
        "Run tests",
        &[
            (
                "run",
                &[
                    ("run", "run the scope smoke, and judge it"),
                    ("run --scope all --retries 1", "run everything, and tell flaky tests apart"),
                    ("run --test test_all_reduce", "run one test, with all its parameters"),
                    ("run --base origin/main", "tell new failures from those of main"),
                    ("run --rerun-failed", "run what failed in the latest run"),
                ],
            ),
            ("list", &[("list -k broadcast", "show the tests with this text in their name")]),
            ("merge", &[("merge shard-1 shard-2", "judge two shards as one run")]),
            (
                "perf",
                &[(
                    "perf --baseline old/libnccl.so --candidate new/libnccl.so",
                    "fail if the new one is slower",
                )],
            ),
            ("pack", &[("pack dist", "build into dist/, for `run --prebuilt dist`")]),
        ],
    ),
    (
        "Look at results",
        &[
            (
                "replay",
                &[
                    ("replay c10d.xml", "judge a JUnit report that you already have"),
                    (
                        "replay --against HEAD",
                        "see what your edits to the list change in the latest run",
                    ),
                ],
            ),
            ("report", &[("report", "write report.html for the latest run")]),
            (
                "diff",
                &[
                    ("diff", "compare the last two runs"),
                    ("diff old.xml new.xml", "compare two reports"),
                ],
            ),
            (
                "history",
                &[
                    ("history test_all_reduce", "see since when a test fails"),
                    ("history import nightly/ --suite c10d", "add old reports"),
                ],
            ),
            (
                "blame",
                &[
                    (
                        "blame test_all_reduce --good v1.2",
                        "find the commit, even if the test is flaky",
                    ),
                    ("blame test_all_reduce --order", "find the tests that make it fail"),
                ],
            ),
            ("timeouts", &[("timeouts --suite c10d", "get limits from this suite's past times")]),
        ],
    ),
    (
        "Keep the list of known failures",
        &[
            (
                "status",
                &[
                    ("status", "see owners, ages, flaky tests and the trend"),
                    (
                        "status --ticket-command 'gh issue view {issue} --json state --jq .state'",
                        "find closed tickets",
                    ),
                ],
            ),
            (
                "update",
                &[
                    ("update --add --write", "list the latest run's unexpected failures"),
                    (
                        "update --tighten --prune --format markdown",
                        "preview a clean-up, as a pull request's text",
                    ),
                    (
                        "update --retire 'test_ring*' --write",
                        "remove the entries of tests that you fixed",
                    ),
                ],
            ),
            ("lint", &[("lint --deny no-cause,no-owner", "also require a cause and an owner")]),
            (
                "import",
                &[(
                    "import waives.txt --from waives --write",
                    "add TensorRT-LLM's waivers to the list",
                )],
            ),
        ],
    ),
    (
        "Gate merges",
        &[
            ("plan", &[("plan --out plan.json", "plan the pre-merge stages")]),
            ("gate", &[("gate runs/ --plan plan.json", "judge the stages' runs together")]),
        ],
    ),
    (
        "Other",
        &[
            ("schema", &[("schema known-failures", "print the list's schema, for an editor")]),
            ("completions", &[("completions bash", "print completions for bash")]),
        ],
    ),
];
/// The commands whose first example is in the top-level help.
const FIRST_STEPS: [&str; 5] = ["init", "run", "update", "status", "replay"];

const TERMS: &str = "\
Terms:
  list    known_failures.json: the failures that do not fail a run, each with its cause
  fact    a named value that describes a run, such as gpu or torch; an entry can require facts
  scope   a named selection of suites and tests, such as smoke or all
  stage   the suites that the merge gate runs on one kind of hardware
  stale   a key of the list that matches no test
  orphan  a category of the list that no entry uses

Exit codes: 0 passed, 1 failed, 2 bad usage or input, 3 incomplete (no proof)
`harness COMMAND --help` has each command's options and examples.";

fn commands() -> impl Iterator<Item = &'static CommandExamples> {
    GROUPS.iter().flat_map(|(_, commands)| *commands)
}

fn examples<'a>(examples: impl Iterator<Item = &'a Example> + Clone) -> String {
    let width =
        examples.clone().map(|(arguments, _)| arguments.len()).filter(|width| *width < 48).max();
    let width = width.unwrap_or(0);
    let lines =
        examples.map(|(arguments, remark)| format!("\n  harness {arguments:width$}  # {remark}"));
    format!("Examples:{}", String::from_iter(lines))
}

pub fn add_to(mut cli: Command) -> Command {
    let mut template = "{about}\n\n{usage-heading} {usage}\n".to_owned();
    for (title, commands) in GROUPS {
        template += &format!("\n{title}:\n");
        for (name, own) in commands {
            let about = cli.find_subcommand(name).and_then(Command::get_about).expect("a command");
            template += &format!("  {name:12} {about}\n");
            cli = cli.mut_subcommand(name, |command| command.after_help(examples(own.iter())));
        }
    }
    let first_steps = FIRST_STEPS.iter().flat_map(|step| commands().find(|(name, _)| name == step));
    let first_steps = examples(first_steps.map(|(_, own)| &own[0]).collect::<Vec<_>>().into_iter());
    cli.help_template(template + "\nOptions:\n{options}{after-help}")
        .after_help(format!("{first_steps}\n\n{TERMS}"))
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn each_command_is_in_a_group_and_its_examples_parse() {
        for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let (name, examples) =
                commands().find(|(name, _)| *name == command.get_name()).unwrap();
            for (arguments, _) in *examples {
                let words = shlex::split(&format!("harness {arguments}")).unwrap();
                assert!(words[1] == *name && Cli::try_parse_from(&words).is_ok(), "{arguments}");
            }
        }
    }
}

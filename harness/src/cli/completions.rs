//! `completions`.

use std::io::Write;

use clap::{Args, Command, CommandFactory, ValueEnum};

use super::Cli;
use super::output::Exit;
use crate::output::console::print;
use harness_triage::error::Result;

const PROGRAM: &str = env!("CARGO_PKG_NAME");

#[derive(Clone, Copy, ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

#[derive(Args)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Result<Exit> {
        let shell = match self.shell {
            Shell::Bash => clap_complete::Shell::Bash,
            Shell::Zsh => clap_complete::Shell::Zsh,
            Shell::Fish => clap_complete::Shell::Fish,
        };
        // The generator offers hidden commands too, and clap cannot remove one.
        let all = Cli::command();
        let visible = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
        let mut offered =
            Command::new(PROGRAM).version(env!("CARGO_PKG_VERSION")).subcommands(visible);
        // The generator panics on a write error, so it writes to memory.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut offered, PROGRAM, &mut script);
        print(|out| out.write_all(&script)).map(|()| Exit::Passed)
    }
}

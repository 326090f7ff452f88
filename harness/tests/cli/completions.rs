//! `completions`.

use std::process::Command;

use crate::support::{Output, Project};

#[test]
fn each_shell_gets_the_commands_of_the_help_and_no_hidden_one() {
    let project = Project::new();
    let help = project.harness(&["--help"]).stdout;
    let listed = help.lines().take_while(|line| *line != "Options:");
    let commands: Vec<_> =
        listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).collect();
    assert!(commands.contains(&"replay"), "{help}");
    for shell in ["bash", "zsh", "fish"] {
        let script = project.harness(&["completions", shell]);
        for command in &commands {
            script.is(0, command);
        }
        assert!(!script.stdout.contains("-probe"), "{shell}");
    }
    project.harness(&["completions", "elvish"]).is(2, "bash, zsh, fish");
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let project = Project::new();
    project.write("script", project.harness(&["completions", "bash"]).stdout);
    let complete = |line: &str| {
        let call = r#"source ./script; COMP_WORDS=($0); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _harness harness "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
        let mut bash = Command::new("bash");
        bash.args(["-c", call, line]).current_dir(project.path(""));
        Output::of(bash).stdout
    };
    assert_eq!(complete("harness repl"), "replay\n");
    assert_eq!(complete("harness run --web"), "--webhook\n");
    assert_eq!(complete("harness replay --webhook t"), "teams\n");
    assert_eq!(complete("harness history imp"), "import\n");
}

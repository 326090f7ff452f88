//! The config and its set-up steps.

use crate::support::{Project, passed, shell_suite};

fn with_step(step: &str) -> Project {
    let project = Project::new();
    let suite = shell_suite("s", &passed("a", "t"), "");
    project.write(
        "harness.toml",
        format!("[[setup]]\nname = 'tool'\n{step}\n{suite}setup = ['tool']\n"),
    );
    project
}

#[test]
fn a_cached_step_runs_again_when_its_input_changes_or_its_result_is_gone() {
    let project = with_step(
        "run = [['sh', '-c', 'echo ran >> count; ln -s /bin/true {tool}/my-tool']]\ncache_on = ['pins']\npath = '{tool}'\ncheck = ['my-tool']",
    );
    project.write("pins", "1").harness(&["run"]).is(0, "set-up tool: running");
    project.harness(&["run"]).is(0, "set-up tool: cached");
    project.write("pins", "2").harness(&["run"]).is(0, "set-up tool: running");
    std::fs::remove_file(project.path(".harness/setup/tool/my-tool")).unwrap();
    project.harness(&["run"]).is(0, "set-up tool: running");
    assert_eq!(project.read("count").lines().count(), 3);
}

#[test]
fn a_cached_step_can_depend_on_files_at_any_depth() {
    let project = with_step("run = [['true']]\ncache_on = ['**/*.pins']");
    project.harness(&["run"]).is(0, "set-up tool: running");
    project.write("a/b/c.pins", "1").harness(&["run"]).is(0, "set-up tool: running");
    project.write("a/c.txt", "").write(".hidden/c.pins", "");
    project.write("build/CMakeCache.txt", "").write("build/c.pins", "");
    project.harness(&["run"]).is(0, "set-up tool: cached");
    std::fs::rename(project.path("a/b/c.pins"), project.path("c.pins")).unwrap();
    project.harness(&["run"]).is(0, "set-up tool: running");
    for (files, cause) in [("**/a/c.pins", "only a file's name"), ("gone/**/*", "No such file")] {
        with_step(&format!("run = [['true']]\ncache_on = ['{files}']"))
            .harness(&["run"])
            .is(3, cause);
    }
}

#[test]
fn a_step_is_not_taken_where_the_machine_has_its_result() {
    with_step("run = [['false']]\ncheck = ['true']")
        .harness(&["run"])
        .is(0, "set-up tool: already installed on this node");
}

#[test]
fn a_failed_step_is_exit_3_with_its_log_and_is_not_cached() {
    let project =
        with_step("run = [['sh', '-c', 'echo no $0 left; exit 7', 'space']]\ncache_on = []");
    project.write(
        "harness.toml",
        project.read("harness.toml") + &shell_suite("other", &passed("a", "t"), ""),
    );
    for out in ["first", "second"] {
        let output = project.harness(&["run", "--out", out]);
        output
            .is(
                3,
                &format!(
                    "exited with code 7; the log is {out}/setup/tool.log\n    | no space left"
                ),
            )
            .is(3, "1 passed -> INCOMPLETE");
        assert_eq!(project.harness(&["replay", out]).stdout, output.stdout);
    }
    with_step("run = [['no-such-program']]")
        .harness(&["run"])
        .is(3, "could not start no-such-program");
    with_step("run = [['sleep', '600']]\ntimeout = '100ms'")
        .harness(&["run"])
        .is(3, "ran out of time");
    with_step("run = [['true']]\nartifact = 'lib.so'")
        .harness(&["run"])
        .is(3, "lib.so: No such file");
}

#[test]
fn a_faulty_config_is_exit_2_with_its_place() {
    Project::new().harness(&["run"]).is(2, "there is no harness.toml or ci/harness.toml");
    let suite = "[[suite]]\nname = 's'\nkind = 'pytest'\n";
    for (config, message) in [
        (format!("{suite}timout = '1s'"), "harness.toml:4:1: unknown field `timout`"),
        (format!("{suite}timeout = '60'"), "harness.toml:4:11: \"60\" is not a length of time"),
        (format!("{suite}setup = ['x']"), "harness.toml:4:10: there is no step \"x\""),
        (format!("{suite}optional = true"), "`optional` needs `requires`"),
        (format!("{suite}{suite}"), "harness.toml:5:8: the name \"s\" is taken"),
        (
            format!("{suite}scopes = ['smoky']"),
            "no suite is in the scope \"smoke\"; did you mean \"smoky\"?",
        ),
        (suite.replace("'s'", "'../s'"), "must start with a letter or digit"),
        (format!("{suite}timeout = {{bas = '1s'}}"), "unknown field `bas`"),
        (format!("{suite}gpus = -1"), "harness.toml:4:8: invalid"),
        (format!("{suite}jobs = 0"), "harness.toml:4:8: invalid value"),
        (
            format!("{suite}log = {{forbid = ['a(']}}"),
            "\"a(\" is not a pattern for a line: unclosed group",
        ),
        (format!(r"{suite}log = {{forbid = ['a\nb']}}"), "it has a line end"),
        (format!("{suite}matrix = {{backend = []}}"), "has no values"),
        (
            format!("{suite}[suite.matrix]\n")
                + &String::from_iter((0..70).map(|axis| format!("a{axis} = ['1', '2']\n"))),
            "harness.toml:2:8: this suite's `matrix` makes over 4096 variants",
        ),
        (format!("{suite}matrix = {{root = ['a']}}"), "the name \"root\" in `matrix` is taken"),
        (
            format!("{suite}[[suite.override]]\nwhen = {{gpus = '>many'}}"),
            "harness.toml:5:8: \">many\" is not a comparison",
        ),
        (suite.replace("pytest", "gtest"), "this suite needs a `command`"),
    ] {
        Project::new().write("harness.toml", config).harness(&["run"]).is(2, message);
    }
}

//! `perf`, on mock libraries and on times that an H100 gave.

use serde_json::{Value, json};

use crate::mocks::{add_nccl, compile};
use crate::support::{Output, Project, entry, fixture};

const GRAPH_POINTS: [&str; 4] = ["graph_1KiB", "graph_32KiB", "graph_1MiB", "graph_32MiB"];

/// `29.so` to `32.so` are NCCL 2.29.0 to 2.32.0.
fn project() -> Project {
    let project = Project::new();
    (29..=32).for_each(|minor| add_nccl(&project, &format!("{minor}.so"), 20000 + minor * 100));
    compile(&project, "bench.c", "bench", &["-ldl"]);
    project.write("noise", std::fs::read(fixture("perf/noise-nccl.txt")).unwrap());
    project
}

fn perf_with(project: &Project, variables: &[(&str, &str)], flags: &str, bench: &[&str]) -> Output {
    let flags = ["perf", "--baseline", "29.so"].into_iter().chain(flags.split_whitespace());
    let words: Vec<_> = flags.chain(["--"]).chain(bench.iter().copied()).collect();
    let mut command = project.command(&words);
    command.envs(variables.iter().copied());
    Output::of(command)
}

fn perf(project: &Project, variables: &[(&str, &str)], flags: &str) -> Output {
    perf_with(project, variables, flags, &["./bench", "{library_file}", "noise", "row"])
}

fn with_status(output: &Output, status: &str) -> Vec<String> {
    let verdict = output.value();
    let tests = verdict["tests"].as_array().unwrap().iter().filter(|test| test["status"] == status);
    tests.map(|test| test["name"].as_str().unwrap().to_owned()).collect()
}

/// Each trial starts at another place of the recording, and takes its starts in their order.
fn twenty_trials(recording: &str, variables: &[(&str, &str)], candidate: &str) -> Vec<Output> {
    let (project, noise) = (project(), std::fs::read_to_string(fixture(recording)).unwrap());
    let starts = noise.lines().count() - 1;
    let trial = |number: usize| {
        project.write("noise", &noise).write("row", (number * starts / 20).to_string());
        perf(&project, variables, &format!("--candidate {candidate} --format json --no-history"))
    };
    (0..20).map(trial).collect()
}

fn tell(what: &str, trials: &[Output]) {
    let rounds = |trial: &Output| trial.value()["tests"][0]["comparison"]["rounds"].clone();
    let told: Vec<_> =
        trials.iter().map(|trial| format!("{}/{}", trial.code, rounds(trial))).collect();
    println!("{what}, as exit code/rounds: {}", told.join(" "));
}

#[test]
fn a_tenth_more_time_in_graph_mode_is_flagged_on_recorded_noise() {
    for recording in ["perf/noise-nccl.txt", "perf/noise-comm-lib.txt"] {
        let trials = twenty_trials(recording, &[("SLOW_FROM", "23000")], "30.so");
        tell(recording, &trials);
        let is_right =
            |trial: &&Output| trial.code == 1 && with_status(trial, "unexpected") == GRAPH_POINTS;
        assert!(trials.iter().filter(is_right).count() >= 19);
    }
}

#[test]
fn a_library_passes_against_itself_on_recorded_noise() {
    for recording in ["perf/noise-nccl.txt", "perf/noise-comm-lib.txt"] {
        let trials = twenty_trials(recording, &[], "29.so");
        tell(recording, &trials);
        assert!(trials.iter().filter(|trial| trial.code == 0).count() >= 19);
    }
}

#[test]
fn a_regression_can_be_known_expire_and_be_now_passing() {
    let (project, slow) = (project(), [("SLOW_FROM", "23000")]);
    perf(&project, &slow, "--candidate 30.so --out out")
        .is(1, "slower than the baseline by")
        .is(1, "| nccl 2.30.0 | all_reduce.float32.2_ranks::graph_32MiB |")
        .is(1, "4 passed, 4 unexpected failures -> FAILED");
    let when = json!({"library_version": ">=2.30", "baseline_version": "2.29.0"});
    let fields = json!({"match": "glob", "suite": "perf", "when": when, "expires": "2999-01-01"});
    project.list(json!({"graph_*": entry(fields), "eager_2GiB": "c"}));
    // A size that this command did not time may be another's.
    project.harness(&["replay", "out", "--deny", "stale"]).is(0, "4 known failures");
    project.harness(&["replay", "out", "--as-of", "2999-01-02"]).is(1, "it expired");
    let mended = perf(&project, &[], "--candidate 31.so --format json");
    assert_eq!(with_status(mended.is(0, ""), "now_passing"), GRAPH_POINTS);
    jsonschema::validate(&project.harness(&["schema", "verdict"]).value(), &mended.value())
        .unwrap();
}

#[test]
fn an_added_regression_stays_known_until_it_grows() {
    let slow = |factor| [("SLOW_FROM", "23000"), ("FACTOR", factor)];
    for (first, alike, grown) in [("1.12", "1.25", "1.4"), ("1.8", "2.1", "2.6")] {
        let project = project();
        perf(&project, &slow(first), "--candidate 30.so --out out").is(1, "(4, in 1 group)");
        project.harness(&["update", "out", "--add", "--write"]).is(0, "Edits (4)");
        perf(&project, &slow(alike), "--candidate 30.so").is(0, "4 known failures");
        perf(&project, &slow(grown), "--candidate 30.so").is(1, "4 unexpected failures");
    }
}

#[test]
fn a_recorded_comparison_of_nccl_releases_replays() {
    Project::new()
        .harness(&["replay", &fixture("perf/releases")])
        .is(1, "eager_1KiB  | 19.89        | 23.02   | +16.4% | +8.4% to +23.0% | slower")
        .is(1, "perf: nccl 2.31.2 (")
        .is(1, "10 passed, 6 unexpected failures -> FAILED");
}

/// Runs a stand-in for nccl-tests. It prints a recording, which `edit` changes for the candidate.
fn on_nccl_tests(eager: &str, edit: &str) -> Output {
    let project = project();
    let [eager, graph] =
        [eager, "graph"].map(|name| fixture(&format!("perf/nccl-tests-{name}.txt")));
    let script = "./bench \"$1\" noise row > /dev/null\n\
        case $1 in *29.so) EDIT=;; esac\n\
        case $2$3 in -G10) sed \"$EDIT\" \"$GRAPH\";; *) sed \"$EDIT\" \"$EAGER\";; esac";
    project.write("all_reduce_perf", script);
    let variables = [("EAGER", &*eager), ("GRAPH", &*graph), ("EDIT", edit)];
    let bench = ["sh", "all_reduce_perf", "{library_file}"];
    perf_with(&project, &variables, "--candidate 30.so --format json", &bench)
}

fn baseline_times(output: &Output) -> Vec<String> {
    let describe = |test: &Value| {
        let [class, name] = ["classname", "name"].map(|field| test[field].as_str().unwrap());
        let series = class.strip_prefix("all_reduce.float.sum.").unwrap();
        format!("{series} {name} {} {}", test["comparison"]["baseline"], test["status"])
    };
    output.value()["tests"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn nccl_tests_runs_in_both_modes_and_its_table_is_read() {
    let slower_in_a_graph = on_nccl_tests("eager", "s/ 6.64 / 7.30 /");
    assert_eq!(
        baseline_times(slower_in_a_graph.is(1, "slower than the baseline by 9.9%")),
        [
            r#"2_ranks.out_of_place eager_1KiB 22.51 "passed""#,
            r#"2_ranks.in_place eager_1KiB 21.95 "passed""#,
            r#"2_ranks.out_of_place eager_1MiB 26.95 "passed""#,
            r#"2_ranks.in_place eager_1MiB 32.46 "passed""#,
            r#"2_ranks.out_of_place graph_1KiB 6.8 "passed""#,
            r#"2_ranks.in_place graph_1KiB 6.64 "unexpected""#,
            r#"2_ranks.out_of_place graph_1MiB 10.26 "passed""#,
            r#"2_ranks.in_place graph_1MiB 10.08 "passed""#,
        ]
    );
    let wide = on_nccl_tests("more-columns", "1a vm:1:1 [0] NCCL INFO a line between the rows");
    assert_eq!(
        baseline_times(wide.is(0, ""))[..2],
        [
            r#"1_ranks.out_of_place eager_1KiB 8.27 "passed""#,
            r#"1_ranks.in_place eager_1KiB 2.26 "passed""#
        ]
    );
}

/// The series of a table that both libraries print alike.
fn series_after(edit: &str) -> Output {
    let project = project();
    let script = "./bench \"$1\" noise row > /dev/null; sed -E \"$EDIT\" \"$EAGER\"";
    project.write("all_reduce_perf", script);
    let variables = [("EAGER", &*fixture("perf/nccl-tests-eager.txt")), ("EDIT", edit)];
    let bench = ["sh", "all_reduce_perf", "{library_file}", "-G"];
    perf_with(&project, &variables, "--candidate 30.so --format json", &bench)
}

#[test]
fn tags_colours_and_other_forms_of_a_table_are_read() {
    let both = ["sum.2_ranks.out_of_place", "sum.2_ranks.in_place"];
    let first_half = "s/( -1|root)( +[^ ]+){4}/\\1";
    for (edit, series) in [
        ("s/^/[1,0]<stdout>:/; s/ -1 / -1 [1,0]<stdout>:/", &both[..]),
        ("s/^/[0] /", &both),
        ("s/^/ 0: /", &both),
        ("s/^/[default0]:/", &both),
        ("s/^ *1024/\x1b[32m&/", &both),
        ("s/ sum /     /", &["2_ranks.out_of_place", "2_ranks.in_place"]),
        (&format!("s/out-of-place//; {first_half}/"), &both[1..]),
        (&format!("/^#/!{first_half} N\\/A N\\/A N\\/A N\\/A/"), &both[1..]),
    ] {
        let verdict = series_after(edit).is(0, "").value();
        let found = verdict["tests"].as_array().unwrap().iter().map(|test| &test["classname"]);
        let wanted = series.iter().map(|series| format!("all_reduce.float.{series}"));
        assert_eq!(
            json!(Vec::from_iter(found)),
            json!(Vec::from_iter(wanted.clone().chain(wanted))),
            "{edit}"
        );
    }
}

#[test]
fn a_row_behind_other_text_is_not_dropped() {
    for edit in ["s/^ *1024/connecting.../; s/[.]{3}/&1024/", "s/^ *1024/#####&/"] {
        series_after(edit).is(3, "a row is broken");
    }
}

#[test]
fn a_json_point_behind_other_text_is_not_dropped() {
    let script = "./bench {library_file} noise row | sed '1s/^/connecting.../'";
    perf_with(&project(), &[], "--candidate 30.so", &["sh", "-c", script]).is(3, "is no point");
}

#[test]
fn a_doubtful_table_of_nccl_tests_is_no_proof() {
    for (edit, why) in [
        ("s/ 21.95 / vm:1:1 [0] NCCL INFO Connected\\n 21.95 /", "a row is broken"),
        ("s/ 0    21.95 / 3    21.95 /", "it computed wrong values"),
        ("s/ 21.95 / fast /", "is no time"),
        ("s/graph: 10//", "the start for graph mode timed"),
        ("/^ *1048576/d", "the candidate has no time for"),
    ] {
        on_nccl_tests("eager", edit).is(3, why);
    }
}

#[test]
fn the_libraries_take_turns_and_the_rerun_command_works() {
    let project = project();
    let script = "./bench {library_file} noise row 2>> order";
    let flags = "--candidate 30.so --tolerance 50% --format json";
    let slow = [("SLOW_FROM", "23000"), ("FACTOR", "2")];
    let ran = perf_with(&project, &slow, flags, &["sh", "-c", script]).is(1, "").value();
    let order = project.read("order").replace("timed 22900\n", "b").replace("timed 23000\n", "c");
    assert_eq!(order, "bccbbccbbccb");
    let words = shlex::split(ran["groups"][0]["rerun"].as_str().unwrap()).unwrap();
    let words: Vec<_> = words[1..].iter().map(String::as_str).collect();
    project.harness(&words).is(0, "8 passed");
}

#[test]
fn too_much_noise_is_no_proof_and_no_entry_excuses_it() {
    let project = project();
    project.list(json!({"eager_*": entry(json!({"match": "glob"}))}));
    let noisy = perf(&project, &[], "--candidate 30.so --tolerance 0.5% --rounds 6 --format json");
    noisy.is(3, "too much noise to judge").is(3, "too noisy to judge");
    assert!(with_status(&noisy, "not_run").iter().any(|name| name.starts_with("eager")));
}

#[test]
fn rounds_that_could_show_no_slowdown_are_no_proof() {
    let twice = "./bench {library_file} noise row | sed 'p; s/all_reduce/reduce/'";
    perf_with(&project(), &[], "--candidate 30.so --rounds 6", &["sh", "-c", twice])
        .is(3, "16 points need at least 7 rounds, not 6");
}

#[test]
fn a_regression_is_not_retried() {
    let project = project();
    // Only the first comparison, of six rounds, is slow.
    let script = "echo >> starts; test $(wc -l < starts) -gt 12 || export SLOW_FROM=23000 FACTOR=3; \
        ./bench {library_file} noise row";
    let suite = format!(
        "[[suite]]\nname = 'speed'\nkind = 'perf'\nlibrary = '30.so'\n\
         command = ['sh', '-c', '{script}']\nperf = {{ baseline = '29.so', tolerance = '50%' }}"
    );
    project.write("harness.toml", suite).harness(&["run", "--retries", "1"]).is(1, "4 unexpected");
}

#[test]
fn of_several_versions_the_first_slow_one_is_named() {
    let (project, all) = (project(), "--tolerance 25% --candidate 30.so 31.so 32.so");
    let slow = [("SLOW_FROM", "23100"), ("FACTOR", "2")];
    perf(&project, &slow, all)
        .is(1, "perf: nccl 2.31.0 (")
        .is(1, "the last good one is nccl 2.30.0");
    let crashing = [slow[0], slow[1], ("CRASHES", "23000")];
    perf(&project, &crashing, all).is(1, "30.so) comes before it, and is undecided");
    let fine = perf(&project, &[], &format!("{all} --format json"));
    assert_eq!(fine.is(0, "").value()["first_slow"], Value::Null);
}

#[test]
fn a_benchmark_that_proves_nothing_is_never_green() {
    let project = project();
    project.list(json!({"outside tests": "c"}));
    perf(&project, &[("CRASHES", "23000")], "--candidate 30.so").is(1, "cannot be excused");
    let crashed = perf(&project, &[("CRASHES", "22900")], "--candidate 30.so --format json");
    let gaps = &crashed.is(3, "on the baseline, the process").value()["gaps"];
    assert_eq!(gaps.as_array().unwrap().len(), 1, "{gaps}");
    let point =
        r#"{"operation":"a","datatype":"f","ranks":2,"bytes":8,"mode":"eager","microseconds":1}"#;
    let bench = "./bench {library_file} noise row";
    for (script, why) in [
        ("./bench ./29.so noise row".to_owned(), "29.so in place of"),
        (format!("echo '{point}'"), "no test started a communicator"),
        (format!("{bench} > /dev/null"), "it printed no time"),
        (format!("{bench} | sed 's/onds\":.*/onds\":0}}/'"), "a time is not above zero"),
        (format!("{bench} | sed 's/\"graph\"/\"other\"/'"), "a line is no point"),
        (
            format!("{bench} | case {{library_file}} in *30.so) sed 1d;; *) cat;; esac"),
            "in round 1, the candidate has no time for all_reduce.float32.2_ranks::graph_1KiB",
        ),
        ("sleep 60".to_owned(), "on the baseline, timed out"),
    ] {
        let limit = if script.starts_with("sleep") { "--timeout 1s" } else { "" };
        let flags = format!("--candidate 30.so {limit}");
        perf_with(&project, &[], &flags, &["sh", "-c", &script]).is(3, why);
    }
    let eager = format!("{bench} | grep eager");
    perf_with(&project, &[], "--candidate 30.so --tolerance 50%", &["sh", "-c", &eager])
        .is(0, "the benchmark timed nothing in graph mode");
}

#[test]
fn a_perf_suite_runs_from_the_config() {
    let project = project();
    let suite = "[[suite]]\nname = 'speed'\nkind = 'perf'\nscopes = ['nightly']\nlibrary = '30.so'\n\
        command = ['sh', '-c', './bench \"$CHOSEN\" noise row']\n\
        env = { CHOSEN = '{library_file}', SLOW_FROM = '23100', FACTOR = '2' }\n";
    let with =
        |settings: &str| project.write("harness.toml", format!("{suite}perf = {{ {settings} }}"));
    with("baseline = '29.so', tolerance = '25%'").list(json!({"graph_2GiB": "c"}));
    project.run(&["--scope", "nightly"]).is(0, r#""stale":["graph_2GiB"]"#);
    project.harness(&["perf", "--candidate", "31.so"]).is(1, "4 unexpected");
    project.harness(&["perf", "--candidate", "31.so", "--baseline", "32.so"]).is(0, "8 passed");
    project.harness(&["perf", "--suite", "sped"]).is(2, "speed");
    project.harness(&["perf", "--rounds", "10"]).is(2, "`rounds` in its [suite.perf]");
    project.harness(&["perf", "--baseline", "noise"]).is(2, "noise: this is not a shared library");
    project.harness(&["perf", "--candidate", "30.so", "sh"]).is(2, "a benchmark goes after --");
    with("").harness(&["perf"]).is(3, "it has no baseline");
    with("tolerance = '5'").harness(&["perf"]).is(2, "not a percentage");
    with("rounds = 5").harness(&["perf"]).is(2, "rounds must be from 6 to 60");
    project.write("harness.toml", suite.replace("library = '30.so'", ""));
    project.harness(&["perf"]).is(2, "needs a `library`");
}

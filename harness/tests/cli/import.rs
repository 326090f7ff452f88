//! `import` of deqp-runner's files and of waives.txt.

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{Output, Project, property_cases, repository};
use harness_triage::known::UNSTATED_CAUSE;

const LIST: &str = "known_failures.json";
const FAILS: &str = "\
# What fails on the board.

# The sampler clamps too early.
# https://git.example.org/gfx/driver/-/issues/71
dEQP-VK.clamp.near,Fail
#dEQP-VK.clamp.old,Fail
dEQP-VK.clamp.far,Crash,0.25

spec@!gl 1.1@edge [2],Timeout

# #6400
dEQP-VK.blit,ExpectedFail
";
const WAIVES: &str = "\
net/test_ring.py::test_hangs SKIP (https://bugs.example.org/bug/4410)
net/test_ring.py::TestRing::test_sum[a b-1.5] XFAIL (Rounds down (see the paper))
full:DGX_H100/net/test_ring.py::test_node XFAIL # (Needs a switch)
full:sm90/net/test_ring.py::test_arch XFAIL
";

fn import(project: &Project, from: &str, arguments: &[&str]) -> Output {
    project.json(&[&["import", "--write", "--from", from], arguments].concat())
}

fn list(project: &Project) -> Value {
    serde_json::from_str(&project.read(LIST)).unwrap()
}

/// Each remark as `line: why`.
fn remarks(output: &Output, field: &str) -> Vec<String> {
    let show = |remark: &Value| format!("{}: {}", remark["line"], remark["why"].as_str().unwrap());
    output.value()[field].as_array().unwrap().iter().map(show).collect()
}

#[track_caller]
fn assert_remarks(output: &Output, field: &str, wanted: &[&str]) {
    let found = remarks(output, field);
    let fit = found.iter().zip(wanted).all(|(found, wanted)| found.starts_with(wanted));
    assert!(fit && found.len() == wanted.len(), "{found:#?}");
}

/// As `deqp-runner junit` writes it: no classname, and the status as the failure's type.
fn deqp_report(results: &[(&str, &str)]) -> String {
    let case = |(name, status): &(&str, &str)| match *status {
        "Pass" => format!("<testcase name='{name}' time='0'/>"),
        _ => format!(
            "<testcase name='{name}' time='0'><failure type='{status}' message=''/></testcase>"
        ),
    };
    let cases: String = results.iter().map(case).collect();
    format!(
        "<testsuites><testsuite id='0' name='deqp' hostname='localhost'>{cases}</testsuite></testsuites>"
    )
}

#[test]
fn a_baseline_keeps_its_statuses_reasons_and_tickets() {
    let project = Project::new();
    project.write("board-fails.txt", FAILS);
    let preview = project.harness(&["import", "board-fails.txt", "--from", "deqp"]);
    preview.is(0, "5 edits proposed; use --write").is(0, "+    \"dEQP-VK.clamp.near\": {");
    assert!(!project.path(LIST).exists());

    import(&project, "deqp", &["board-fails.txt"]).is(0, "\"written\":true");
    let (clamp, url) =
        ("sampler_clamps_too_early", "https://git.example.org/gfx/driver/-/issues/71");
    let blit = |kind| json!({"category": "issue_6400", "kind": kind, "issue": "#6400"});
    let wanted = json!({
        "tests": {
            "dEQP-VK.clamp.near": {"category": clamp, "kind": "failure", "issue": url},
            "dEQP-VK.clamp.far": {"category": clamp, "kind": "crash", "issue": url},
            "spec@!gl 1.1@edge [2]": {"category": "deqp_fails", "kind": "timeout"},
            "dEQP-VK.blit": [blit("failure"), blit("crash")],
        },
        "categories": {
            clamp: format!("The sampler clamps too early. {url}"),
            "deqp_fails": format!("{UNSTATED_CAUSE}. Imported from deqp fails."),
            "issue_6400": format!("{UNSTATED_CAUSE}. Imported with the note: #6400"),
        },
    });
    assert_eq!(list(&project), wanted);
    project.harness(&["lint"]).is(0, "valid");

    let written = project.read(LIST);
    let again = project.harness(&["import", "board-fails.txt", "--from", "deqp", "--write"]);
    again.is(0, "No edits, 5 already in the list");
    assert_eq!(project.read(LIST), written);
}

#[test]
fn entries_match_deqp_runners_report_and_nothing_more() {
    let project = Project::new();
    project.write("fails.txt", FAILS).write("flakes.txt", "wsi.swap\n^glx@(a|b)$\n");
    import(&project, "deqp", &["fails.txt", "flakes.txt"]).is(0, "");
    let results = [
        ("dEQP-VK.clamp.near", "Fail", "known"),
        ("dEQP-VK.clamp.nearer", "Fail", "unexpected"),
        ("gmem-dEQP-VK.clamp.near", "Fail", "unexpected"),
        ("dEQP-VK.clamp.far", "Fail", "unexpected"),
        ("dEQP-VK.clamp.old", "Fail", "unexpected"),
        ("dEQP-VK.blit", "Pass", "now_passing"),
        ("dEQP-VK.wsi.swapchain", "Crash", "known"),
        ("dEQP-VK.wsi.swap", "Pass", "passed"),
        ("dEQP-VK.wsi.swap.lost", "Missing", "not_run"),
        ("spec@!gl 1.1@edge [2]", "Timeout", "known"),
        ("dEQP-VK.wsi_swap", "Fail", "unexpected"),
        ("glx@b", "Fail", "known"),
        ("glx@bc", "Fail", "unexpected"),
    ];
    project.write("run.xml", deqp_report(&results.map(|(name, status, _)| (name, status))));
    let replay = project.json(&["replay", "run.xml"]).value();
    for (name, _, wanted) in results {
        let test = replay["tests"].as_array().unwrap().iter().find(|test| test["name"] == name);
        assert_eq!(test.unwrap()["status"], wanted, "{name}");
    }
    let crashes = [("dEQP-VK.clamp.far", "Crash"), ("dEQP-VK.clamp.near", "Crash")];
    let replay = project.write("run.xml", deqp_report(&crashes)).json(&["replay", "run.xml"]);
    let wanted = ["dEQP-VK.clamp.far known crash", "dEQP-VK.clamp.near unexpected crash"];
    assert_eq!(replay.statuses(), wanted);
}

proptest! {
    #![proptest_config(property_cases(25))]

    /// deqp-runner's rule: search anywhere, with literal dots if nothing else is special.
    #[test]
    fn flakes_excuse_exactly_what_deqp_runner_would(
        patterns in prop::collection::vec(
            r"(\(\?i\))?(\^|\^\?|\.\*)?[ab](a|B|\.|\\\.|\\\.\*|\.\*|\|a|\|\^b|\$\|b|\(a\|b\)|\[ab\]|b\?){0,3}\$?",
            1..4,
        ),
        names in prop::collection::btree_set("[abB.]{1,6}", 30),
    ) {
        let project = Project::new();
        let results: Vec<_> = names.iter().map(|name| (name.as_str(), "Fail")).collect();
        project.write("flakes.txt", patterns.join("\n")).write("run.xml", deqp_report(&results));
        // `lint` accepts a pattern that matches any test only within a suite.
        import(&project, "deqp", &["flakes.txt", "--suite", "s"]).is(0, "");
        project.harness(&["lint"]).is(0, "valid");
        let expression = |line: &String| match line.contains(|c| r"*+?()[]{}|^$\".contains(c)) {
            true => line.clone(),
            false => regex::escape(line),
        };
        let flakes = regex::RegexSet::new(patterns.iter().map(expression)).unwrap();
        let replay = project.json(&["replay", "run.xml", "--suite", "s"]).value();
        prop_assert_eq!(replay["tests"].as_array().unwrap().len(), names.len());
        for test in replay["tests"].as_array().unwrap() {
            let name = test["name"].as_str().unwrap();
            prop_assert_eq!(test["status"] == "known", flakes.is_match(name), "{}", name);
        }
    }
}

#[test]
fn only_a_piglit_name_keeps_a_space_at_its_end() {
    let project = Project::new();
    project.write("fails.txt", "spec@storage@3D ,Fail\ndEQP-VK.a ,Fail");
    import(&project, "deqp", &["fails.txt"]).is(0, "");
    project.write("run.xml", deqp_report(&[("spec@storage@3D ", "Fail"), ("dEQP-VK.a", "Fail")]));
    project.harness(&["replay", "run.xml"]).is(0, "2 known failures");
}

#[test]
fn the_kind_of_a_deqp_file_comes_from_the_option_its_name_or_its_rows() {
    let entry = |name: &str, text: &str, more: &[&str]| {
        let project = Project::new();
        import(project.write(name, text), "deqp", &[&[name], more].concat()).is(0, "");
        list(&project)["tests"].as_object().unwrap().values().next().unwrap().clone()
    };
    assert_eq!(entry("flakes/GPU-SKIPS.TXT", "a.b", &[])["skip"], true);
    assert_eq!(entry("gpu_flakes.txt", "a.b", &[])["flaky"], true);
    assert_eq!(entry("results.csv", "a.b,Crash", &[])["kind"], "crash");
    assert_eq!(entry("skips.txt", "a.b", &["--as", "flakes"])["flaky"], true);

    let project = Project::new();
    for name in ["slow.txt", "flakes-and-skips.txt"] {
        let output = import(project.write(name, "a.b"), "deqp", &[name]);
        output.is(2, &format!("{name}: its name does not say")).is(2, "--as flakes");
    }
    import(&project, "waives", &["slow.txt", "--as", "skips"]).is(2, "only to --from deqp");
    import(&project, "deqp", &["absent-fails.txt"]).is(2, "absent-fails.txt: No such file");
    import(project.write("fails.zst", b"(\xb5/\xfd\0"), "deqp", &["fails.zst"]).is(2, "not text");
    assert!(!project.path(LIST).exists());
}

#[test]
fn deqp_lines_that_cannot_be_carried_over_are_named() {
    let project = Project::new();
    project
        .write("fails.txt", b"a,Fail\nb\nc,Flail\nd,Missing\na,Crash\ne,Pass\na,Fail\n\xff,Fail");
    let output = import(&project, "deqp", &["fails.txt"]);
    let wanted = [
        "2: a line of a fails file must be",
        "3: \"Flail\" is not a status",
        "4: Missing in a baseline excuses no",
        "5: line 1 gives this test another",
        "8: the test's name is not valid",
    ];
    assert_remarks(output.is(1, ""), "not_imported", &wanted);
    assert_remarks(&output, "not_needed", &["6: Pass is not", "7: an earlier line"]);

    project.write("skips.txt", "x)(y\nx,Fail\nmore.txt\n.*\nslow.one\nslow.one.more\n");
    let output = import(&project, "deqp", &["skips.txt"]);
    let wanted = [
        "1: \"x)(y\" is not a regular expression",
        "2: it has a status",
        "3: it includes another file",
        "4: the key \".*\" matches any test",
    ];
    assert_remarks(output.is(1, ""), "not_imported", &wanted);
    assert_remarks(&output, "not_needed", &["6: the entry for \"*slow.one*\" covers it"]);
    assert_eq!(
        Vec::from_iter(list(&project)["tests"].as_object().unwrap().keys()),
        ["a", "*slow.one*"]
    );
    project.harness(&["lint"]).is(0, "valid");
    for format in ["text", "markdown"] {
        let arguments = ["import", "skips.txt", "--from", "deqp", "--format", format];
        project.harness(&arguments).is(1, "skips.txt:3: it includes").is(1, "4 lines not imported");
    }
}

#[test]
fn an_existing_list_keeps_its_bytes_and_its_narrower_entries() {
    let project = Project::new();
    let old = "\u{feff}{\r\n\t\"tests\": {\r\n\t\t\"tight\": {\"category\": \"slow\", \"kind\": \"failure\", \"message\": \"x=1\"},\r\n\
        \t\t\"bare\" : \"slow\"\r\n\t},\r\n\t\"categories\": {\r\n\t\t\"slow\": \"Ours.\"\r\n\t}\r\n}";
    project
        .write(LIST, old)
        .write("fails.txt", "# Slow\ntight,Fail\nbare,Crash\nnew,Fail\nA.bare,Fail");
    let output = import(&project, "deqp", &["fails.txt"]);
    let wanted = ["2: it would shadow the list's entry for \"tight\"", "5: `lint` would call it"];
    assert_remarks(output.is(1, ""), "not_imported", &wanted);
    assert_remarks(&output, "not_needed", &["3: the entry for \"bare\" covers it"]);
    let entry = "\"slow\",\r\n\t\t\"new\": {\"category\": \"slow_2\", \"kind\": \"failure\"}\r\n";
    let wanted = old.replace("\"slow\"\r\n", entry);
    assert_eq!(
        project.read(LIST),
        wanted.replace("Ours.\"", "Ours.\",\r\n\t\t\"slow_2\": \"Slow\"")
    );
    project.harness(&["lint"]).is(0, "valid");

    import(project.write(LIST, "{\"tests\": 1"), "deqp", &["fails.txt"]).is(2, "is broken");
    assert_eq!(project.read(LIST), "{\"tests\": 1");
}

#[test]
fn suite_and_when_confine_the_entries_and_choose_the_list() {
    let project = Project::new();
    let config = "[[suite]]\nname = 'vk'\nkind = 'command'\ncommand = ['true']\nknown = 'vk.json'";
    project.write("harness.toml", config).write("fails.txt", "a,Fail");
    for board in ["board=one", "board=two"] {
        import(&project, "deqp", &["fails.txt", "--suite", "vk", "--when", board]).is(0, "");
    }
    project.write("run.xml", deqp_report(&[("a", "Fail")]));
    for (board, code) in [("board=one", 0), ("board=two", 0), ("board=three", 1)] {
        project.harness(&["replay", "run.xml", "--suite", "vk", "--fact", board]).is(code, "");
    }
    assert!(project.read("vk.json").contains("\"suite\": \"vk\"") && !project.path(LIST).exists());
    import(&project, "deqp", &["fails.txt", "--when", "gpus=>x"]).is(2, "--when gpus:");
}

#[test]
fn waives_match_a_real_pytest_run() {
    let project = Project::new();
    let ring = "import os, pytest\n\
        class TestRing:\n  @pytest.mark.parametrize('n', ['a b-1.5', 'other'])\n  def test_sum(self, n): assert 0\n\
        def test_node(): assert 0\ndef test_arch(): assert 0\ndef test_dies(): os.abort()\n\
        def test_hangs(): open('started', 'w')\n\
        @pytest.mark.parametrize('n', [1])\ndef test_many(n): assert 0\n";
    let unit = "import pytest\n@pytest.mark.parametrize('n', [1])\ndef test_f(n): assert 0\n\
        def test_f2(): assert 0\nclass TestC:\n  def test_m(self): assert 0\n";
    let wrapper = "import pytest\n@pytest.mark.parametrize('case', ['unittest/ops -k \"a\"', 'unittest/ops'])\n\
        def test_unittests_v2(case): assert 0\n";
    let more = "net/test_ring.py::test_dies XFAIL\nnet/test_ring.py::test_many XFAIL\n\
        unittest/test_unit.py::test_f XFAIL\nunittest/test_unit.py::TestC XFAIL\n\
        unittest/test_file.py XFAIL\nunittest/ops -k \"a\" XFAIL\n";
    project.write("net/test_ring.py", ring).write("test_unittests.py", wrapper);
    project.write("unittest/test_unit.py", unit).write("waives.txt", [WAIVES, more].concat());
    project.write("unittest/test_file.py", "def test_in(): assert 0");
    project.write("unittest/test_file2.py", "def test_out(): assert 0");
    project.with_pytest("", "");
    import(&project, "waives", &["waives.txt"]).is(0, "--fact platform=NAME");
    project.harness(&["lint"]).is(0, "valid");
    let run = project.run(&["--fact", "platform=DGX_H100", "--fact", "arch=sm_100"]);
    let wanted = [
        "test_arch unexpected failure",
        "test_dies unexpected crash",
        "test_f2 unexpected failure",
        "test_f[1] known failure",
        "test_hangs skipped",
        "test_in known failure",
        "test_m known failure",
        "test_many[1] unexpected failure",
        "test_node known failure",
        "test_out unexpected failure",
        "test_sum[a b-1.5] known failure",
        "test_sum[other] unexpected failure",
        "test_unittests_v2[unittest/ops -k \"a\"] known failure",
        "test_unittests_v2[unittest/ops] unexpected failure",
    ];
    assert_eq!(run.statuses(), wanted);
    assert!(!project.path("started").exists());
}

#[test]
fn waives_keep_their_platforms_reasons_and_tickets() {
    let project = Project::new();
    import(project.write("w", WAIVES), "waives", &["w", "--platform-fact", "gpu"]).is(0, "");
    let wanted = json!({
        "net/test_ring.py::test_hangs":
            {"category": "bugs_4410", "skip": true, "issue": "https://bugs.example.org/bug/4410"},
        "net/test_ring.py::TestRing::test_sum[a b-1.5]":
            {"category": "rounds_down_see_paper", "kind": "failure"},
        "net/test_ring.py::test_node":
            {"category": "needs_switch", "kind": "failure", "when": {"gpu": "DGX_H100"}},
        "net/test_ring.py::test_arch":
            {"category": "waives", "kind": "failure", "when": {"arch": "sm_90"}},
    });
    let list = list(&project);
    assert_eq!(list["tests"], wanted);
    assert_eq!(list["categories"]["rounds_down_see_paper"], "Rounds down (see the paper)");
    assert!(list["categories"]["bugs_4410"].as_str().unwrap().starts_with(UNSTATED_CAUSE));
}

#[test]
fn waives_that_cannot_be_carried_over_are_named() {
    let lines = [
        ("t.py::a", "it does not end in SKIP"),
        ("t.py::b SKIP because", "it does not end in SKIP"),
        ("t.py::c TIMEOUT (90)", "a time limit belongs"),
        ("t.py::d UNSTABLE (often)", "UNSTABLE only marks"),
        ("t.py SKIP", "outside unittest/"),
        ("t.py::e ISOLATION SKIP", "outside unittest/"),
        ("t.py::f SKIP (https://example.org/1#note)", "its reason has no closing"),
        ("full:A,B/t.py::g SKIP", "full: must be followed"),
        ("full:t.py::h SKIP", "full: must be followed"),
        ("t.py::kept SKIP", "line 18 replaces it"),
        ("% if arm:", "it depends on a Mako"),
        ("t.py::i SKIP", "it depends on a Mako"),
        ("% endif", "it depends on a Mako"),
        ("t.py::j[${size}] SKIP", "it depends on a Mako"),
        ("<%doc>", "it depends on a Mako"),
        ("t.py::k SKIP", "it depends on a Mako"),
        ("</%doc>", "it depends on a Mako"),
    ];
    let project = Project::new();
    project.write("w", lines.map(|(line, _)| line).join("\n") + "\nt.py::kept XFAIL");
    let wanted = Vec::from_iter(lines.iter().zip(1..).map(|((_, why), at)| format!("{at}: {why}")));
    let wanted = Vec::from_iter(wanted.iter().map(String::as_str));
    assert_remarks(import(&project, "waives", &["w"]).is(1, ""), "not_imported", &wanted);
    let kept = json!({"t.py::kept": {"category": "waives", "kind": "failure"}});
    assert_eq!(list(&project)["tests"], kept);
}

#[test]
fn encodings_line_ends_spaces_and_case_change_nothing() {
    for (from, clean) in [("deqp", FAILS), ("waives", WAIVES)] {
        let imported = |bytes: &[u8]| {
            let project = Project::new();
            import(project.write("fails.txt", bytes), from, &["fails.txt"]).is(0, "");
            project.read(LIST)
        };
        let words = [",Fail", ",Crash", "SKIP", "XFAIL", "full:sm", "full:"];
        let flip = |word: &str| match word.to_lowercase() {
            lower if lower == word => word.to_uppercase(),
            lower => lower,
        };
        let recased = words.iter().fold(clean.to_owned(), |text, it| text.replace(it, &flip(it)));
        let spaced = clean.replace('\n', " \t\n  ").replace(',', " , ").replace(" XF", "\t XF");
        let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let utf16: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let wanted = imported(clean.as_bytes());
        for text in [recased, spaced, marked, clean.replace('\n', "\r")] {
            assert_eq!(imported(text.as_bytes()), wanted, "{text}");
        }
        assert_eq!(imported(&utf16), wanted);
    }
}

#[test]
fn the_output_fits_its_stored_schema() {
    let project = Project::new();
    let stored = std::fs::read_to_string(repository().join("schemas/import.schema.json")).unwrap();
    assert_eq!(project.harness(&["schema", "import"]).stdout, stored);
    let output =
        import(project.write("fails.txt", [FAILS, "x\ny,Pass"].concat()), "deqp", &["fails.txt"]);
    jsonschema::validate(&serde_json::from_str(&stored).unwrap(), &output.value()).unwrap();
}

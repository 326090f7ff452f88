use serde_json::json;

use super::write_program;
use crate::support::{Output, Project};

/// A package `m` and its suite `rs`. `manifest` goes on from the package's name.
fn package(manifest: &str, library: &str, settings: &str) -> Project {
    let project = Project::new();
    project.write("Cargo.toml", format!("[workspace]\n[package]\nname = 'm'\n{manifest}"));
    project.write("src/lib.rs", library);
    suite(&project, settings);
    project
}

fn suite<'a>(project: &'a Project, settings: &str) -> &'a Project {
    project.write("harness.toml", format!("[[suite]]\nname = 'rs'\nkind = 'cargo'\n{settings}"))
}

/// The function `name`, with an example for each of `examples`.
fn documented(name: &str, examples: &[&str]) -> String {
    let example = |code: &&str| format!("/// ```\n/// {code}\n/// ```\n");
    format!("{}pub fn {name}() {{}}\n", examples.iter().map(example).collect::<String>())
}

#[test]
fn each_doc_test_has_a_name_that_stays_and_an_outcome_of_its_own() {
    for edition in ["2021", "2024"] {
        let library = |second| {
            documented("sum", &["panic!(\"wrong sum\");", second])
                + "/// ```ignore\n/// no Rust\n/// ```\npub fn wide() {}\n"
        };
        let manifest = format!("edition = '{edition}'\n[lib]\ntest = false");
        let project = package(&manifest, &library("m::sum();"), "");
        let expected = ["sum (2) passed", "sum unexpected failure", "wide skipped"];
        let expected = expected.map(|status| format!("src/lib.rs - {status}"));
        assert_eq!(project.run(&[]).is(1, "wrong sum").statuses(), expected);
        project.harness(&["update", "out", "--add", "--write"]).is(0, "");

        project.write("src/lib.rs", "\n\n".to_owned() + &library("panic!(\"lost rank\");"));
        let expected = ["sum (2) unexpected failure", "sum known failure", "wide skipped"];
        let expected = expected.map(|status| format!("src/lib.rs - {status}"));
        assert_eq!(project.run(&[]).is(1, "lost rank").statuses(), expected);
        assert_eq!(project.run(&["-k", "sum (2)"]).is(1, "lost rank").statuses(), expected[..1]);
    }
}

#[test]
fn a_filter_of_cargos_renames_no_doc_test_and_makes_no_entry_stale() {
    let library = documented("sum", &["panic!();", "m::sum();"]);
    let project = package("edition = '2021'", &library, "args = ['--', '4)']");
    let output = project.list(json!({"src/lib.rs - sum": "c"})).run(&[]);
    assert_eq!(output.statuses(), ["src/lib.rs - sum (2) passed"]);
    assert_eq!((output.code, &output.value()["stale"]), (0, &json!([])));
}

#[test]
fn doc_tests_are_those_that_cargo_test_runs() {
    let manifest = "edition = '2021'\n[dependencies]\nother = {path = 'other'}";
    let project =
        package(manifest, &documented("sum", &["m::sum();"]), "args = ['--workspace', '-v']");
    project.write(
        "other/Cargo.toml",
        "[package]\nname = 'other'\nedition = '2021'\n[lib]\ndoctest = false",
    );
    project.write("other/src/lib.rs", documented("old", &["panic!();"]) + "#[test] fn unit() {}");
    assert_eq!(project.run(&[]).is(0, "").statuses(), ["src/lib.rs - sum passed", "unit passed"]);
    assert_eq!(
        suite(&project, "args = ['--doc']").run(&[]).statuses(),
        ["src/lib.rs - sum passed"]
    );
}

#[test]
fn the_entry_for_all_doc_tests_excuses_none_and_update_replaces_it() {
    let library = documented("sum", &["panic!(\"wrong sum\");"]) + "#[test] fn unit() {}";
    let project = package("edition = '2021'", &library, "");
    let cases =
        crate::support::failed("", "doc tests", "wrong sum") + &crate::support::passed("m", "unit");
    project.write("old.xml", crate::support::report(&cases)).list(json!({"doc tests": "c"}));
    project.harness(&["history", "import", "old.xml", "--suite", "rs"]).is(0, "1 run added");
    let output = project.run(&[]);
    assert_eq!(output.statuses(), ["src/lib.rs - sum unexpected failure", "unit passed"]);
    assert_eq!(output.is(1, "\"complete\":true").value()["stale"], json!(["doc tests"]));
    project.harness(&["update", "out", "--add", "--write"]).is(0, "");
    project.run(&[]).is(0, "\"known\":1");
}

#[test]
fn a_pack_does_not_leave_doc_tests_out() {
    let library = documented("sum", &["panic!(\"wrong sum\");"]) + "#[test] fn unit() {}";
    let project = package("edition = '2021'", &library, "");
    let without_cargo = || {
        let mut command = project.command(&["run", "--prebuilt", "dist"]);
        command.env("PATH", "/nowhere");
        Output::of(command)
    };
    project.harness(&["pack", "dist"]).is(0, "Packed");
    project.harness(&["run", "--prebuilt", "dist"]).is(1, "wrong sum");
    without_cargo().is(3, "doc tests cannot be packed");
    // The first packs said only whether a library could have doc tests.
    project.write("dist/pack.json", project.read("dist/pack.json").replace("with_doc", "has_doc"));
    without_cargo().is(0, "1 passed");
    suite(&project, "args = ['--tests']").harness(&["pack", "dist"]).is(0, "Packed");
    without_cargo().is(0, "1 passed");
}

#[test]
fn a_main_of_its_own_has_a_test_for_each_case_that_it_lists() {
    let targets =
        ["cases", "plain"].map(|name| format!("[[test]]\nname = '{name}'\nharness = false\n"));
    let project = package(&format!("edition = '2021'\n{}", targets.concat()), "", "");
    let cases = r#"fn main() {
        let has = |word: &str| std::env::args().any(|own| own == word);
        if has("--list") { return println!("a: test\nb: test\nc: test"); }
        assert!(!has("a"), "wrong sum");
        assert!(!has("b"), "lost rank");
    }"#;
    let plain = r#"fn main() { std::fs::create_dir("intersect").unwrap(); }"#;
    project.write("tests/cases.rs", cases).write("tests/plain.rs", plain).list(json!({"a": "c"}));
    let expected = ["a known failure", "b unexpected failure", "c passed", "main passed"];
    assert_eq!(project.run(&[]).statuses(), expected);
    project.write("tests/plain.rs", "fn main() { std::process::exit(7) }");
    project.run(&[]).is(1, "\"message\":\"the process exited with code 7\"");
}

#[test]
fn cargos_config_option_holds_when_tests_run() {
    let test = "#[test] fn unit() { assert_eq!(std::env::var(\"SET\").unwrap(), \"a b\") }";
    let project = package("edition = '2024'", &(documented("sum", &["m::sum();"]) + test), "");
    // As a sanitizer does, it objects when the test has passed.
    let runner = r#"#!/bin/sh
        said=$("$@") || exit
        echo "$said"
        case $said in *"test result"*) test ! -e leak;; esac"#;
    write_program(&project, "check leaks", runner);
    let options = ["target.'cfg(all())'.runner=['./check leaks']", "env.SET='a b'"];
    suite(&project, &format!("args = {}", json!(options.map(|own| format!("--config={own}")))));
    project.run(&[]).is(0, "\"passed\":2");
    project.write("leak", "").run(&[]).is(1, "\"unexpected\":2");
}

#[test]
fn a_folder_with_spaces_and_quotes_is_no_runner() {
    let args = json!(["--target-dir", "Ann's new target"]);
    let project = package("edition = '2021'", "#[test] fn unit() {}", &format!("args = {args}"));
    project.run(&[]).is(0, "\"passed\":1");
    project.write(".cargo/config.toml", "[target.'cfg(all())']\nrunner = 'false'");
    project.run(&[]).is(3, "exited with code 1");
}

#[test]
fn a_test_has_the_environment_that_cargo_gives_it() {
    let manifest =
        "edition = '2021'\nversion = '1.2.3-rc.1+x'\nauthors = ['a', 'b']\nlicense = 'MIT'";
    let project = package(manifest, "", "args = ['--test', 'it']");
    let build = r#"fn main() {
        let out = std::env::var("OUT_DIR").unwrap();
        let words = ["-shared", "-fPIC", "ring.c", "-o", &format!("{out}/libring.so")];
        assert!(std::process::Command::new("cc").args(words).status().unwrap().success());
        println!("cargo:rustc-link-search=native={out}\ncargo:rustc-env=BUILT_FOR=host");
    }"#;
    let test = r#"#[link(name = "ring")] extern "C" { fn ranks() -> i32; }
    #[test] fn sees() {
        assert_eq!(unsafe { ranks() }, 8);
        assert!(std::path::Path::new(&std::env::var("CARGO").unwrap()).is_file());
        let starts = ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_EXE_m", "OUT_DIR", "BUILT_FOR"];
        let own = std::env::vars().filter(|(name, _)| starts.iter().any(|start| name.starts_with(start)));
        std::fs::write("seen", format!("{:#?}", own.collect::<std::collections::BTreeMap<_, _>>())).unwrap();
    }"#;
    project.write("build.rs", build).write("ring.c", "int ranks(void) { return 8; }");
    project.write("src/main.rs", "fn main() {}").write("tests/it.rs", test);
    project.run(&[]).is(0, "\"passed\":1");
    let ours = project.take_words("seen");
    let mut cargo = std::process::Command::new("cargo");
    cargo
        .args(["test", "--test", "it"])
        .current_dir(project.path(""))
        .env_remove("CARGO_TARGET_DIR");
    Output::of(cargo).is(0, "1 passed");
    let theirs = project.take_words("seen");
    assert!(ours.contains(&"\"CARGO_BIN_EXE_m\":".to_owned()));
    // Before 1.94, cargo gave that only to the compiler.
    let mut pairs = theirs.windows(2).filter(|pair| pair[0].ends_with(':'));
    assert!(pairs.all(|pair| ours.windows(2).any(|own| own == pair)), "{ours:?}\n{theirs:?}");
}

//! Suites that pin or exclude versions of their library.

use crate::mocks::add_nccl;
use crate::support::{Output, Project, passed, shell_suite};

fn run_with(project: &Project, settings: &str, rule: &str) -> Output {
    let suite = shell_suite("s", &passed("A", "a"), "touch ran");
    project.write("harness.toml", format!("{suite}{settings}\n[[suite.version]]\n{rule}"));
    let _ = std::fs::remove_file(project.path("ran"));
    project.harness(&["run"])
}

#[test]
fn a_suite_runs_only_on_the_versions_that_it_allows() {
    let project = Project::new();
    let facts = "facts = { library = 'nccl', library_version = '2.28.3' }";
    for (rule, is_allowed) in [
        ("pin = '2.28.3'", true),
        ("pin = ['2.27.7', '>=2.28,<2.29']", true),
        ("pin = '2.27.7'", false),
        ("pin = '2.27.7'\nlibrary = 'nccl'", false),
        ("pin = '2.27.7'\nlibrary = 'rccl'", true),
        ("exclude = '>=2.28,<2.29'", false),
        ("exclude = '2.28.0'", true),
    ] {
        let ran = run_with(&project, facts, &format!("{rule}\nreason = 'graphs are slow'"));
        match is_allowed {
            true => ran.is(0, "PASSED"),
            false => ran.is(3, "and this is nccl 2.28.3: graphs are slow"),
        };
        assert_eq!(project.path("ran").exists(), is_allowed, "{rule}");
    }
}

#[test]
fn the_version_is_the_library_s_own_and_must_be_known() {
    let (project, rule) = (Project::new(), "exclude = '>=2.28'\nreason = 'slow'");
    add_nccl(&project, "new.so", 22803);
    run_with(&project, "library = 'new.so'", rule)
        .is(3, "it excludes >=2.28, and this is nccl 2.28.3");
    project.harness(&["run", "--fact", "library_version=2.27.0"]).is(3, "this is nccl 2.28.3");
    let matrix = "library = '{library}.so'\nmatrix = { library = ['new'] }";
    run_with(&project, matrix, &format!("{rule}\nlibrary = 'nccl'")).is(3, "this is nccl 2.28.3");
    for settings in ["", "facts = { library_version = 'unknown' }"] {
        run_with(&project, settings, rule).is(3, "to tell its version");
    }
}

#[test]
fn a_vague_rule_is_refused() {
    for (rule, fault) in [
        ("pin = '2.27.7'", "missing field `reason`"),
        ("pin = '2.27.7'\nreason = ' '", "needs a `reason`"),
        ("reason = 'r'", "either `pin` or `exclude`"),
        ("pin = '2.27.7'\nexclude = '2.28.3'\nreason = 'r'", "either `pin` or `exclude`"),
        ("exclude = '2.28'\nreason = 'r'", "neither a version like 2.28.3 nor a range"),
        ("exclude = '2.28.*'\nreason = 'r'", "neither a version like 2.28.3 nor a range"),
        ("exclude = []\nreason = 'r'", "names no version"),
        ("exclude = '>=new'\nreason = 'r'", "not a comparison"),
        ("exclude = '2.28.3'\nlibrary = 'NCCL'\nreason = 'r'", "unknown variant"),
    ] {
        run_with(&Project::new(), "", rule).is(2, fault).is(2, "harness.toml:");
    }
}

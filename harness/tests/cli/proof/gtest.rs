use serde_json::json;

use super::run_with;
use crate::support::{Output, Project};
use crate::workers::{LAUNCHED, LAUNCHER};

const GTEST: &str = "[[suite]]\nname = 'g'\nkind = 'gtest'\ncommand = ['./a.out']\n";

/// With `source` built as `a.out`.
fn built(source: &str) -> Project {
    let project = Project::new();
    project.write("a.cc", format!("#include <gtest/gtest.h>\n{source}"));
    let mut compiler = std::process::Command::new("c++");
    compiler.args(["a.cc", "-lgtest", "-lgtest_main", "-pthread"]).current_dir(project.path(""));
    Output::of(compiler).is(0, "");
    project
}

#[test]
#[ignore = "needs a C++ compiler and GoogleTest"]
fn a_skip_in_the_global_set_up_skips_every_test() {
    let project = built(
        r#"struct Gpu : testing::Environment {
            void SetUp() override { if (getenv("NO_GPU")) GTEST_SKIP() << "no GPU"; }
        };
        auto *gpu = testing::AddGlobalTestEnvironment(new Gpu);
        TEST(Ring, Sum) { puts("peer check: Skipped"); }"#,
    );
    let check = |name: &str, variables: &[(&str, &str)]| {
        assert_eq!(run_with(&project, variables).is(0, "").statuses(), [format!("{name} passed")]);
        let output = run_with(&project, &[variables, &[("NO_GPU", "1")]].concat());
        assert_eq!(output.is(3, "no GPU").statuses(), [format!("{name} skipped")]);
    };
    project.write("harness.toml", GTEST);
    check("Sum", &[]);
    check("Sum", &[("GTEST_BRIEF", "1")]);
    project.write("launch.py", LAUNCHER).write("harness.toml", format!("{GTEST}{LAUNCHED}"));
    check("Sum", &[("GTEST_COLOR", "yes")]);
    for settings in ["", "args = ['--stop-on-failure']"] {
        project.with_ctest(&[("all", "./a.out", "")], settings);
        check("all", &[]);
    }
    project.with_ctest(&[("none", "./a.out --gtest_filter=Gone.*", "")], "");
    assert_eq!(project.run(&[]).is(3, "passed no test").statuses(), ["none skipped"]);
}

#[test]
#[ignore = "needs a C++ compiler and GoogleTest"]
fn only_the_config_narrows_a_run_of_googletest() {
    let project = built("TEST(Ring, A) {}\nTEST(Ring, B) { FAIL(); }\nTEST(Ring, C) {}");
    let shard = [("GTEST_TOTAL_SHARDS", "3"), ("GTEST_SHARD_INDEX", "0")];
    let inherited: [&[_]; 4] = [
        &[("GTEST_FILTER", "*.A")],
        &[("TESTBRIDGE_TEST_ONLY", "*.A")],
        &[("GTEST_REPEAT", "0")],
        &shard,
    ];
    for variables in inherited {
        run_with(project.write("harness.toml", GTEST), variables).is(1, "\"passed\":2");
        run_with(project.with_ctest(&[("all", "./a.out", "")], ""), variables)
            .is(1, variables[0].0);
    }
    project.write("harness.toml", format!("{GTEST}env = {{GTEST_FILTER = '*.C'}}"));
    assert_eq!(run_with(&project, inherited[0]).statuses(), ["C passed"]);

    let command = "[[suite]]\nname = 'g'\nkind = 'command'\ncommand = ['./a.out', '--gtest_output=xml:{report}']";
    project.list(json!({"B": "c"})).write("harness.toml", command);
    run_with(&project, &[("GTEST_FAIL_FAST", "1")]).is(0, "\"passed\":2");
    project.write("harness.toml", format!("{command}\nargs = ['--gtest_fail_fast']"));
    project.run(&[]).is(3, "may have stopped at a failure");
}

#[test]
#[ignore = "needs a C++ compiler and GoogleTest"]
fn a_name_with_a_filters_separators_runs_alone() {
    let project = built(
        r#"template <class T> struct Ty : testing::Test {};
        struct Names {
            template <class T> static std::string GetName(int i) {
                return i == 0 ? "std::half" : i == 1 ? "std__half" : "e4-m3";
            }
        };
        using All = testing::Types<char, short, int>;
        TYPED_TEST_SUITE(Ty, All, Names);
        TYPED_TEST(Ty, Sum) { if (sizeof(TypeParam) == 2) abort(); }"#,
    );
    let expected = ["Sum passed", "Sum passed", "Sum unexpected crash"];
    assert_eq!(project.write("harness.toml", GTEST).run(&[]).statuses(), expected);
}

#[test]
#[ignore = "needs a C++ compiler and GoogleTest"]
fn the_first_ranks_report_is_enough() {
    let project = built(
        r#"bool is_second() { return getenv("RANK") && *getenv("RANK") == '1'; }
        TEST(Ring, Both) {}
        TEST(Ring, FirstLeaves) { if (!is_second()) exit(0); }
        TEST(Ring, SecondLeaves) { if (is_second()) exit(0); }
        TEST(Ring, SecondFails) { EXPECT_FALSE(is_second()) << "wrong sum"; }
        int main(int count, char **words) {
            testing::InitGoogleTest(&count, words);
            auto &listeners = testing::UnitTest::GetInstance()->listeners();
            if (is_second()) delete listeners.Release(listeners.default_xml_generator());
            return RUN_ALL_TESTS();
        }"#,
    );
    // It hides the second rank's exit code, so only the output tells of its failure.
    let launcher = r#"launcher = ['sh', '-c', 'RANK=1 "$@"; RANK=0 "$@"', 'sh']"#;
    project.write("harness.toml", format!("{GTEST}{launcher}"));
    let expected = [
        "Both passed",
        "FirstLeaves unexpected crash",
        "SecondFails unexpected failure",
        "SecondLeaves unexpected crash",
    ];
    assert_eq!(project.run(&[]).is(1, "wrong sum").statuses(), expected);
}

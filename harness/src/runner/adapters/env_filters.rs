//! Inherited environment variables that would make a runner leave tests out. Only the config
//! selects tests, so the harness removes these filters from every command.

use std::sync::LazyLock;

use super::{is_one_of, starts_with_any};

pub const PYTEST_OPTIONS: &str = "PYTEST_ADDOPTS";

/// Variables that filter, shard or stop early, by runner.
const FILTERS: [&str; 8] = [
    "GTEST_FILTER GTEST_FLAGFILE GTEST_FAIL_FAST GTEST_TOTAL_SHARDS GTEST_SHARD_INDEX",
    // Bazel's, which GoogleTest, Catch2 and absltest read.
    "TESTBRIDGE_TEST_ONLY TESTBRIDGE_TEST_RUNNER_FAIL_FAST TEST_TOTAL_SHARDS TEST_SHARD_INDEX",
    "BOOST_TEST_RUN_FILTERS BOOST_TESTS_TO_RUN",
    "LIT_FILTER LIT_FILTER_OUT LIT_NUM_SHARDS LIT_RUN_SHARD",
    "CK_RUN_SUITE CK_RUN_CASE CK_INCLUDE_TAGS CK_EXCLUDE_TAGS",
    "CMOCKA_TEST_FILTER CMOCKA_SKIP_FILTER",
    "CRITERION_TEST_PATTERN",
    "PYTEST_SHARD_ID PYTEST_NUM_SHARDS",
];

/// A variable that holds options, and those of its options that leave tests out.
struct Options {
    variable: &'static str,
    flags: &'static str,
    with_value: &'static str,
}

const OPTIONS: [Options; 4] = [
    Options {
        variable: PYTEST_OPTIONS,
        flags: "-x --exitfirst --lf --last-failed --sw --stepwise --sw-skip --stepwise-skip \
            --sw-reset --stepwise-reset --co --collect-only --collectonly --setup-only --setuponly \
            --setup-plan --setupplan --fixtures --fixtures-per-test --pyargs --testmon --picked",
        with_value: "-k -m --deselect --ignore --ignore-glob --maxfail --lfnf \
            --last-failed-no-failures --splits --group --shard-id --num-shards --test-group \
            --test-group-count",
    },
    Options { variable: "RUSTDOCFLAGS", flags: "--no-run", with_value: "--test-args" },
    Options {
        variable: "GOFLAGS",
        flags: "-short --short -failfast --failfast",
        with_value: "-run --run -skip --skip -list --list",
    },
    Options {
        variable: "LIT_OPTS",
        flags: "--filter-failed",
        with_value: "--filter --filter-out --max-failures --max-tests --max-time --num-shards \
            --run-shard",
    },
];
/// pytest's short options that take no value, and so can be combined in one word.
const PYTEST_LETTERS: &str = "xvqsl";
/// The prefixes of the settings by which pytest's `-o` changes what is collected.
const PYTEST_COLLECTION: &str = "python_ testpaths norecursedirs addopts";

/// Each inherited variable that leaves tests out, and what remains of its value without the
/// filters.
pub fn narrowing() -> &'static [(&'static str, Option<String>)] {
    static FOUND: LazyLock<Vec<(&str, Option<String>)>> = LazyLock::new(|| {
        let names = FILTERS.iter().flat_map(|names| names.split(' '));
        let repeats_zero_times =
            std::env::var("GTEST_REPEAT").is_ok_and(|count| count.parse() == Ok(0));
        let filters = names.filter(|name| std::env::var_os(name).is_some());
        let filters =
            filters.chain(repeats_zero_times.then_some("GTEST_REPEAT")).map(|name| (name, None));
        let options = OPTIONS.iter().filter_map(|options| {
            let rest = options.without_filters(&std::env::var(options.variable).ok()?)?;
            Some((options.variable, Some(rest)))
        });
        filters.chain(options).collect()
    });
    &FOUND
}

impl Options {
    /// `None` if `value` has no filter.
    fn without_filters(&self, value: &str) -> Option<String> {
        let is_pytest = self.variable == PYTEST_OPTIONS;
        let words: Vec<_> = match is_pytest {
            true => {
                shlex::split(value)?.iter().flat_map(|word| split_short_options(word)).collect()
            }
            false => value.split_whitespace().map(str::to_owned).collect(),
        };
        let (mut kept, mut rest) = (Vec::<&str>::new(), words.iter().map(String::as_str));
        let mut may_be_value = false;
        while let Some(word) = rest.next() {
            let (option, value) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
            let is_path = is_pytest && !word.starts_with('-') && !may_be_value;
            let setting = value.or(rest.clone().next()).unwrap_or_default();
            let is_override = is_pytest && is_one_of("-o --override-ini", option);
            let changes_collection = is_override && starts_with_any(PYTEST_COLLECTION, setting);
            may_be_value = false;
            if is_one_of(self.with_value, option) || changes_collection {
                value.or_else(|| rest.next());
            } else if !is_one_of(self.flags, option) && !is_path {
                may_be_value = value.is_none()
                    && word.strip_prefix('-').is_some_and(|name| !PYTEST_LETTERS.contains(name));
                kept.push(word);
            }
        }
        match is_pytest {
            _ if kept.len() == words.len() => None,
            true => shlex::try_join(kept).ok(),
            false => Some(kept.join(" ")),
        }
    }
}

/// `-vxkfoo` as `-v`, `-x`, `-k` and `foo`.
fn split_short_options(word: &str) -> Vec<String> {
    let letters = word.strip_prefix('-').filter(|rest| rest.starts_with(char::is_alphabetic));
    let Some(letters) = letters else { return vec![word.to_owned()] };
    let mut words = Vec::new();
    for (at, letter) in letters.char_indices() {
        words.push(format!("-{letter}"));
        if !PYTEST_LETTERS.contains(letter) {
            let value = &letters[at + letter.len_utf8()..];
            words.extend((!value.is_empty()).then(|| value.trim_start_matches('=').to_owned()));
            break;
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HARMLESS: [&str; 7] =
        ["-v", "--tb short", "--tb=no", "-p no:cacheprovider", "-o a=b", "-W error", "--own x"];
    const NARROWING: [&str; 10] = [
        "-x",
        "-k 'a or b'",
        "-ka",
        "-xm slow",
        "--deselect=a.py::t",
        "--ignore tests",
        "--lf",
        "--maxfail 2",
        "-o python_files=a.py",
        "tests/a.py",
    ];

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn only_what_narrows_is_taken_out(picks in prop::collection::vec(0..17usize, 0..8)) {
            let all: Vec<_> = picks.iter().map(|at| [&HARMLESS[..], &NARROWING].concat()[*at]).collect();
            let harmless: Vec<_> = all.iter().copied().filter(|own| HARMLESS.contains(own)).collect();
            let expected = shlex::split(&harmless.join(" ")).filter(|_| harmless.len() < all.len());
            let rest = OPTIONS[0].without_filters(&all.join(" "));
            prop_assert_eq!(rest.and_then(|rest| shlex::split(&rest)), expected);
        }
    }
}

//! The command that runs one test again.

use serde::{Serialize, Serializer};

use super::JudgedTest;
use crate::model::{Producer, SuiteRun, TestId};
use crate::text::regex_escaped;

pub struct Rerun<'a> {
    suite: &'a SuiteRun,
    id: &'a TestId,
    /// False for an error outside any test.
    is_test: bool,
}

impl<'a> Rerun<'a> {
    pub fn of(test: &JudgedTest<'a>) -> Self {
        let is_test = test.failure.is_none_or(|failure| failure.excusable)
            && *test.id != TestId::outside_tests();
        Self { suite: test.suite, id: test.id, is_test }
    }

    /// For a POSIX shell. There is none if it could not be shown as it is.
    pub fn command(&self) -> Option<String> {
        let words = self.words()?;
        let command = shlex::try_join(words.iter().map(String::as_str)).ok()?;
        (crate::text::printable(&command) == command).then_some(command)
    }

    fn words(&self) -> Option<Vec<String>> {
        let (class, name) = (&*self.id.classname, &*self.id.name);
        let whole_name = || format!("^{}$", regex_escaped(name));
        let (runner, rest) = match &self.suite.producer {
            Producer::Harness { .. } => {
                let suite = ["--suite".to_owned(), self.suite.name.clone()?];
                let variant =
                    self.suite.variant().map(|name| ["--variant".to_owned(), name.to_owned()]);
                let test = self.is_test.then(|| ["--test".to_owned(), self.id.to_string()]);
                let options = self.suite.own_options().flat_map(|(name, value)| [name, value]);
                (
                    "harness run",
                    options
                        .map(str::to_owned)
                        .chain(suite)
                        .chain(variant.into_iter().flatten())
                        .chain(test.into_iter().flatten())
                        .collect(),
                )
            }
            Producer::Pytest if class.is_empty() && !name.is_empty() => {
                ("python -m pytest", vec![format!("{}.py", name.replace('.', "/"))])
            }
            _ if !self.is_test => return None,
            Producer::Pytest => ("python -m pytest", vec![pytest_node(class, name)]),
            Producer::Unittest if class.is_empty() => return None,
            Producer::Unittest if class.contains('.') => {
                ("python -m unittest", vec![format!("{class}.{name}")])
            }
            Producer::Unittest => ("python -m unittest -k", vec![format!("{class}.{name}")]),
            Producer::Ctest => ("ctest --output-on-failure -R", vec![whole_name()]),
            // The report does not say which binary wrote it.
            Producer::GoogleTest => {
                ("./TEST_BINARY", vec![format!("--gtest_filter={class}.{name}")])
            }
            Producer::Nextest => {
                ("cargo nextest run -E", vec![format!("binary_id(={class}) & test(={name})")])
            }
            Producer::Catch2 => return Some(catch2(class, name)),
            Producer::Surefire if class == name => ("mvn test", vec![format!("-Dtest={class}")]),
            // JUnit 5's parameters cannot be named.
            Producer::Surefire => {
                ("mvn test", vec![format!("-Dtest={class}#{}", name.split(['{', '(']).next()?)])
            }
            Producer::Jest => ("npx jest -t", vec![whole_name().replacen("^ ", "^", 1)]),
            Producer::Unknown => return None,
        };
        Some(runner.split(' ').map(str::to_owned).chain(rest).collect())
    }
}

impl Serialize for Rerun<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.command().serialize(serializer)
    }
}

/// The report joins folders, module and classes alike. Classes are taken to start with a capital.
fn pytest_node(classname: &str, name: &str) -> String {
    let parts: Vec<_> = classname.split('.').collect();
    let classes =
        parts[1..].iter().rev().take_while(|part| part.starts_with(char::is_uppercase)).count();
    let (module, classes) = parts.split_at(parts.len() - classes);
    let node = [&[&*format!("{}.py", module.join("/"))], classes, &[name]].concat().join("::");
    if node.starts_with(['-', '@']) { format!("./{node}") } else { node }
}

/// The class starts with the binary's name, and sections follow the test's name.
fn catch2(classname: &str, name: &str) -> Vec<String> {
    let binary = classname.rsplit_once('.').map_or(classname, |(binary, _)| binary);
    let mut case = String::new();
    for character in name.split('/').next().unwrap_or(name).chars() {
        case.extend(r#"\,[]*"~"#.contains(character).then_some('\\'));
        case.push(character);
    }
    vec![format!("./{binary}"), case]
}

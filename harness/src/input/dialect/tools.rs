//! How each tool is recognised in a report, and its command that reruns one test.

use crate::input::xml::{ParseResult, Tag};
use harness_triage::model::{Dialect, Producer};
use harness_triage::text::{backslash_escaped, regex_escaped};

pub const PYTEST: Producer = tool("pytest", |class, name, is_test| match class {
    "" if !name.is_empty() => command("python -m pytest", format!("{}.py", name.replace('.', "/"))),
    _ => is_test.then(|| command("python -m pytest", pytest_node_id(class, name)))?,
});
pub const UNITTEST: Producer = tool("unittest", |class, name, is_test| {
    let runner = if class.contains('.') { "python -m unittest" } else { "python -m unittest -k" };
    command(runner, format!("{class}.{name}")).filter(|_| is_test && !class.is_empty())
});
pub const CTEST: Producer = tool("CTest", |_, name, is_test| {
    command("ctest --output-on-failure -R", exact_regex(name)).filter(|_| is_test)
});
// The report does not say which binary wrote it.
pub const GOOGLETEST: Producer = tool("GoogleTest", |class, name, is_test| {
    command("./TEST_BINARY", format!("--gtest_filter={class}.{name}")).filter(|_| is_test)
});
pub const NEXTEST: Producer = tool("nextest", |class, name, is_test| {
    let filter = format!("binary_id(={class}) & test(={name})");
    command("cargo nextest run -E", filter).filter(|_| is_test)
});
pub const CATCH2: Producer =
    tool("Catch2", |class, name, is_test| is_test.then(|| catch2_command(class, name)));
pub const SUREFIRE: Producer = tool("Surefire", |class, name, is_test| {
    // Surefire's filter cannot select JUnit 5's parameters.
    let method = format!("#{}", name.split(['{', '(']).next()?);
    let method = if class == name { "" } else { &method };
    command("mvn test", format!("-Dtest={class}{method}")).filter(|_| is_test)
});
pub const JEST: Producer = tool("Jest", |_, name, is_test| {
    command("npx jest -t", exact_regex(name).replacen("^ ", "^", 1)).filter(|_| is_test)
});

/// Recognises a tool by the attributes of a `<testsuites>` or `<testsuite>`.
pub fn detect(tag: &Tag) -> ParseResult<Producer> {
    let [name, file, host, uuid] = tag.attributes(["name", "file", "hostname", "uuid"])?;
    let [schema, disabled] = tag.attributes(["xsi:noNamespaceSchemaLocation", "disabled"])?;
    Ok(match name.as_deref() {
        Some("pytest" | "pytest tests") => PYTEST,
        Some("AllTests") => GOOGLETEST,
        Some("jest tests") => JEST,
        Some("nextest-run") => NEXTEST,
        _ if schema.is_some_and(|schema| schema.contains("surefire")) => SUREFIRE,
        _ if uuid.is_some() => NEXTEST,
        _ if host.as_deref() == Some("tbd") => CATCH2,
        _ if file.is_some_and(|file| file.ends_with(".py")) => UNITTEST,
        _ if disabled.is_some() && host.is_some() => CTEST,
        _ => Producer::Unknown,
    })
}

/// Recognises a tool by a test case's class, if its `<testsuite>` did not identify it.
pub fn detect_by_class(classname: &str) -> Producer {
    if classname.ends_with(".global") { CATCH2 } else { Producer::Unknown }
}

const fn tool(name: &'static str, rerun: fn(&str, &str, bool) -> Option<Vec<String>>) -> Producer {
    Producer::Tool(Dialect { name, rerun })
}

fn command(runner: &str, argument: String) -> Option<Vec<String>> {
    Some(runner.split(' ').map(str::to_owned).chain([argument]).collect())
}

fn exact_regex(name: &str) -> String {
    format!("^{}$", regex_escaped(name))
}

/// The report joins directories, module and classes with dots. Assumes that classes are
/// capitalised.
fn pytest_node_id(classname: &str, name: &str) -> String {
    let parts: Vec<_> = classname.split('.').collect();
    let classes =
        parts[1..].iter().rev().take_while(|part| part.starts_with(char::is_uppercase)).count();
    let (module, classes) = parts.split_at(parts.len() - classes);
    let node = [&[&*format!("{}.py", module.join("/"))], classes, &[name]].concat().join("::");
    if node.starts_with(['-', '@']) { format!("./{node}") } else { node }
}

/// Catch2's class starts with the binary's name, and its sections follow the test's name.
fn catch2_command(classname: &str, name: &str) -> Vec<String> {
    let binary = classname.rsplit_once('.').map_or(classname, |(binary, _)| binary);
    let case = backslash_escaped(name.split('/').next().unwrap_or(name), r#"\,[]*"~"#);
    vec![format!("./{binary}"), case]
}

//! The tools whose reports are recognised, each with the command that runs one test again. A new
//! dialect needs a constant here, an arm in [`producer`], and its quirks in `dialect.rs`.

use super::xml::{Stop, Tag};
use harness_triage::model::{Dialect, Producer};
use harness_triage::text::regex_escaped;

pub const PYTEST: Producer = tool("pytest", |class, name, is_test| match class {
    "" if !name.is_empty() => command("python -m pytest", format!("{}.py", name.replace('.', "/"))),
    _ => is_test.then(|| command("python -m pytest", pytest_node(class, name)))?,
});
pub const UNITTEST: Producer = tool("unittest", |class, name, is_test| {
    let runner = if class.contains('.') { "python -m unittest" } else { "python -m unittest -k" };
    command(runner, format!("{class}.{name}")).filter(|_| is_test && !class.is_empty())
});
pub const CTEST: Producer = tool("CTest", |_, name, is_test| {
    command("ctest --output-on-failure -R", whole_name(name)).filter(|_| is_test)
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
    tool("Catch2", |class, name, is_test| is_test.then(|| catch2(class, name)));
pub const SUREFIRE: Producer = tool("Surefire", |class, name, is_test| {
    // JUnit 5's parameters cannot be named.
    let method = format!("#{}", name.split(['{', '(']).next()?);
    let method = if class == name { "" } else { &method };
    command("mvn test", format!("-Dtest={class}{method}")).filter(|_| is_test)
});
pub const JEST: Producer = tool("Jest", |_, name, is_test| {
    command("npx jest -t", whole_name(name).replacen("^ ", "^", 1)).filter(|_| is_test)
});

/// The runner that a `<testsuites>` or `<testsuite>` gives away.
pub fn producer(tag: &Tag) -> Result<Producer, Stop> {
    let [name, schema, uuid, file, disabled, host] = tag.attributes([
        "name",
        "xsi:noNamespaceSchemaLocation",
        "uuid",
        "file",
        "disabled",
        "hostname",
    ])?;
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

const fn tool(name: &'static str, rerun: fn(&str, &str, bool) -> Option<Vec<String>>) -> Producer {
    Producer::Tool(Dialect { name, rerun })
}

fn command(runner: &str, argument: String) -> Option<Vec<String>> {
    Some(runner.split(' ').map(str::to_owned).chain([argument]).collect())
}

fn whole_name(name: &str) -> String {
    format!("^{}$", regex_escaped(name))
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

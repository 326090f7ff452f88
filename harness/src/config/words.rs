//! A command that is written as an array, or as one string of words.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_untagged::UntaggedEnumVisitor;

use harness_triage::error::Result;

/// What only a shell would act on. Passed as arguments, `a && b` would pass without running `b`.
const SHELL_SYNTAX: &str = "|&;<>$`\n";

/// A program and its arguments.
pub struct Words(pub Vec<String>);

/// A program and its arguments. A string is split into words, and no shell runs it.
#[derive(JsonSchema)]
#[serde(untagged, rename = "Words")]
#[expect(dead_code, reason = "only for the schema")]
pub enum WrittenWords {
    Array(#[schemars(length(min = 1))] Vec<String>),
    Text(String),
}

impl Words {
    pub fn new(words: Vec<String>) -> Result<Self> {
        let program = words.first().map_or("", String::as_str);
        let is_variable = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if program.is_empty() {
            bail!(Usage, "this command names no program");
        } else if program.split_once('=').is_some_and(|(name, _)| is_variable(name)) {
            bail!(Usage, "{program:?} is not a program; set variables with `env`");
        }
        Ok(Self(words))
    }

    /// Quotes and backslashes work as in a shell.
    pub fn split(text: &str) -> Result<Self> {
        let unclosed = || error!(Usage, "this command has an unclosed quote or a final backslash");
        Self::new(shlex::split(&one_command(text.trim())?).ok_or_else(unclosed)?)
    }
}

/// Refuses shell syntax, and joins continued lines, between which shlex would see an empty word.
fn one_command(text: &str) -> Result<String> {
    let (mut joined, mut quote, mut rest) = (String::new(), None, text.chars().peekable());
    while let Some(c) = rest.next() {
        let starts_comment = c == '#' && (joined.is_empty() || joined.ends_with([' ', '\t']));
        match (quote, c) {
            (None | Some('"'), '\\') => {
                if rest.next_if_eq(&'\n').is_none() {
                    joined.extend([c].into_iter().chain(rest.next()));
                }
                continue;
            }
            (None, '"' | '\'') => quote = Some(c),
            (None, _) if SHELL_SYNTAX.contains(c) || starts_comment => {
                let advice = r#"quote it, or write ["sh", "-c", "..."]"#;
                bail!(Usage, "no shell runs this command, so {c:?} would have no effect; {advice}");
            }
            _ => quote = quote.filter(|open| *open != c),
        }
        joined.push(c);
    }
    Ok(joined)
}

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting(r#"a command like ["./prog", "arg"] or "./prog arg""#)
            .string(|text| Self::split(text).map_err(serde::de::Error::custom))
            .seq(|words| Self::new(words.deserialize()?).map_err(serde::de::Error::custom))
            .deserialize(input)
    }
}

//! The list's globs and regular expressions.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_syntax::hir::{Hir, HirKind};
use wildmatch::WildMatch;

/// Before this many uses, an expression is compiled for each.
const USES_BEFORE_KEEPING: u8 = 8;

/// A regular expression. A list can have thousands that are used once or never, and compiled they
/// would take more memory than the run.
pub struct Expression {
    text: String,
    /// Texts that every match holds.
    literals: Vec<String>,
    uses: AtomicU8,
    kept: OnceLock<Option<Regex>>,
}

impl Expression {
    pub fn new(text: &str) -> Result<Self, String> {
        let refuse = |cause: &str| format!("{text:?} is not a regular expression: {cause}");
        let parsed = regex_syntax::parse(text).map_err(|error| {
            let error = error.to_string();
            refuse(error.lines().last().unwrap_or_default().trim_start_matches("error: "))
        })?;
        let mut literals = Vec::new();
        gather_literals(&parsed, &mut literals);
        let expression =
            Self { text: text.to_owned(), literals, uses: AtomicU8::new(0), kept: OnceLock::new() };
        // Counted repetition can make a short expression too large to compile.
        if text.contains('{') && expression.compile_quickly(false).is_none() {
            return Err(refuse("it repeats too much"));
        }
        Ok(expression)
    }

    /// In ASCII text, ASCII's classes find the same as Unicode's, and compile much faster.
    fn compile_quickly(&self, for_ascii: bool) -> Option<Regex> {
        let compile = |unicode| {
            let engines =
                Regex::config().onepass(false).dfa(false).hybrid(false).utf8_empty(unicode);
            let syntax = syntax::Config::new().unicode(unicode).utf8(unicode);
            Regex::builder().configure(engines).syntax(syntax).build(&self.text).ok()
        };
        (for_ascii && self.text.is_ascii())
            .then(|| compile(false))
            .flatten()
            .or_else(|| compile(true))
    }

    pub fn is_found_in(&self, text: &str) -> bool {
        let is_match = |compiled: &Option<Regex>| {
            compiled.as_ref().is_some_and(|compiled| compiled.is_match(text))
        };
        if !self.literals.iter().all(|literal| text.contains(literal)) {
            false
        } else if self.kept.get().is_none()
            && self.uses.fetch_add(1, Ordering::Relaxed) < USES_BEFORE_KEEPING
        {
            is_match(&self.compile_quickly(text.is_ascii()))
        } else {
            is_match(self.kept.get_or_init(|| {
                Regex::new(&self.text).ok().or_else(|| self.compile_quickly(false))
            }))
        }
    }

    /// Whether it is found wherever `other` is, as far as that is plain to see.
    pub fn covers(&self, other: &Self) -> bool {
        self.text == other.text
            || self.literals == [self.text.as_str()]
                && other.literals.iter().any(|literal| literal.contains(&self.text))
    }

    pub fn text(&self) -> &str {
        &self.text
    }
}

fn gather_literals(parsed: &Hir, literals: &mut Vec<String>) {
    match parsed.kind() {
        HirKind::Literal(literal) => literals.extend(String::from_utf8(literal.0.to_vec())),
        HirKind::Capture(group) => gather_literals(&group.sub, literals),
        HirKind::Concat(parts) => parts.iter().for_each(|part| gather_literals(part, literals)),
        _ => {}
    }
}

/// A key that is not literal. It must match the whole of a name.
pub enum KeyPattern {
    Glob(WildMatch, Vec<String>),
    Regex(Expression),
}

impl KeyPattern {
    pub fn glob(key: &str) -> Self {
        let literals = key.split(['*', '?']).filter(|part| !part.is_empty());
        Self::Glob(WildMatch::new(key), literals.map(str::to_owned).collect())
    }

    pub fn regex(key: &str) -> Result<Self, String> {
        // Alone first, so that a stray bracket cannot undo the anchors.
        Expression::new(key)?;
        Expression::new(&format!("^(?:{key})$")).map(Self::Regex)
    }

    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Glob(glob, _) => glob.matches(name),
            Self::Regex(expression) => expression.is_found_in(name),
        }
    }

    /// Texts that every match holds.
    pub fn literals(&self) -> &[String] {
        match self {
            Self::Glob(_, literals) | Self::Regex(Expression { literals, .. }) => literals,
        }
    }
}

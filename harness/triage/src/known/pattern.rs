//! The list's globs and regular expressions.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_syntax::hir::{Hir, HirKind};
use wildmatch::WildMatch;

use super::prefilter::{self, LiteralSet};
use crate::error::Result;
use crate::model::Failure;

/// Until this many uses, an expression is compiled for each use and then dropped.
const USES_BEFORE_CACHING: u32 = 8;
/// After this many uses, an expression gets the lazy DFA, which is faster and takes more memory.
const USES_BEFORE_LAZY_DFA: u32 = 500;

/// A regular expression. A list can have thousands that are used once or never, and compiled they
/// would take more memory than the run.
pub struct Expression {
    text: String,
    /// Single-line substrings that every match contains.
    pub(super) literals: Vec<String>,
    uses: AtomicU32,
    /// Indexed by whether the text is ASCII, and by whether the lazy DFA is on.
    cache: [[OnceLock<Option<Regex>>; 2]; 2],
}

impl Expression {
    pub fn new(text: &str) -> Result<Self> {
        let refuse = |cause: &str| error!(Usage, "{text:?} is not a regular expression: {cause}");
        let parsed = regex_syntax::parse(text).map_err(|error| {
            let error = error.to_string();
            refuse(error.lines().last().unwrap_or_default().trim_start_matches("error: "))
        })?;
        let mut literals = Vec::new();
        gather_literals(&parsed, &mut literals);
        let (uses, cache) = Default::default();
        let expression = Self { text: text.to_owned(), literals, uses, cache };
        // Counted repetition can make a short expression too large to compile.
        if text.contains('{') && expression.compile(false, false).is_none() {
            return Err(refuse("it repeats too much"));
        }
        Ok(expression)
    }

    /// In ASCII text, ASCII's classes find the same as Unicode's, and compile much faster.
    fn compile(&self, for_ascii: bool, is_fast: bool) -> Option<Regex> {
        let compile = |unicode| {
            let engines =
                Regex::config().onepass(false).dfa(false).hybrid(is_fast).utf8_empty(unicode);
            let syntax = syntax::Config::new().unicode(unicode).utf8(unicode);
            Regex::builder().configure(engines).syntax(syntax).build(&self.text).ok()
        };
        let is_ascii = for_ascii && self.text.is_ascii();
        is_ascii.then(|| compile(false)).flatten().or_else(|| compile(true))
    }

    fn search<T: Default>(&self, text: &str, search: impl Fn(&Regex) -> T) -> T {
        if !self.literals.iter().all(|literal| text.contains(literal)) {
            return T::default();
        }
        let uses = self.uses.load(Ordering::Relaxed);
        let (is_ascii, is_fast) = (text.is_ascii(), uses >= USES_BEFORE_LAZY_DFA);
        if !is_fast {
            self.uses.fetch_add(1, Ordering::Relaxed);
        }
        let compile = || self.compile(is_ascii, is_fast).or_else(|| self.compile(is_ascii, false));
        if uses < USES_BEFORE_CACHING {
            return compile().as_ref().map(search).unwrap_or_default();
        }
        let cache = &self.cache[usize::from(is_ascii)][usize::from(is_fast)];
        cache.get_or_init(compile).as_ref().map(search).unwrap_or_default()
    }

    pub fn is_found_in(&self, text: &str) -> bool {
        self.search(text, |compiled| compiled.is_match(text))
    }

    pub fn find_all<'a>(&self, text: &'a str) -> Vec<&'a str> {
        self.search(text, |compiled| {
            compiled.find_iter(text).filter_map(|found| text.get(found.range())).collect()
        })
    }

    /// A quick test: false if no part of `failure` can match.
    pub fn may_be_in(&self, failure: &Failure) -> bool {
        let has =
            |literal: &String| failure.message.contains(literal) || failure.text.contains(literal);
        self.literals.iter().all(has)
    }

    pub fn required_literals(&self) -> Vec<LiteralSet> {
        regex_syntax::parse(&self.text)
            .map_or(Vec::new(), |parsed| prefilter::required_literals(&parsed))
    }

    /// Whether this matches wherever `other` does. Only obvious cases are recognised.
    pub fn covers(&self, other: &Self) -> bool {
        self.text == other.text
            || self.literals == [self.text.as_str()]
                && other.literals.iter().any(|literal| literal.contains(&self.text))
    }

    /// Whether it must match an error's whole cause, like those that `update --add` writes.
    pub fn is_whole_cause(&self) -> bool {
        self.text.starts_with(crate::signature::WHOLE_CAUSE)
    }

    pub fn text(&self) -> &str {
        &self.text
    }
}

fn gather_literals(parsed: &Hir, literals: &mut Vec<String>) {
    match parsed.kind() {
        HirKind::Literal(literal) => {
            let lines = std::str::from_utf8(&literal.0).unwrap_or_default().split('\n');
            literals.extend(lines.filter(|line| !line.is_empty()).map(str::to_owned));
        }
        HirKind::Capture(group) => gather_literals(&group.sub, literals),
        HirKind::Concat(parts) => parts.iter().for_each(|part| gather_literals(part, literals)),
        _ => {}
    }
}

/// A key that is not literal. It must match the whole of a name.
pub enum KeyPattern {
    Glob(WildMatch),
    Regex(Expression),
}

impl KeyPattern {
    pub fn glob(key: &str) -> Self {
        Self::Glob(WildMatch::new(key))
    }

    pub fn regex(key: &str) -> Result<Self> {
        // Parse the key alone first, so that a stray bracket cannot escape the anchors.
        Expression::new(key)?;
        Expression::new(&format!("^(?:{key})$")).map(Self::Regex)
    }

    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Glob(glob) => glob.matches(name),
            Self::Regex(expression) => expression.is_found_in(name),
        }
    }

    pub fn required_literals(&self) -> Vec<LiteralSet> {
        match self {
            Self::Glob(glob) => {
                let text = glob.to_string().to_ascii_lowercase();
                let literals = text.split(['*', '?']).filter(|part| !part.is_empty());
                literals.map(|literal| vec![literal.to_owned()]).collect()
            }
            Self::Regex(expression) => expression.required_literals(),
        }
    }
}

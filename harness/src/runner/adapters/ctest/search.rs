//! CMake's regular expressions, searched in all of a test's output as it streams in.

use regex_automata::Anchored;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};

use crate::supervisor::because;
use harness_triage::error::Result;

/// Matches nothing, like an expression that CTest cannot compile.
const NOTHING: &str = r"[^\x00-\xFF]";

pub struct Search {
    pub pattern: String,
    automaton: DFA,
    cache: Cache,
    state: LazyStateID,
}

impl Search {
    pub fn new(pattern: &str) -> Result<Self> {
        let unusable = format!("the expression {pattern:?} is unusable");
        let automaton = DFA::builder()
            .syntax(syntax::Config::new().unicode(false).utf8(false).dot_matches_new_line(true))
            .thompson(thompson::Config::new().utf8(false))
            .build(translate(pattern).as_deref().unwrap_or(NOTHING))
            .map_err(because(&unusable))?;
        let mut cache = automaton.create_cache();
        let anywhere = start::Config::new().anchored(Anchored::No);
        let state = automaton.start_state(&mut cache, &anywhere).map_err(because(&unusable))?;
        Ok(Self { pattern: pattern.to_owned(), automaton, cache, state })
    }

    pub fn feed(&mut self, text: &[u8]) {
        for &byte in text {
            if self.state.is_match() || self.state.is_dead() {
                return;
            }
            let next = self.automaton.next_state(&mut self.cache, self.state, byte);
            self.state = next.expect("the DFA has no limit at which it would give up");
        }
    }

    /// The DFA reports a match one byte after the match ends.
    pub fn is_found_so_far(&self) -> bool {
        self.state.is_match()
    }

    pub fn is_found_at_end(&mut self) -> bool {
        let mut at_end = || self.automaton.next_eoi_state(&mut self.cache, self.state);
        self.state.is_match() || at_end().is_ok_and(|state| state.is_match())
    }
}

/// Returns the expression in the regex crate's syntax, or `None` if CMake cannot compile it.
pub fn translate(pattern: &str) -> Option<String> {
    let (mut rest, mut regex) = (pattern.as_bytes(), String::new());
    alternatives(&mut rest, &mut regex)?;
    rest.is_empty().then_some(regex)
}

/// Translates up to a closing parenthesis. Returns whether every match consumes a character, since
/// CMake allows `*` and `+` only after such a group.
fn alternatives(rest: &mut &[u8], regex: &mut String) -> Option<bool> {
    let (mut earlier_have_width, mut has_width) = (true, false);
    while let Some((&byte, after)) = rest.split_first().filter(|(byte, _)| **byte != b')') {
        *rest = after;
        // CMake has no counted repetition and no named classes.
        regex.push_str(&match byte {
            b'*' | b'+' | b'?' => return None,
            b'|' | b'^' | b'$' | b'.' | b'(' => char::from(byte).into(),
            b'\\' => literal(*rest.split_off_first()?),
            b'[' => class(rest)?,
            _ => literal(byte),
        });
        let mut is_wide = !matches!(byte, b'^' | b'$');
        if byte == b'|' {
            earlier_have_width &= std::mem::take(&mut has_width);
            continue;
        } else if byte == b'(' {
            is_wide = alternatives(rest, regex)?;
            regex.push(char::from(*rest.split_off_first()?));
        }
        let repeat = rest.first().copied().filter(|byte| b"*+?".contains(byte));
        if repeat.is_some_and(|repeat| repeat != b'?' && !is_wide) {
            return None;
        }
        *rest = &rest[usize::from(repeat.is_some())..];
        regex.extend(repeat.map(char::from));
        has_width |= is_wide && matches!(repeat, None | Some(b'+'));
    }
    Some(earlier_have_width && has_width)
}

/// Translates what follows a `[`. A class has no escapes, and a leading `]` is a member.
fn class(rest: &mut &[u8]) -> Option<String> {
    let (start, members) = rest.strip_prefix(b"^").map_or(("[", *rest), |members| ("[^", members));
    let end = members.iter().skip(1).position(|byte| *byte == b']')? + 1;
    *rest = &members[end + 1..];
    let has_reversed_range = members[..end].windows(3).any(|it| it[1] == b'-' && it[0] > it[2]);
    let member = |at: usize| match members[at] {
        b'-' if at > 0 && at + 1 < end => "-".into(),
        byte => literal(byte),
    };
    (!has_reversed_range).then(|| format!("{start}{}]", String::from_iter((0..end).map(member))))
}

fn literal(byte: u8) -> String {
    format!(r"\x{byte:02X}")
}

//! CMake's regular expressions, searched in all of a test's output as it goes by.

use std::fmt::Write;

use regex_automata::Anchored;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};

use harness_triage::error::Result;

/// Matches no text, as an expression that CTest cannot compile.
const NOTHING: &str = r"[^\x00-\xFF]";

pub struct Search {
    pub pattern: String,
    automaton: DFA,
    cache: Cache,
    state: LazyStateID,
}

impl Search {
    pub fn new(pattern: &str) -> Result<Self> {
        let refuse = |why: &dyn std::fmt::Display| {
            error!(Runner, "the expression {pattern:?} is unusable: {why}")
        };
        let automaton = DFA::builder()
            .syntax(syntax::Config::new().unicode(false).utf8(false).dot_matches_new_line(true))
            .thompson(thompson::Config::new().utf8(false))
            .build(&if compiles(pattern) { translate(pattern.as_bytes()) } else { NOTHING.into() })
            .map_err(|error| refuse(&error))?;
        let mut cache = automaton.create_cache();
        let anywhere = start::Config::new().anchored(Anchored::No);
        let state = automaton.start_state(&mut cache, &anywhere).map_err(|error| refuse(&error))?;
        Ok(Self { pattern: pattern.to_owned(), automaton, cache, state })
    }

    pub fn feed(&mut self, text: &[u8]) {
        for &byte in text {
            if self.state.is_match() || self.state.is_dead() {
                return;
            }
            self.state = self
                .automaton
                .next_state(&mut self.cache, self.state, byte)
                .expect("it never gives up");
        }
    }

    /// A match shows one byte after its end.
    pub fn is_found_so_far(&self) -> bool {
        self.state.is_match()
    }

    pub fn is_found_at_end(&mut self) -> bool {
        self.state.is_match()
            || self
                .automaton
                .next_eoi_state(&mut self.cache, self.state)
                .is_ok_and(|state| state.is_match())
    }
}

/// Whether CMake takes the expression.
pub fn compiles(pattern: &str) -> bool {
    let mut rest = pattern.as_bytes();
    alternatives(&mut rest).is_some() && rest.is_empty()
}

/// Reads up to a closing parenthesis. Says whether every match has a character, since `*` and `+`
/// may follow only such a part.
fn alternatives(rest: &mut &[u8]) -> Option<bool> {
    let (mut earlier_have_width, mut has_width) = (true, false);
    while let Some((&byte, after)) = rest.split_first().filter(|(byte, _)| **byte != b')') {
        *rest = after;
        let is_wide = match byte {
            b'|' => {
                earlier_have_width &= std::mem::take(&mut has_width);
                continue;
            }
            b'*' | b'+' | b'?' => return None,
            b'^' | b'$' => false,
            b'(' => alternatives(rest).filter(|_| rest.split_off_first().is_some())?,
            b'\\' => rest.split_off_first().map(|_| true)?,
            b'[' => {
                let members = rest.strip_prefix(b"^").unwrap_or(rest);
                let end = members.iter().skip(1).position(|byte| *byte == b']')? + 1;
                *rest = &members[end + 1..];
                let is_backwards = |three: &[u8]| three[1] == b'-' && three[0] > three[2];
                (!members[..end].windows(3).any(is_backwards)).then_some(true)?
            }
            _ => true,
        };
        let repeat = rest.first().copied().filter(|byte| b"*+?".contains(byte));
        if repeat.is_some_and(|repeat| repeat != b'?' && !is_wide) {
            return None;
        }
        *rest = &rest[usize::from(repeat.is_some())..];
        has_width |= is_wide && matches!(repeat, None | Some(b'+'));
    }
    Some(earlier_have_width && has_width)
}

/// CMake has no counted repetition and no named classes, and in brackets no escapes.
fn translate(mut pattern: &[u8]) -> String {
    let mut translated = String::new();
    let literal =
        |translated: &mut String, byte: u8| write!(translated, r"\x{byte:02X}").expect("a string");
    while let Some((&byte, rest)) = pattern.split_first() {
        pattern = rest;
        match (byte, rest) {
            (b'\\', [escaped, rest @ ..]) => {
                literal(&mut translated, *escaped);
                pattern = rest;
            }
            (b'[', _) => {
                let members = rest.strip_prefix(b"^").unwrap_or(rest);
                translated.push_str(if members.len() < rest.len() { "[^" } else { "[" });
                // A bracket that comes first is a member. Without a last one, compiling fails.
                let Some(end) =
                    members.iter().skip(1).position(|byte| *byte == b']').map(|at| at + 1)
                else {
                    break;
                };
                for (at, &member) in members[..end].iter().enumerate() {
                    match member == b'-' && at > 0 && at + 1 < end {
                        true => translated.push('-'),
                        false => literal(&mut translated, member),
                    }
                }
                translated.push(']');
                pattern = &members[end + 1..];
            }
            (b'^' | b'$' | b'.' | b'*' | b'+' | b'?' | b'|' | b'(' | b')', _) => {
                translated.push(byte.into())
            }
            _ => literal(&mut translated, byte),
        }
    }
    translated
}

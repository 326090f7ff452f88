//! Finds secrets by pattern: a vendor's prefix, or the text before them.

use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use regex::bytes::{Captures, Regex};

use super::heuristics::{self, has_both_cases, longest_word, looks_random};
use super::values::{ELLIPSIS, Values};
use super::{HIDDEN, KEY_MARK, LONGEST, Scope, Spans};

struct Pattern {
    /// A text with none of these, in any letter case, is not searched.
    triggers: &'static [&'static str],
    /// The last group is the secret. `KEYWORD`, `QUOTE`, `VALUE` and `CUT` expand to `PARTS`.
    pattern: &'static str,
    check: Check,
}

enum Check {
    None,
    Credential,
    /// The user information before a URL's host.
    Login,
    /// The first group is a name in running text.
    Assigned,
    /// The first group is an option's name.
    Option,
    /// The groups are a vendor's prefix, the rest, and what follows an ellipsis.
    Token,
    PrivateKey,
}

const KEYWORDS: &[&str] = &["token", "secret", "passw", "passphrase", "_pass", "credential", "key"];
const PARTS: [(&str, &str); 4] = [
    ("KEYWORD", r"[\w-]*(?i:token|secret|passw|passphrase|_pass|credential|key)[\w-]*"),
    ("QUOTE", r#"(?:\\*["']|&quot;|&apos;)"#),
    ("VALUE", r#"[\w+/~!#%^@-][[:graph:]&&[^"'<>&,;\\()\[\]{}]]{6,}"#),
    ("CUT", ELLIPSIS),
];
/// These prefixes also start ordinary names, such as `hf_Bert`.
const COMMON_PREFIXES: [&[u8]; 4] = [b"hf_", b"sk-", b"npm_", b"pypi-"];

const PATTERNS: [Pattern; 12] = [
    Pattern { triggers: &["://"], pattern: r#"://([^/\s"'<>]+)@"#, check: Check::Login },
    // A URL that is cut in its password.
    Pattern {
        triggers: &["://"],
        pattern: r#"://[\w-]+:(\d*[A-Za-z][^/\s"'<>@]*?)(?:CUT)"#,
        check: Check::None,
    },
    Pattern {
        triggers: &["authorization", "bearer "],
        pattern: r"(?:(?i:authorization)QUOTE?[:=,] ?b?QUOTE?(?:[A-Za-z]+ )?|Bearer )([\w.~+/=-]{8,})",
        check: Check::Credential,
    },
    Pattern {
        triggers: KEYWORDS,
        pattern: r#"(KEYWORD)(?:QUOTE? ?[:=] ?b?QUOTE?|" value=")(VALUE)"#,
        check: Check::Assigned,
    },
    Pattern {
        triggers: KEYWORDS,
        pattern: r"--(KEYWORD)(?:[= ]QUOTE?|QUOTE,? QUOTE)(VALUE)",
        check: Check::Option,
    },
    Pattern {
        triggers: &[
            "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "_pat_", "k_live_", "npm_", "akia",
        ],
        pattern: r"(hf_|gh[pousr]_|(?:github|dckr)_pat_|[sr]k_live_|npm_|AKIA)(\w*)(?:(?:CUT)(\w*))?",
        check: Check::Token,
    },
    Pattern {
        triggers: &["glpat-", "glrt-", "glcbt-", "xox", "xapp-", "sk-", "pypi-", "nvapi-", "aiza"],
        pattern: r"((?:glpat|glrt|glcbt|xox[a-z]|xapp|\bsk|pypi|nvapi)-|AIza)([\w-]*)(?:(?:CUT)([\w-]*))?",
        check: Check::Token,
    },
    // A JWT, a temporary AWS key, and base64 that starts with one of the usual prefixes.
    Pattern {
        triggers: &["eyj", "asia", "agzf", "z2hwx", "z2l0ahvix", "z2xwyxqt", "eg94"],
        pattern: r"(eyJ[\w-]{5,}\.[\w.-]{8,}|\bASIA[A-Z2-7]{16}\b|\b(?:aGZf|Z2hwX|Z2l0aHViX|Z2xwYXQt|eG94)[\w+/]{28,})",
        check: Check::None,
    },
    Pattern {
        triggers: &["hook"],
        pattern: r"(?:hooks\.slack\.com/[a-z]+/|webhook\.office\.com/|/api/webhooks/|https://hook[a-z.]*\.\.\.)([\w/@.%-]{8,})",
        check: Check::None,
    },
    Pattern {
        triggers: &["sig=", "signature="],
        pattern: r"[?&;-](?i:sig|signature)=([\w%+/=-]{16,})",
        check: Check::None,
    },
    // pytest shows the end of the environment without the name that the first value there has.
    Pattern {
        triggers: &["environ({"],
        pattern: r"environ\(\{[^\n]{0,300}?\.\.\.((?:\w*': '|'?:? ')?[^'\n<>]{4,})",
        check: Check::None,
    },
    Pattern {
        triggers: &[KEY_MARK],
        pattern: r"-----(BEGIN|END)[ A-Z0-9]* PRIVATE KEY[ A-Z]*-----",
        check: Check::PrivateKey,
    },
];

/// A bit for each pattern that may match `text`.
pub fn triggered(text: &[u8]) -> u32 {
    static TRIGGERS: LazyLock<(AhoCorasick, Vec<usize>)> = LazyLock::new(|| {
        let numbered = PATTERNS.iter().enumerate();
        let (owners, words): (Vec<_>, Vec<&str>) = numbered
            .flat_map(|(number, pattern)| pattern.triggers.iter().map(move |word| (number, *word)))
            .unzip();
        let mut builder = AhoCorasick::builder();
        builder.ascii_case_insensitive(true).kind(Some(AhoCorasickKind::DFA)).prefilter(false);
        (builder.build(words).expect("few and short"), owners)
    });
    let (searcher, owners) = &*TRIGGERS;
    searcher.find_overlapping_iter(text).fold(0, |all, found| all | 1 << owners[found.pattern()])
}

/// Most commands meet few triggers, so each pattern is compiled on first use.
fn regex(number: usize) -> &'static Regex {
    static COMPILED: [OnceLock<Regex>; PATTERNS.len()] =
        [const { OnceLock::new() }; PATTERNS.len()];
    COMPILED[number].get_or_init(|| {
        let pattern = format!("(?-u){}", PATTERNS[number].pattern);
        let pattern =
            PARTS.iter().fold(pattern, |pattern, (name, part)| pattern.replace(name, part));
        Regex::new(&pattern).expect("valid")
    })
}

/// Generated text has two capitals in a row or a digit after a letter, and most names have neither.
/// Without an early exit, this is vectorised.
fn may_be_generated(text: &[u8]) -> bool {
    text.iter().zip(text.get(1..).unwrap_or_default()).fold(false, |any, (first, next)| {
        any | first.is_ascii_uppercase() & next.is_ascii_uppercase()
            | first.is_ascii_alphabetic() & next.is_ascii_digit()
    })
}

pub fn find(text: &[u8], scope: Scope, spans: &mut Spans) {
    if scope == Scope::Name && !may_be_generated(text) {
        return;
    }
    let triggered = triggered(text);
    if triggered == 0 {
        return;
    }
    let (mut tokens, mut key_marks) = (Spans::new(), Vec::new());
    for number in (0..PATTERNS.len()).filter(|number| triggered & 1 << number != 0) {
        for found in regex(number).captures_iter(text) {
            let group = |number: usize| String::from_utf8_lossy(&found[number]);
            let is_secret = match PATTERNS[number].check {
                Check::None => true,
                // `ssh://git@host` and `docker://ubuntu@sha256:...` have no secret.
                Check::Login => found[1].contains(&b':') || heuristics::may_be_secret(&group(1)),
                Check::Credential => heuristics::is_credential(&group(1)),
                // In a traceback's source, it may be a function that is called.
                Check::Assigned => {
                    text.get(found.get_match().end()) != Some(&b'(')
                        && heuristics::is_assigned_secret(&group(1), &group(2))
                }
                Check::Option => {
                    heuristics::is_secret_name(&group(1)) && heuristics::is_credential(&group(2))
                }
                Check::Token => {
                    tokens.extend(token(text, &found));
                    false
                }
                Check::PrivateKey => {
                    key_marks.push((&found[1] == b"BEGIN", found.get_match().range()));
                    false
                }
            };
            let fits_scope = |secret: &[u8]| {
                let is_masked = memchr::memmem::find(secret, HIDDEN.as_bytes()).is_some();
                match scope {
                    Scope::Text => secret != HIDDEN.as_bytes(),
                    Scope::Name => !is_masked && longest_word(secret) >= 12 && looks_random(secret),
                }
            };
            let secret = found.get(found.len() - 1).filter(|_| is_secret);
            spans
                .extend(secret.filter(|secret| fits_scope(secret.as_bytes())).map(|at| at.range()));
        }
    }
    spans.extend(private_keys(text, &key_marks));
    if scope == Scope::Text && !tokens.is_empty() {
        spans.extend(other_pieces(text, &tokens));
    }
    spans.extend(tokens);
}

fn is_base64_like(text: &[u8]) -> bool {
    looks_random(text) && has_both_cases(text)
}

/// A token with a vendor's prefix, or its parts if it is wrapped over lines.
fn token(text: &[u8], found: &Captures) -> Spans {
    static NEXT_LINE: LazyLock<Regex> = LazyLock::new(|| {
        let prefix = r#"(?:E |\[\w+\]:|[ \t>|+#'"-]){0,32}"#;
        Regex::new(&format!(r#"(?-u)^['"]?(?:\\?\r?\n|\\n){prefix}([\w-]{{4,}})"#)).expect("valid")
    });
    let (whole, is_common) = (found.get_match().range(), COMMON_PREFIXES.contains(&&found[1]));
    let (mut body, mut parts) = (found[2].to_vec(), Vec::from([whole.clone()]));
    let starts_word = !text[..whole.start].last().is_some_and(u8::is_ascii_alphanumeric);
    let changes_case = |part: &[u8]| {
        let differs = |pair: &&[u8]| pair[0].is_ascii_uppercase() != pair[1].is_ascii_uppercase();
        4 * part.windows(2).filter(differs).count() > part.len()
    };
    let mut end = whole.end;
    while let Some(next) = NEXT_LINE.captures(&text[end..]).and_then(|line| line.get(1)) {
        // A token of letters alone is told from words only by its changes of case.
        let is_rest = body.len() < 30 && changes_case(&body) && changes_case(next.as_bytes());
        if !is_base64_like(next.as_bytes()) && !is_rest || next.as_bytes().starts_with(&found[1]) {
            break;
        }
        body.extend(next.as_bytes());
        parts.push(end + next.start()..end + next.end());
        end += next.end();
    }
    let is_whole = match is_common {
        true => {
            let is_odd = looks_random(&body) || body.iter().any(u8::is_ascii_digit);
            longest_word(&body) >= if starts_word && is_odd { 20 } else { 30 }
                || starts_word && body.len() >= 30 && is_base64_like(&body)
        }
        false if starts_word => body.len() >= 16,
        // The prefix may be the end of a word, as in `highp_vec4_lines`.
        false => longest_word(&body) >= if looks_random(&body) { 16 } else { 30 },
    };
    let is_shortened = found.get(3).is_some_and(|tail| {
        let is_name = text[..whole.start].ends_with(b"_");
        starts_word
            && !is_name
            && (tail.len() >= 3 || body.len() >= 8 && (!is_common || is_base64_like(&body)))
    });
    if is_whole || is_shortened { parts } else { Vec::new() }
}

/// A diff shows a token's middle or end without its prefix.
fn other_pieces(text: &[u8], tokens: &Spans) -> Spans {
    const MAX_TOKENS: usize = 64;
    let (mut values, mut spans) = (Values::default(), Spans::new());
    let parts = tokens.iter().flat_map(|token| text[token.clone()].split(|byte| *byte == b'.'));
    let is_revealing =
        |part: &&[u8]| part.len() >= 8 && (looks_random(part) || has_both_cases(part));
    for part in parts.filter(is_revealing).take(MAX_TOKENS) {
        values.add(&String::from_utf8_lossy(part), Scope::Text);
    }
    values.find(text, Scope::Text, &mut spans);
    let word = |bytes: &mut dyn Iterator<Item = &u8>| {
        bytes.take(100).take_while(|byte| byte.is_ascii_alphanumeric()).count()
    };
    let widened = |span: Range<usize>| {
        span.start - word(&mut text[..span.start].iter().rev())
            ..span.end + word(&mut text[span.end..].iter())
    };
    spans.into_iter().map(widened).collect()
}

/// The base64 after a `BEGIN` line or before an `END` line. Either may have been cut off.
fn private_keys(text: &[u8], marks: &[(bool, Range<usize>)]) -> Spans {
    static BASE64: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)\\[nr]|([A-Za-z0-9+/]{4,}=*)").expect("valid"));
    let mut spans = Spans::new();
    for (index, (begins, mark)) in marks.iter().enumerate() {
        let (before, after) = (marks[..index].last(), marks.get(index + 1));
        let (range, is_closed) = match begins {
            true => {
                let end = after.map_or(text.len(), |(_, next)| next.start);
                let is_closed =
                    after.is_some_and(|(begins, _)| !begins) && end - mark.end < LONGEST;
                (mark.end..end.min(mark.end + LONGEST), is_closed)
            }
            false => {
                let start = before.map_or(0, |(_, last)| last.end);
                (start.max(mark.start.saturating_sub(LONGEST))..mark.start, false)
            }
        };
        let runs = BASE64.captures_iter(&text[range.clone()]).filter_map(|run| run.get(1));
        let is_key = |run: &[u8]| {
            run.len() >= 16 && (is_closed || is_base64_like(run))
                || is_closed && (run.ends_with(b"=") || is_base64_like(run))
        };
        let keys = runs.filter(|run| is_key(run.as_bytes()));
        spans.extend(keys.map(|run| range.start + run.start()..range.start + run.end()));
    }
    spans
}

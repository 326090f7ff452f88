//! Heuristics that distinguish the names and values of secrets from those of settings.

/// These mark a secret anywhere within a word of its name.
const STEMS: [&str; 5] = ["TOKEN", "SECRET", "PASSW", "PASSPHRASE", "CREDENTIAL"];
/// These mark a secret only as the last word of its name.
const SUFFIXES: &str = "PASS PWD PAT AUTH AUTHORIZATION CREDS COOKIE DSN";
/// A name that ends in one of these is a setting about a secret, like `SSH_KEY_FILE`.
const SETTINGS: &str = "FILE FILES PATH DIR FOLDER NAME TYPE SIZE LENGTH COUNT LIMIT SOCK HELPER \
    MODE METHOD PROVIDER USER USERNAME HOST ENDPOINT ALGORITHM FORMAT TIMEOUT PREFIX";
/// With one of these before it, no word names a credential.
const HARMLESS: &str = "EOS BOS PAD MAX NUM NO USE";
/// A key of these kinds is an identifier, while a `PROJECT_TOKEN` or a `CACHE_PASSWORD` is secret.
const HARMLESS_KEYS: &str = "CACHE CONFIG PUBLIC SORT PARTITION PROJECT STEP GROUP PLAN DISPATCH";
/// In log text, most keys are a dictionary's and most tokens a parser's, except for these kinds.
const KINDS: &str = "API ACCESS SECRET PRIVATE AUTH LICENSE SIGNING ENCRYPTION ACCOUNT REFRESH \
    SESSION BEARER DEPLOY HF GITHUB";

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// The words of `snake_case`, `kebab-case` or `camelCase`, in capitals.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut last) = (String::new(), ' ');
    for character in name.chars() {
        spaced.extend((last.is_lowercase() && character.is_uppercase()).then_some(' '));
        spaced.push(if character.is_alphabetic() { character.to_ascii_uppercase() } else { ' ' });
        last = character;
    }
    spaced.split_whitespace().map(Into::into).collect()
}

fn has_stem(word: &str) -> bool {
    STEMS.iter().any(|stem| word.contains(stem)) && !word.contains("TOKENI")
}

fn is_key(word: &str) -> bool {
    word.trim_end_matches('S').ends_with("KEY") && !word.starts_with("MONKEY")
        || word.contains("APIKEY")
}

/// Whether the name of a variable, a fact or an option suggests a secret.
pub fn is_secret_name(name: &str) -> bool {
    let words = words(name);
    let Some(last) = words.last().filter(|last| !is_in(SETTINGS, last)) else {
        return false;
    };
    let is_secret = |(index, word): (usize, &String)| {
        let before = index.checked_sub(1).map_or("", |index| &words[index]);
        (has_stem(word) || word == "WEBHOOK" || is_key(word) && !is_in(HARMLESS_KEYS, before))
            && !is_in(HARMLESS, before)
    };
    words.iter().enumerate().any(is_secret) || is_in(SUFFIXES, last) && name != "PWD"
}

/// Whether letter case and digits change more often than they do in words.
pub fn looks_random(text: &[u8]) -> bool {
    let (mut segments, mut characters, mut last) = (0, 0, b' ');
    for &byte in text {
        let goes_on = match byte {
            b'a'..=b'z' => last.is_ascii_alphabetic(),
            b'A'..=b'Z' => last.is_ascii_uppercase(),
            _ => last.is_ascii_digit(),
        };
        if byte.is_ascii_alphanumeric() {
            (segments, characters) = (segments + usize::from(!goes_on), characters + 1);
        }
        last = byte;
    }
    segments * 3 > characters
}

pub fn longest_word(text: &[u8]) -> usize {
    text.split(|byte| !byte.is_ascii_alphanumeric()).map(<[u8]>::len).max().unwrap_or(0)
}

pub fn has_both_cases(text: &[u8]) -> bool {
    text.iter().any(u8::is_ascii_uppercase) && text.iter().any(u8::is_ascii_lowercase)
}

pub fn has_letter_and_digit(text: &[u8]) -> bool {
    text.iter().any(u8::is_ascii_digit) && text.iter().any(u8::is_ascii_alphabetic)
}

/// Whether `value` is numbers, a path, a placeholder, or already masked.
fn is_setting(value: &str) -> bool {
    let is_path = value.contains('/')
        && !value.contains("://")
        && (super::PATH_EXISTS.get().is_some_and(|exists| exists(value))
            || ["~/", "./", "../"].iter().any(|start| value.starts_with(start))
            || value.starts_with('/') && longest_word(value.as_bytes()) < 12);
    let is_number = |part: &str| part.len() < 12 && part.parse::<f64>().is_ok();
    is_path
        || value.split([',', 'x']).all(is_number)
        || value.contains(super::HIDDEN)
        || ["${", "$(", "{{", "<"].iter().any(|start| value.starts_with(start))
}

/// Tests the value of a secret's name. A short word, such as `postgres`, is too common to mask.
pub fn may_be_secret(value: &str) -> bool {
    let is_word =
        value.bytes().all(|byte| byte.is_ascii_alphabetic()) && !looks_random(value.as_bytes());
    let shortest = match is_word {
        true => 10,
        false if has_letter_and_digit(value.as_bytes()) && value.contains(char::is_lowercase) => 7,
        false => 8,
    };
    value.len() >= shortest && !is_setting(value)
}

/// Tests the text after a secret's name in a log, where it could also be an ordinary word.
pub fn is_credential(value: &str) -> bool {
    let bytes = value.as_bytes();
    (has_letter_and_digit(bytes) || looks_random(bytes) || longest_word(bytes) >= 24)
        && may_be_secret(value)
}

/// Tests `name=value` or `name: value` in a log, which is full of harmless keys and tokens.
pub fn is_assigned_secret(name: &str, value: &str) -> bool {
    if !is_secret_name(name) || name.starts_with("test") || value.contains(' ') {
        return false;
    }
    let is_variable = name.contains('_') && !name.contains(char::is_lowercase);
    let is_generated = || {
        let bytes = value.as_bytes();
        (longest_word(bytes) >= 12 && looks_random(bytes) || longest_word(bytes) >= 24)
            && may_be_secret(value)
    };
    let is_long = || is_variable && value.len() >= 16 && may_be_secret(value);
    let words = words(name);
    let (kind, last) = match &words[..] {
        [.., kind, last] => (&**kind, &**last),
        [last] => ("", &**last),
        [] => return false,
    };
    let is_clearly_named = match last {
        "KEY" => is_in(KINDS, kind),
        "TOKEN" => is_in(KINDS, kind) || is_variable,
        _ => has_stem(last) && last != "TOKENS" || last == "APIKEY",
    };
    match is_clearly_named {
        _ if value.contains("://") => false,
        true => is_credential(value) || is_long(),
        false => {
            (is_variable || last == "TOKEN") && is_generated()
                || last == "KEY" && is_long() && is_credential(value)
        }
    }
}

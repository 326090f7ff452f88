//! Tells the names and values of secrets from those of settings.

use std::path::Path;

/// Within any word of a name.
const STEMS: [&str; 5] = ["TOKEN", "SECRET", "PASSW", "PASSPHRASE", "CREDENTIAL"];
/// As the last word of a name.
const LAST_WORDS: [&str; 8] =
    ["PASS", "PWD", "PAT", "AUTH", "AUTHORIZATION", "CREDS", "COOKIE", "DSN"];
/// A name that ends in one of these is of a setting about a secret.
const SETTINGS: [&str; 24] = [
    "FILE",
    "FILES",
    "PATH",
    "DIR",
    "FOLDER",
    "NAME",
    "TYPE",
    "SIZE",
    "LENGTH",
    "COUNT",
    "LIMIT",
    "SOCK",
    "HELPER",
    "MODE",
    "METHOD",
    "PROVIDER",
    "USER",
    "USERNAME",
    "HOST",
    "ENDPOINT",
    "ALGORITHM",
    "FORMAT",
    "TIMEOUT",
    "PREFIX",
];
/// With one of these before it, a key or a token is no credential.
const HARMLESS: [&str; 13] = [
    "CACHE",
    "PUBLIC",
    "SORT",
    "PRIMARY",
    "PARTITION",
    "PROJECT",
    "EOS",
    "BOS",
    "PAD",
    "MAX",
    "NUM",
    "NO",
    "USE",
];
/// In running text, a key is a dictionary's unless it is of one of these kinds.
const KINDS_OF_KEY: [&str; 9] =
    ["API", "ACCESS", "SECRET", "PRIVATE", "AUTH", "LICENSE", "SIGNING", "ENCRYPTION", "ACCOUNT"];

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

/// Of a variable, a fact or an option.
pub fn is_secret_name(name: &str) -> bool {
    let words = words(name);
    let Some(last) = words.last().filter(|last| !SETTINGS.contains(&last.as_str())) else {
        return false;
    };
    let is_secret = |(place, word): (usize, &String)| {
        (has_stem(word) || is_key(word) || word == "WEBHOOK")
            && !(place > 0 && HARMLESS.contains(&&*words[place - 1]))
    };
    words.iter().enumerate().any(is_secret) || LAST_WORDS.contains(&&**last) && name != "PWD"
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

fn has_letter_and_digit(value: &str) -> bool {
    value.contains(|c: char| c.is_ascii_digit()) && value.contains(char::is_alphabetic)
}

/// A number, a path, a placeholder, or what is masked already.
fn is_setting(value: &str) -> bool {
    let is_path = value.contains('/')
        && !value.contains("://")
        && (Path::new(value).exists()
            || ["~/", "./", "../"].iter().any(|start| value.starts_with(start))
            || value.starts_with('/') && longest_word(value.as_bytes()) < 12);
    is_path
        || value.len() < 12 && value.parse::<f64>().is_ok()
        || value.contains(super::HIDDEN)
        || ["${", "$(", "{{", "<"].iter().any(|start| value.starts_with(start))
}

/// For what has a secret's name. A short word, such as `postgres`, is everywhere and guards nothing.
pub fn may_be_secret(value: &str) -> bool {
    let is_word =
        value.bytes().all(|byte| byte.is_ascii_alphabetic()) && !looks_random(value.as_bytes());
    let shortest = match is_word {
        true => 10,
        false if has_letter_and_digit(value) && value.contains(char::is_lowercase) => 7,
        false => 8,
    };
    value.len() >= shortest && !is_setting(value)
}

/// For what follows a secret's name in running text, where it could also be the next word.
pub fn is_credential(value: &str) -> bool {
    let bytes = value.as_bytes();
    (has_letter_and_digit(value) || looks_random(bytes) || longest_word(bytes) >= 24)
        && may_be_secret(value)
}

/// For `name=value` and `name: value` in running text, which is full of other keys and tokens.
pub fn is_assigned_secret(name: &str, value: &str) -> bool {
    if !is_secret_name(name) || name.starts_with("test") || value.contains(' ') {
        return false;
    }
    let is_variable = name.contains('_') && !name.contains(char::is_lowercase);
    let is_dense = || value.len() >= 16 && looks_random(value.as_bytes());
    match &words(name)[..] {
        _ if value.contains("://") => false,
        _ if is_variable => is_credential(value) || value.len() >= 16 && may_be_secret(value),
        [.., kind, key] if key == "KEY" => KINDS_OF_KEY.contains(&&**kind) && is_credential(value),
        [token] if token == "TOKEN" => is_dense() && is_credential(value),
        [.., last] => (has_stem(last) || last == "APIKEY") && is_credential(value),
        [] => false,
    }
}

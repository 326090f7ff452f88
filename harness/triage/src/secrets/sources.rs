//! Where secrets come from: variables, arguments and the config.

use std::ffi::OsString;

use super::heuristics::{is_credential, is_secret_name, looks_random, may_be_secret};
use super::{KNOWN, Scope, known, patterns};

#[derive(Default)]
struct Collector(Vec<String>);

impl Collector {
    fn variable(&mut self, name: &str, value: &str) {
        let value = value.trim();
        // `TOKEN_URL` says where to get one.
        let upper = name.to_uppercase();
        let is_address = value.contains("://") && upper.contains("TOKEN") && upper.ends_with("URL");
        if is_secret_name(name) && may_be_secret(value) && !is_address {
            self.0.push(value.to_owned());
        }
        self.scan(value);
    }

    /// Collects secrets that match a pattern, such as a URL's password or a token in a command.
    fn scan(&mut self, text: &str) {
        let mut spans = Vec::new();
        patterns::find(text.as_bytes(), Scope::Text, &mut spans);
        for span in spans {
            let (before, found) = (&text.as_bytes()[..span.start], &text.as_bytes()[span]);
            let found = String::from_utf8_lossy(found);
            let secret = match found.split_once(':') {
                _ if !before.ends_with(b"://") => &found,
                Some((_user, password)) => password,
                None if looks_random(found.as_bytes()) && found.len() >= 16 => &found,
                None => "",
            };
            self.0.extend(may_be_secret(secret).then(|| secret.to_owned()));
        }
    }

    fn arguments(&mut self, words: &[impl AsRef<str>]) {
        let is_name =
            |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        let mut option = "";
        for word in words.iter().map(AsRef::as_ref) {
            // After an option without a value, the next word is something else, such as a test.
            let is_value = !word.starts_with('-')
                && !word.contains("::")
                && (is_credential(word) || !word.contains(['/', '.']));
            self.variable(if is_value { option } else { "" }, word);
            // As in `--fact=token=value`.
            let mut rest = word;
            while let Some((name, value)) = rest.split_once('=').filter(|(name, _)| is_name(name)) {
                self.variable(name, value);
                rest = value;
            }
            option = if word.starts_with('-') && is_name(word) { word } else { "" };
        }
    }

    fn table(&mut self, key: &str, value: &toml::Value) {
        match value {
            toml::Value::Table(table) => {
                for (name, value) in table {
                    match value.as_str() {
                        Some(text) if matches!(key, "env" | "facts") => self.variable(name, text),
                        _ => self.table(name, value),
                    }
                }
            }
            toml::Value::Array(items) if items.iter().all(toml::Value::is_str) => {
                self.arguments(&Vec::from_iter(items.iter().filter_map(toml::Value::as_str)));
            }
            toml::Value::Array(items) => items.iter().for_each(|item| self.table(key, item)),
            toml::Value::String(text) => self.scan(text),
            _ => {}
        }
    }

    fn register(mut self, scope: Scope) {
        self.0.retain(|secret| !known().has(secret, scope));
        for secret in self.0 {
            KNOWN.write().unwrap_or_else(|poisoned| poisoned.into_inner()).add(&secret, scope);
        }
    }
}

/// Learns the secrets in a process's variables and arguments.
pub fn learn(variables: &[(OsString, OsString)], arguments: &[OsString], scope: Scope) {
    let mut found = Collector::default();
    for (name, value) in variables {
        found.variable(&name.to_string_lossy(), &value.to_string_lossy());
    }
    found.arguments(&Vec::from_iter(arguments.iter().map(|word| word.to_string_lossy())));
    found.register(scope);
}

/// Learns the secrets in a config's `env`, `facts` and commands.
pub fn learn_config(text: &str) {
    let mut found = Collector::default();
    found.table("", &toml::Value::Table(text.parse().unwrap_or_default()));
    found.register(Scope::Name);
}

/// Learns the secrets in a fact that a command printed.
pub fn learn_fact(name: &str, value: &str) {
    let mut found = Collector::default();
    found.variable(name, value);
    found.register(Scope::Text);
}

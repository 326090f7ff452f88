//! An entry's `when`: what a fact of the run must be.

use std::cmp::Ordering;

use super::format::FactMatcher;
use crate::error::Result;
use crate::model::Facts;

pub struct Condition {
    pub fact: String,
    /// Each alternative's text and parsed form. At least one must be satisfied.
    alternatives: Vec<(String, Constraint)>,
}

enum Constraint {
    Value,
    Bounds(Vec<(&'static [Ordering], Vec<u64>)>),
}

const OPERATORS: [(&str, &[Ordering]); 7] = [
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    ("==", &[Ordering::Equal]),
    ("=", &[Ordering::Equal]),
    (">", &[Ordering::Greater]),
    ("<", &[Ordering::Less]),
];

impl Condition {
    pub fn new(fact: &str, wanted: &FactMatcher) -> Result<Self> {
        let written = match wanted {
            FactMatcher::Text(text) => vec![text.clone()],
            FactMatcher::Count(count) => vec![count.to_string()],
            FactMatcher::AnyOf(texts) => texts.clone(),
        };
        let read = |text: String| {
            parse(text.trim()).map(|constraint| (text.trim().to_owned(), constraint))
        };
        let alternatives = written.into_iter().map(read).collect::<Result<_>>()?;
        Ok(Self { fact: fact.to_owned(), alternatives })
    }

    pub fn fits(&self, facts: &Facts) -> bool {
        facts.get(&self.fact).is_some_and(|actual| self.accepts(actual))
    }

    /// An alternative that none of `runs` satisfies, with the fact's name.
    pub fn uncovered_value<'a>(
        &self,
        runs: impl Iterator<Item = &'a Facts> + Clone,
    ) -> Option<String> {
        let values = runs.filter_map(|facts| facts.get(&self.fact));
        let is_met = |constraint| values.clone().any(|actual| self.satisfies(constraint, actual));
        let (text, _) = self.alternatives.iter().find(|constraint| !is_met(constraint))?;
        Some(format!("{} {text}", self.fact))
    }

    fn accepts(&self, actual: &str) -> bool {
        self.alternatives.iter().any(|constraint| self.satisfies(constraint, actual))
    }

    /// Whether every run that fits `other` fits this too.
    pub fn covers(&self, other: &Self) -> bool {
        // The result changes only at a bound, so it is enough to probe at and just after each.
        let mut probes = vec!["0".to_owned()];
        for (text, constraint) in self.alternatives.iter().chain(&other.alternatives) {
            match constraint {
                Constraint::Value => probes.push(text.clone()),
                Constraint::Bounds(bounds) => {
                    for (_, bound) in bounds {
                        let parts: Vec<_> = bound.iter().map(u64::to_string).collect();
                        probes.extend([parts.join("."), parts.join(".") + ".0.0.0.1"]);
                    }
                }
            }
        }
        self.fact == other.fact
            && probes.iter().all(|probe| self.accepts(probe) || !other.accepts(probe))
    }

    pub fn explain(&self, facts: &Facts) -> String {
        let actual = facts.get(&self.fact);
        let wanted: Vec<_> = self.alternatives.iter().map(|(text, _)| text.as_str()).collect();
        let actual = actual.map_or("no such fact".into(), |actual| format!("{actual:?}"));
        let wanted = wanted.join(" or ");
        format!("the entry requires {} {wanted}, and the run has {actual}", self.fact)
    }

    fn satisfies(&self, (text, constraint): &(String, Constraint), actual: &str) -> bool {
        match constraint {
            Constraint::Bounds(bounds) => numbers(actual).is_some_and(|(actual, _)| {
                bounds.iter().all(|(allowed, bound)| allowed.contains(&compare(&actual, bound)))
            }),
            Constraint::Value if self.fact == "gpu" => {
                let (wanted, name) = (words(text), words(actual));
                !wanted.is_empty() && name.windows(wanted.len()).any(|run| run == wanted)
            }
            Constraint::Value => match (numbers(text), numbers(actual)) {
                // A commit hash can start with digits, so only dotted versions may have a suffix.
                (Some((wanted, "")), Some((actual, rest)))
                    if rest.is_empty() || wanted.len() > 1 =>
                {
                    compare(&actual, &wanted).is_eq()
                }
                _ => text == actual,
            },
        }
    }
}

fn parse(text: &str) -> Result<Constraint> {
    if text.is_empty() {
        bail!(Usage, "an empty value matches no run");
    }
    if !text.starts_with(['<', '>', '=', '!', '~', '^']) {
        return Ok(Constraint::Value);
    }
    let bound = |part: &str| {
        let (rest, allowed) = OPERATORS
            .iter()
            .find_map(|(sign, allowed)| Some((part.trim().strip_prefix(sign)?, *allowed)))?;
        let (numbers, rest) = numbers(rest.trim())?;
        rest.is_empty().then_some((allowed, numbers))
    };
    let bounds = text.split(',').map(bound).collect::<Option<_>>();
    bounds.map(Constraint::Bounds).ok_or_else(|| error!(Usage, "{text:?} is not a comparison"))
}

/// The first two numbers of a version.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(u64, u64);

impl Version {
    pub fn next(self) -> Self {
        Self(self.0, self.1.saturating_add(1))
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

pub fn version(text: &str) -> Option<Version> {
    match numbers(text)?.0[..] {
        [major, minor, ..] => Some(Version(major, minor)),
        _ => None,
    }
}

/// The leading numbers of a version, count or date, and the rest: `2.16.0a0` is 2, 16, 0 and `a0`.
fn numbers(text: &str) -> Option<(Vec<u64>, &str)> {
    if text.len() == 10 && text.parse::<chrono::NaiveDate>().is_ok() {
        return Some((vec![text.replace('-', "").parse().ok()?], ""));
    }
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let dotted = text[..end].trim_end_matches('.');
    let parts = dotted.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    Some((parts, &text[dotted.len()..]))
}

/// Missing parts are zero.
fn compare(a: &[u64], b: &[u64]) -> Ordering {
    let part = |numbers: &[u64], index| numbers.get(index).copied().unwrap_or(0);
    (0..a.len().max(b.len()))
        .map(|index| part(a, index).cmp(&part(b, index)))
        .find(|order| order.is_ne())
        .unwrap_or(Ordering::Equal)
}

fn words(text: &str) -> Vec<String> {
    crate::text::words(text).map(str::to_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn facts_fit_as_documented() {
        for (fact, wanted, actual, fits) in [
            ("torch", ">=2.16", "2.16.0a0+rocm10", true),
            ("torch", ">=2.16", "2.9", false),
            ("torch", ">=2.16, <2.17", "2.16.4", true),
            ("torch", ">=2.16,<2.17", "2.17.0.dev1", false),
            ("torch", "!=2.16", "unknown", false),
            ("torch", "2.11", "2.11.0+cu130", true),
            ("torch", "2.1", "2.11.0", false),
            ("gpus", ">=64", "8", false),
            ("gpus", "8", "8", true),
            ("commit", "12", "12ab34", false),
            ("torch_date", ">=2026-11-13", "20261115", true),
            ("torch_date", "<20261113", "2026-11-15", false),
            ("gpu", "MI300X", "AMD Instinct MI300X", true),
            ("gpu", "MI300", "AMD Instinct MI300X", false),
            ("gpu", "A100", "NVIDIA A100-SXM4-80GB", true),
            ("gpu", "H200", "NVIDIA GH200", false),
            ("arch", "sm_90", "sm_90", true),
            ("arch", "gfx9", "gfx942", false),
        ] {
            let condition = Condition::new(fact, &FactMatcher::Text(wanted.into())).unwrap();
            let facts = Facts::from([(fact.into(), actual.into())]);
            assert_eq!(condition.fits(&facts), fits, "{wanted} against {actual}");
            assert!(!condition.fits(&Facts::new()));
        }
    }
}

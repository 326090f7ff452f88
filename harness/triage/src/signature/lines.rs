//! A failure's lines, without what runners and launchers put before each.

use std::sync::LazyLock;

use regex::Regex;

/// Each prefix's pattern and a sample. Prefixes that name a rank separate the ranks' lines.
const PREFIXES: &[(&str, &str)] = &[
    // PyTorch, and torchrun --tee
    (r"\[(?:rank|default)\d+\]:", "[rank1]:"),
    // Open MPI's --tag-output
    (r"\[[\w@.-]+,\d+\]<std(?:out|err)>:", "[1,0]<stdout>:"),
    // MPICH's -prepend-rank, but not NCCL's `host:1:2 [0]`
    (r"\[\d+\] ", "[3] "),
    // srun --label, and ctest --verbose
    (r" {0,3}\d{1,5}:(?: |$)", " 3: "),
    // lit
    (r"# \|(?: |$)", "# | "),
];

static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    let any: Vec<_> = PREFIXES.iter().map(|(pattern, _)| *pattern).collect();
    Regex::new(&format!("(?-u)^(?:{})+", any.join("|"))).expect("valid")
});

#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub whole: &'a str,
    /// Without prefixes and white space at its ends.
    pub text: &'a str,
    pub indentation: usize,
    /// Whether pytest marks it with `E`.
    pub is_marked: bool,
    tag: &'a str,
}

impl<'a> Line<'a> {
    pub fn new(whole: &'a str) -> Self {
        let marked =
            whole.strip_prefix('E').filter(|rest| rest.starts_with("   ") || rest.is_empty());
        let may_be_tagged = whole.trim_start().starts_with(|c| matches!(c, '[' | '#' | '0'..='9'));
        let tag =
            may_be_tagged.then(|| PREFIX.find(whole)).flatten().map_or("", |tag| tag.as_str());
        let rest = marked.unwrap_or(&whole[tag.len()..]);
        // A launcher can tag pytest's lines, and pytest can quote a rank's.
        let (rest, is_marked) = match (rest.strip_prefix("E   "), rest.trim_start()) {
            (Some(rest), _) => (rest, true),
            (_, inner) if marked.is_some() && inner.starts_with("[rank") => {
                (inner.split_once("]:").map_or(rest, |(_, rest)| rest), true)
            }
            _ => (rest, marked.is_some()),
        };
        let text = rest.trim();
        Self { whole, text, indentation: rest.len() - rest.trim_start().len(), is_marked, tag }
    }

    pub fn with_indentation(&self) -> &'a str {
        let (end, length) = (self.whole.trim_end().len(), self.text.len() + self.indentation);
        if self.text.is_empty() { "" } else { &self.whole[end - length..end] }
    }
}

/// Splits `source` into lines, grouped by rank in the order in which the ranks first printed.
pub fn of(source: &str) -> Vec<Line<'_>> {
    let mut lines: Vec<_> = source.lines().map(Line::new).collect();
    if lines.iter().any(|line| !line.tag.is_empty()) {
        // Only a prefix that starts several lines can have cut a traceback apart.
        let mut uses = indexmap::IndexMap::<_, usize>::new();
        lines.iter().for_each(|line| *uses.entry(line.tag).or_default() += 1);
        lines.sort_by_cached_key(|line| match uses.get_full(line.tag) {
            Some((place, tag, 2..)) if !tag.is_empty() => 1 + place,
            _ => 0,
        });
    }
    lines
}

#[cfg(test)]
#[test]
fn each_prefix_goes() {
    for (_, sample) in PREFIXES {
        assert_eq!(Line::new(&format!("{sample} wrong sum")).text, "wrong sum", "{sample}");
    }
}

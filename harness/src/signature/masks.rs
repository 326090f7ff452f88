//! The parts of an error that differ between two failures with one cause.

use std::sync::LazyLock;

use regex_automata::Input;
use regex_automata::meta::Regex;
use regex_automata::util::syntax;

pub struct Mask {
    /// ASCII, and in any case.
    finds: &'static str,
    hides: Part,
    pub placeholder: &'static str,
    /// What stands for it in an entry's `message`.
    pub expression: &'static str,
}

/// Of what a mask finds. The rest stays.
enum Part {
    Whole,
    Numbers,
    Folder,
}

const fn whole(finds: &'static str, placeholder: &'static str, expression: &'static str) -> Mask {
    Mask { finds, hides: Part::Whole, placeholder, expression }
}

const fn numbers(finds: &'static str, expression: &'static str) -> Mask {
    Mask { finds, hides: Part::Numbers, placeholder: "<n>", expression }
}

static OWN_NAME: Mask = whole("", "<test>", r"\S+");
static OWN_SENTENCE: Mask = whole("", "<test>", ".+");

macro_rules! temporary_path {
    () => {
        r"(?:/[\w.@+-]+)*/(?:\.tmp|tmp(?:\b|\w{3})|pytest-of-|dev/shm/|var/folders/|torch_\d+_)[\w.@+/~=%-]*"
    };
}

static MASKS: &[Mask] = &[
    whole(r"(?-i:while running )'[ -~]*'", "while running <test>", "while running '.+'"),
    whole(concat!(temporary_path!(), r"\.\w+:\d+(?::\d+)?"), "<tmp>:<n>", r"/\S+:[\d:]+"),
    whole(temporary_path!(), "<tmp>", r"/\S+"),
    // `__FILE__` holds the place of the checkout, which is another on each machine.
    Mask {
        finds: r"\B(?:/[\w.@+~=%-]+)+/[\w.+-]+\.(?:c|cc|cpp|cu|cuh|h|hpp)[:(]\d",
        hides: Part::Folder,
        placeholder: "<folder>",
        expression: r"/\S+",
    },
    whole(r"\b(?-i:0x)[0-9a-f]{6,}\b", "<address>", "0x[0-9a-fA-F]+"),
    whole(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "<id>", "[0-9a-fA-F-]+"),
    whole(r"@[0-9a-f]{6,8}\b", "@<address>", r"@\w+"),
    whole(
        r"\[?\b\d{1,3}(?:\.\d{1,3}){3}\b\]?(?::\d+|<\d+>|, \d{4,5}\b)?",
        "<address>",
        r"[\d.:<>\[\], ]+",
    ),
    whole(r"\([a-z][\w.-]*, \d{4,5}\)", "(<address>)", r"\(\S+, \d+\)"),
    whole(r"(?-i:CUDA device )[0-9a-f]{4,}\b", "CUDA device <n>", r"CUDA device \w+"),
    // NCCL starts its lines with the host, process, thread and device, and nccl-tests with the host.
    whole(r"\b[\w.-]+:\d+:\d+ \[\d+\]", "<rank>", r"\S+ \[\d+\]"),
    whole(r"^[\w.-]+(?-i:: Test )", "<host>: Test ", r"\S+: Test "),
    whole(
        r"\b(?:\d{4}-\d\d-\d\d[T ]|[EWIF]\d{3,4} )?\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?",
        "<time>",
        r"\w[\d:.,TtZz+ -]+",
    ),
    whole(
        r"\b\d+(?:\.\d+)? ?(?:[num]?s|m|h|secs?|mins?|(?:milli|micro)?seconds?|minutes?)\b(?: \d+(?:m|s|ms)\b)*",
        "<time>",
        r"[\d.]+ ?\w+(?: \d\w+)*",
    ),
    whole(
        r"\b\d+(?:\.\d+)? ?(?:[KMGT]iB|bytes)(?-i: is free)",
        "<size> is free",
        r"[\d.]+ ?\w+ is free",
    ),
    whole(r"\b\d+(?:\.\d+)? ?[KMGT]iB\b", "<size>", r"[\d.]+ ?\w+"),
    whole(r"\b\d+\.\d{4,}(?-i:e[+-]?\d+)?", "<n>", r"[\d.e+-]+"),
    // A slowdown differs from run to run, so its entry leaves room, but not for any growth.
    numbers(r"than the baseline by 1?\d\.\d%", r"[12]?\d\.\d"),
    numbers(r"than the baseline by [2-6]\d\.\d%", r"\d?\d\.\d"),
    numbers(r"than the baseline by \d+\.\d%", r"\d+\.\d"),
    numbers(r"\branks[ :=\[(]{0,3}\d+(?:(?:, ?|-)\d+)*", r"[\d, -]+"),
    numbers(r"(?:\b|_)(?:rank|pid|tid|process|thread|worker|port|line)[ _:=#(\[]{0,3}\d+", r"\d+"),
    numbers(
        r"\b(?:gw|cuda:|gpu |device |seqnum=|numelin=|numelout=|pg (?:gu)?id |localhost:)\d+",
        r"\d+",
    ),
    numbers(r"\(ms\)=\d+|==\d+==|\[\d+\] is setting up", r"\d+"),
    numbers(r"\.(?:c|cc|cpp|cu|cuh|h|hpp|py|rs|java|js|ts):\d+(?::\d+)?", r"[\d:]+"),
    numbers(r"\.(?:c|cc|cpp|cu|cuh|h|hpp)\(\d+\)", r"\d+"),
];

/// Eight hex digits that are compared, or that start with zeros, are a value or an error code.
fn is_value(found: &str, line: &str) -> bool {
    let is_compared = || ["==", "!=", "Which is"].iter().any(|sign| line.contains(sign));
    found.len() == 10 && found.starts_with("0x") && (found.starts_with("0x0000") || is_compared())
}

static FINDER: LazyLock<Regex> = LazyLock::new(|| {
    let syntax = syntax::Config::new().unicode(false).case_insensitive(true);
    Regex::builder()
        .syntax(syntax)
        .build_many(&MASKS.iter().map(|mask| mask.finds).collect::<Vec<_>>())
        .expect("valid")
});

pub enum Piece<'a> {
    Steady(&'a str),
    Changing(&'static Mask),
}

/// The test's own name goes too, so that a signature outlives a rename.
pub fn split<'a>(line: &'a str, test_name: &str, mut each: impl FnMut(Piece<'a>)) {
    let (mut done, mut searched) = (0, 0);
    while let Some(found) = FINDER.find(Input::new(line).range(searched..)) {
        let (mask, mut span) = (&MASKS[found.pattern()], found.range());
        let text = &line[span.clone()];
        searched = span.end;
        match mask.hides {
            _ if is_value(text, line) => continue,
            Part::Whole => {}
            Part::Numbers => {
                let is_digit = |c: char| c.is_ascii_digit();
                let [first, last] =
                    [text.find(is_digit), text.rfind(is_digit)].map(|at| at.expect("a number"));
                span = span.start + first..span.start + last + 1;
            }
            Part::Folder => {
                span.end = span.start + text.rfind('/').expect("a path");
                searched = span.end;
            }
        }
        split_at_name(&line[done..span.start], test_name, &mut each);
        each(Piece::Changing(mask));
        done = span.end;
    }
    split_at_name(&line[done..], test_name, &mut each);
}

fn split_at_name<'a>(text: &'a str, name: &str, each: &mut impl FnMut(Piece<'a>)) {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut done = 0;
    // A name like `init` may be an ordinary word of the error.
    if name.len() <= text.len() && (name.len() >= 12 || name.contains('_')) {
        for (start, _) in text.match_indices(name) {
            if !text[..start].ends_with(is_word) && !text[start + name.len()..].starts_with(is_word)
            {
                each(Piece::Steady(&text[done..start]));
                each(Piece::Changing(if name.contains(char::is_whitespace) {
                    &OWN_SENTENCE
                } else {
                    &OWN_NAME
                }));
                done = start + name.len();
            }
        }
    }
    each(Piece::Steady(&text[done..]));
}

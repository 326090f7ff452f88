//! The parts of an error that differ between two failures with one cause.

use std::sync::LazyLock;

use regex_automata::Input;
use regex_automata::meta::Regex;
use regex_automata::util::syntax;

use crate::text::regex_escaped;

/// The most unmasked bytes of an error that are kept.
const LONGEST_CAUSE: usize = 1500;

struct Mask {
    /// An ASCII regular expression, which ignores case.
    finds: &'static str,
    hides: Part,
    placeholder: &'static str,
    /// The regular expression that replaces the masked part in an entry's `message`.
    expression: &'static str,
}

/// The part of a match that a mask hides.
enum Part {
    Whole,
    Nothing,
    /// From its first digit to its last.
    Numbers,
    /// All after the first of these characters.
    After(&'static [char]),
    /// All but the file's name.
    Dir,
    /// A long decimal, which must keep about its size.
    Decimal,
    /// A percentage, which may grow only so far.
    Slowdown,
}

const fn whole(finds: &'static str, placeholder: &'static str, expression: &'static str) -> Mask {
    Mask { finds, hides: Part::Whole, placeholder, expression }
}

const fn numbers(finds: &'static str, expression: &'static str) -> Mask {
    Mask { finds, hides: Part::Numbers, placeholder: "<n>", expression }
}

const fn after(
    finds: &'static str,
    start: &'static [char],
    [placeholder, expression]: [&'static str; 2],
) -> Mask {
    Mask { finds, hides: Part::After(start), placeholder, expression }
}

/// Protects a text from the masks below it.
const fn kept(finds: &'static str) -> Mask {
    Mask { finds, hides: Part::Nothing, placeholder: "", expression: "" }
}

static OWN_NAME: Mask = whole("", "<test>", r"\S+");
static OWN_SENTENCE: Mask = whole("", "<test>", ".+");
static NUMBER: Mask = whole("", "<n>", r"\d+");
static WORD: Mask = whole("", "<n>", r"\S+");
static TEMPORARY: Mask = whole("", "<tmp>", r"/\S+");
static REST: Mask = whole("", "...", "(?s:.*)");

/// A difference below 0.1.
macro_rules! small {
    () => {
        r"difference[a-z ]*: \[?(?:0\.0|\d[\d.]*e-)"
    };
}

/// A name that looks like a host's wherever it stands: `gpu-b12`, `cn0412` or `a.cluster.example`.
macro_rules! host {
    () => {
        r"(?:[a-z]+(?:-[\w-]*\d|0\d|\d{3})[\w-]*(?:\.[\w-]+)*|[a-z][\w-]*(?:\.[a-z][a-z0-9-]*){2,})"
    };
}

const HOST: [&str; 2] = ["<host>", r"\S+"];

/// When several masks match at one position, the first wins.
#[rustfmt::skip]
static MASKS: &[Mask] = &[
    // Tests' names and colour codes, as a message quotes them
    whole(r"(?-i:while running )'[ -~]*'", "while running <test>", "while running '.+'"),
    kept(r"(?:x1b|\\033|\\e)\[[\d;]*m"),

    // PyTorch's and NumPy's comparisons. Rounding differs from run to run, and is never NaN.
    whole(
        r"Mismatched elements: .*\n(?:Greatest|Max) absolute difference[a-z ]*: \d[\d.]*e-(?:.*\n)*.*",
        "<a rounding error>",
        r"Mismatched elements: .*\n.*difference[a-z ]*: (?:0\.000|\d[\d.]*e-)(?s:.*)",
    ),
    whole(
        r"Mismatched elements: (?:.*\n)+.*difference[a-z ]*: \[?(?:0\.00|\d[\d.]*e-)(?:.*\n)*.*",
        "<a rounding error>",
        r"Mismatched elements: (?s:.*)difference[a-z ]*: \[?(?:0\.0[012]|\d[\d.]*e-)(?s:.*)",
    ),
    whole(
        concat!(r"Mismatched elements: (?:.*\n)+.*", small!(), r"(?:.*\n)*.*"),
        "<a rounding error>",
        concat!(r"Mismatched elements: (?s:.*)", small!(), "(?s:.*)"),
    ),
    whole(r"Mismatched elements: \d+ /", "Mismatched elements: <n> /", r"Mismatched elements: \d+ /"),
    whole(r"\(\d+(?:\.\d+)?%\)$", "(<n>%)", r"\([\d.]+%\)"),
    after(r"(?:Greatest|Max) relative difference[a-z ]*: (?:\d|inf).*", &[':'], [" <n>", r" (?:\d|inf).*"]),
    numbers(r"at index \(\d+(?:, \d+)*", r"[\d, ]+"),

    // Memory, and InfiniBand's fields that are undefined in a failed completion
    whole(r"GPU \d+ has a total capacit.*", "<memory in use>", r"GPU \d+ has a total capacit.*"),
    whole(r"\(GPU \d+; .* total capacity.*", "<memory in use>", r"\(GPU \d+; .*"),
    whole(r"opcode[= ].* vendor", "<request> vendor", "opcode.* vendor"),
    whole(r"\((?:Recv|Send|Flush)\)(?: (?:localGid|hca) .*)?$", "<adapter>", r"\(\w+\).*"),
    whole(r"(?:req_type=|localGid |hca ).*", "<adapter>", "(?:req_type=|localGid |hca ).*"),
    numbers(r"\b(?:mlx\d_|bnxt_re|ionic_|rdmap)\d+", r"[\d_]+"),

    // Gloo's message for a lost peer depends on timing.
    whole(
        r"\[\S*pair\.cc:\d+\] .*(?:Connection (?:closed|reset) by peer|Broken pipe).*",
        "<a lost peer>",
        r"\[\S*pair\.cc:\d+\] .*(?:Connection (?:closed|reset) by peer|Broken pipe).*",
    ),

    // Paths. Each node has the checkout in another directory, but a URL's path is the same.
    after(r"\b[a-z]+://[\w.-]+:\d{4,5}\b", &[':'], ["//<address>", r"//[\w.-]+:\d+"]),
    kept(r"\b(?:https?|ftp|ssh|git)://[a-z][\w.:/-]*"),
    kept(r"\B/(?:etc|sys|dev/(?:nvidia|kfd|dri|infiniband|null|zero|full))[\w./-]*"),
    Mask { finds: r"\B/[\w.@+~=%-]+(?:(?: [\w.-]+)?/[\w.@+~=%-]+)+", hides: Part::Dir, placeholder: "<folder>", expression: "/.*" },
    whole(r"\.\.\.[\w.-]*/[\w./-]*", "<path>", r"\.\.\.\S*"),
    after(r"[\w.+-]+\.(?:c|cc|cpp|cu|cuh|h|hpp|py|rs|java|js|ts|sh|go):\d+(?::\d+)?", &[':'], ["<n>", r"[\d:]+"]),
    numbers(r"\.(?:c|cc|cpp|cu|cuh|h|hpp)\(\d+\)", r"\d+"),

    // Addresses and ids, also where pytest has shortened them
    whole(r"\b(?-i:0x)[0-9a-f]*\.\.\.[0-9a-fx]*|\.\.\.(?:0?x)?[0-9a-f]+>", "<address>", r"[0-9a-fx]*\.\.\.[0-9a-fx]*>?"),
    whole(r"\b(?-i:0x)[0-9a-f]{6,}\b", "<address>", "0x[0-9a-fA-F]+"),
    whole(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "<id>", "[0-9a-fA-F-]+"),
    after(r"\+0x[0-9a-f]+\)(?: \(BuildId: \w+\))?", &['+'], ["<address>)", r"0x\w+\)(?: \(BuildId: \w+\))?"]),
    whole(r"\b1[34]\d{13}\b", "<address>", r"\d{12,}"),
    after(r"[_-][0-9a-f]{12,}\.", &['_', '-'], ["<id>.", r"[0-9a-fA-F]+\."]),
    whole(r"@[0-9a-f]{6,8}\b", "@<address>", r"@\w+"),
    whole(r"(?-i:CUDA device )[0-9a-f]{4,}\b", "CUDA device <n>", r"CUDA device \w+"),
    whole(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d\b", "<address>", r"[\w:.]+"),
    after(r"\b(?:busId|commId|commHash|uuid|GUID)[ =][0-9a-fx]{4,}\b", &[' ', '='], ["<id>", r"\w+"]),

    // Hosts and ports. NCCL starts its lines with the host, process, thread and device.
    whole(r"\b[\w.-]+:\d+:\d+ \[\d+\]", "<rank>", r"\S+ \[\d+\]"),
    whole(r"\[[\w.-]+:\d{2,}(?: *:\d+)+\]", "<rank>", r"\[[\w.: -]+\]"),
    whole(r"\[[\w.-]+:\d{3,}\]|\[\[\d+,\d+\],\d+\]", "<rank>", r"\[\S+\]"),
    whole(r"^[\w.-]+(?-i:: Test )", "<host>: Test ", r"\S+: Test "),
    whole(r"\[?\b\d{1,3}(?:\.\d{1,3}){3}\b\]?(?::\d+|<\d+>|, \d{4,5}\b)", "<address>", r"\S+(?:, \d+)?"),
    whole(r"\[?\b(?:[0-9a-f]{1,4}:)+(?::[0-9a-f]{1,4})+(?:%\w+)?\]?(?::\d+|<\d+>)?\b", "<address>", r"\S+"),
    whole(r"\b[a-z][\w.-]*(?:<\d{5}>|:\d{4,5}\b)|\b\d{1,3}(?:\.\d{1,3}){3}\b", "<address>", r"\S+"),
    whole(r"\('?[a-z0-9][\w.-]*[a-z.][\w.-]*'?, \d{4,5}\)", "(<address>)", r"\(\S+, \d+\)"),
    after(r"\b(?:host|node|server|peer) (?:\[?\d{1,3}(?:\.\d{1,3}){3}\]?(?::\d+|<\d+>)?|\[[0-9a-f:]*:[0-9a-f:]*\](?::\d+)?|\w[\w.-]*(?:<\d+>|:\d{4,5}\b))", &[' '], ["<address>", r"\S+"]),
    kept(r"\b(?:on|node|host|peer|server) (?:(?:b?f|fp|b?float|u?int|complex|[iu]|sm_|gfx|[ahb]|mi)\d+\b|[\w.-]+\.(?:c|cc|cpp|cu|h|py|rs|so|txt|json|xml)\b)"),
    after(r"\b(?:host(?:name)?|node|machine|server|peer) '?[a-z][\w-]*(?:\d[\w-]*(?:\.[\w-]+)*|(?:\.[\w-]+){2,})", &[' '], HOST),
    after(concat!(r"\bon '?(?:[0-9a-f]{12}\b|gpu\d+|", host!(), ")"), &[' '], HOST),
    kept(r"\bon (?:host|node) (?:memory|buffer|side|code|with|is|was|has|for|and|but|in|at|failed)\b"),
    after(r"\bon (?:host|node|machine) [a-z][\w.-]*", &[' '], ["host <host>", r"\w+ \S+"]),
    kept(r"(?:^\[?|@)(?:test|case|step|iter|size|check|b?float|u?int|complex|sha|gfx|sm_|mi|[ahb]\d)[\w-]*"),
    after(concat!("@", host!()), &['@'], HOST),
    whole(concat!(r"^\[", host!(), r"\] "), "[<host>] ", r"\[\S+\] "),
    whole(r"^[a-z]+(?:-[\w-]*\d|0\d|\d{3})[a-z\d-]*(?:\.[a-z][a-z\d-]*)*: ", "<host>: ", r"\S+: "),
    after(r"\bhost(?:name)?(?:: ?|=)'?[a-z][\w.-]*", &['=', ':'], ["<host>", r" ?\S+"]),
    whole(r"\b(?:node|host|nid|dgx|runner|compute|ip)(?:-?[a-z]?\d|-[\w-]*\d)[\w-]*(?:\.[a-z][\w-]*)*", HOST[0], HOST[1]),

    // Times, sizes and measurements
    whole(r"\b[EFIW]\d{4,8} \d\d:\d\d:\d\d\.\d+ +\d+\b", "<time>", r"[EFIW]\d+ [\d:.]+ +\d+"),
    whole(r"\b(?:[a-z]{3},? )?(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec) +\d\d? \d\d:\d\d:\d\d(?: [a-z]{3,4})?(?: \d{4})?\b", "<time>", r"[\w, ]+\d\d:\d\d:\d\d(?: \w+){0,2}"),
    whole(r"\b20\d\d/\d\d/\d\d[ -]\d\d:[\d:.]+", "<time>", r"[\d/]+[ -][\d:.]+"),
    whole(r"\b1[6-9]\d{8}\.\d+", "<time>", r"\d+\.\d+"),
    whole(
        r"\b(?:\d{4}-\d\d-\d\d[T ]|[EWIF]\d{3,4} )?\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?",
        "<time>",
        r"\w[\d:.,TtZz+ -]+",
    ),
    whole(
        r"\b\d+(?:\.\d+)? ?(?:(?:[num]|\xc2\xb5)?s|m|h|secs?|mins?|(?:milli|micro)?seconds?|minutes?)\b(?: \d+(?:m|s|ms)\b)*",
        "<time>",
        r"[\d.]+ ?\w+(?: \d\w+)*",
    ),
    whole(r"\b\d+(?:\.\d+)? ?[KMGT]i?B(?:/s|ps)\b", "<rate>", r"[\d.]+ ?[\w/]+"),
    whole(r"\b\d+(?:\.\d+)? ?(?:[KMGT]iB|bytes)(?-i: is free)", "<size> is free", r"[\d.]+ ?\w+ is free"),
    whole(r"\b\d+(?:\.\d+)? ?[KMGT]iB\b", "<size>", r"[\d.]+ ?\w+"),
    Mask { finds: r"than the baseline by \d+\.\d%", hides: Part::Slowdown, placeholder: "<n>", expression: "" },
    whole(r"\b(?:0\.0\d{3,}|\d\.\d{4,}(?-i:e-\d+))", "<n>", r"(?:0\.0\d*|[\d.]+e-\d+)"),
    whole(r"\b\d+\.\d{4,}(?-i:e[+-]?\d+)", "<n>", r"[\d.e+-]+"),
    Mask { finds: r"\b\d+\.\d{4,}", hides: Part::Decimal, placeholder: "<n>", expression: "" },

    // Ranks, processes and jobs
    numbers(r"\b(?:ranks|tasks)[ :=\[(]{0,3}\d+(?:(?:, ?|-)\d+)*", r"[\d, -]+"),
    numbers(r"(?:\b|_)(?:job|step)_?(?:id)[ :=]{1,2}\d+(?:\.\d+)?|\bjob[ :=#]{1,2}\d+(?:\.\d+)?", r"[\d.]+"),
    numbers(r"(?:\b|_)(?:rank|pid|tid|process|thread(?:id)?|worker|task|peer|node|port|line|fd|seed)[ _:=#(\[-]{0,3}\d+", r"\d+"),
    numbers(r"\b(?:gw|cuda:|gpu |device |seqnum=|numelin=|numelout=|pg (?:gu)?id |localhost:)\d+", r"\d+"),
    numbers(r"^[a-z_-]+\[\d{3,}\]: |\(ms\)=\d+|==\d+==|\[\d+\] is setting up", r"\d+"),
];

/// Eight hex digits that are compared, or that start with zeros, are a value or an error code.
fn is_value(found: &str, line: &str) -> bool {
    let is_compared = || ["==", "!=", "Which is", "xpected"].iter().any(|sign| line.contains(sign));
    found.len() == 10
        && found.starts_with("0x")
        && !found.contains('.')
        && (found.starts_with("0x0000") || is_compared())
}

/// Whether offset `at` is in a short quoted text that an assertion compares.
fn is_compared_text(text: &str, at: usize) -> bool {
    const LONGEST_VALUE: usize = 48;
    const SIDES: [&str; 7] =
        ["left:", "right:", "Which is:", "Expected", "Received:", "Got:", "Obtained:"];
    let before = text[..at].rsplit('\n').next().unwrap_or_default();
    let after = text[at..].split('\n').next().unwrap_or_default();
    let is_quote = |c: char| matches!(c, '"' | '\'');
    let quoted = before.rfind(is_quote).zip(after.find(is_quote));
    let is_compared = SIDES.iter().any(|side| before.starts_with(side))
        || [before, after].iter().any(|part| part.contains(" == ") || part.contains(" != "));
    is_compared
        && before.matches(is_quote).count() % 2 == 1
        && quoted.is_some_and(|(open, close)| before.len() - open + close <= LONGEST_VALUE)
}

/// Whether a path, or its last part, is new in each run.
fn is_temporary(path: &str) -> bool {
    let (dir, name) = path.rsplit_once('/').expect("a path");
    let is_fixed = name.rsplit_once('.').is_some_and(|(stem, _)| {
        !stem.starts_with("tmp")
            && !stem.is_empty()
            && stem.bytes().all(|c| matches!(c, b'a'..=b'z' | b'_' | b'-'))
    });
    let sources = [".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".py", ".rs"];
    let is_source = sources.iter().any(|end| name.ends_with(end));
    let temporary = ["/tmp/", "/.tmp", "/pytest-of-", "/dev/shm/", "/var/folders/", "/torch_"];
    let in_temporary = temporary.iter().any(|part| path.contains(part));
    let is_random = |part: &str| part.len() >= 9 && part.starts_with("tmp");
    (in_temporary || dir.split('/').chain([name]).any(is_random))
        && !is_fixed
        && (!is_source || is_random(name))
}

static FINDER: LazyLock<Regex> = LazyLock::new(|| {
    let syntax =
        syntax::Config::new().unicode(false).utf8(false).multi_line(true).case_insensitive(true);
    Regex::builder()
        .configure(Regex::config().hybrid_cache_capacity(16 << 20))
        .syntax(syntax)
        .build_many(&MASKS.iter().map(|mask| mask.finds).collect::<Vec<_>>())
        .expect("valid")
});

/// How to treat the numbers that no mask matches.
#[derive(Clone, Copy, PartialEq)]
pub enum Numbers {
    Kept,
    Masked,
    /// Mask each whole word that contains a digit.
    MaskedWithWord,
}

enum Piece<'a> {
    Literal(&'a str),
    Masked(&'static Mask, &'a str),
}

/// `text` with placeholders.
pub fn masked(text: &str, test_name: &str, numbers: Numbers) -> String {
    let mut masked = String::with_capacity(text.len());
    split(text, test_name, numbers, |piece| match piece {
        Piece::Literal(literal) => masked.push_str(literal),
        Piece::Masked(mask, _) => masked.push_str(mask.placeholder),
    });
    masked
}

/// A regular expression for the texts that are masked like `text`.
pub fn expression(text: &str, test_name: &str, numbers: Numbers) -> String {
    let mut written = String::new();
    split(text, test_name, numbers, |piece| match piece {
        Piece::Literal(literal) => written.push_str(&regex_escaped(literal).replace('\n', r"\n")),
        Piece::Masked(Mask { hides: Part::Slowdown, .. }, percent) => {
            let most = percent.parse().map_or(0, |percent: f64| (1.5 * percent + 10.0) as u64);
            written.push_str(&format!(r"(?:{})\.\d", at_most(most)));
        }
        Piece::Masked(Mask { hides: Part::Decimal, .. }, number) => {
            let digits = number.find('.').expect("a decimal");
            let (fewest, most) = (1.max(digits - 1), digits + 1);
            written.push_str(&format!(r"-?\d{{{fewest},{most}}}\.\d+(?:e-\d+)?"));
        }
        Piece::Masked(mask, _) => written.push_str(mask.expression),
    });
    written
}

/// A regular expression for the whole numbers up to `most`.
fn at_most(most: u64) -> String {
    let digits = most.to_string();
    let shorter = (digits.len() > 1).then(|| format!(r"\d{{1,{}}}", digits.len() - 1));
    let lower = digits.bytes().enumerate().filter(|(_, digit)| *digit > b'0').map(|(at, digit)| {
        let any = r"\d".repeat(digits.len() - at - 1);
        format!("{}[0-{}]{any}", &digits[..at], char::from(digit - 1))
    });
    shorter.into_iter().chain(lower).chain([digits.clone()]).collect::<Vec<_>>().join("|")
}

/// Passes `each` the literal and masked pieces. Masks the test's name too, to survive a rename.
fn split<'a>(text: &'a str, test_name: &str, numbers: Numbers, mut each: impl FnMut(Piece<'a>)) {
    let (mut done, mut searched, mut room) = (0, 0, LONGEST_CAUSE);
    loop {
        let found = FINDER.find(Input::new(text).range(searched..));
        let (mut mask, mut span) = found.map_or((&REST, text.len()..text.len()), |found| {
            (&MASKS[found.pattern()], found.range())
        });
        let (part, start) = (&text[span.clone()], span.start);
        searched = span.end;
        match mask.hides {
            Part::Nothing => continue,
            Part::Whole if is_value(part, text) => continue,
            Part::Whole if mask.placeholder == "<time>" && is_compared_text(text, start) => {
                continue;
            }
            Part::Whole | Part::Decimal => {}
            Part::Numbers | Part::Slowdown => {
                let is_digit = |c: char| c.is_ascii_digit();
                let [first, last] =
                    [part.find(is_digit), part.rfind(is_digit)].map(|at| at.expect("a number"));
                span = start + first..start + last + 1;
            }
            Part::After(characters) => {
                span.start += part.find(characters).expect("a part of the mask") + 1
            }
            Part::Dir if is_temporary(part) => mask = &TEMPORARY,
            Part::Dir => {
                span.end = start + part.rfind('/').expect("a path");
                searched = span.end + 1;
            }
        }
        let literal = &text[done..span.start];
        let kept =
            (0..=room.min(literal.len())).rfind(|end| literal.is_char_boundary(*end)).unwrap_or(0);
        split_at_name(&literal[..kept], test_name, &mut |piece| match piece {
            Piece::Literal(literal) if numbers != Numbers::Kept => {
                split_at_numbers(literal, numbers, &mut each)
            }
            piece => each(piece),
        });
        if kept < literal.len() {
            return each(Piece::Masked(&REST, ""));
        } else if found.is_none() {
            return;
        }
        each(Piece::Masked(mask, &text[span.clone()]));
        (done, room) = (span.end, room.saturating_sub(kept + mask.placeholder.len()));
    }
}

fn split_at_numbers<'a>(text: &'a str, numbers: Numbers, each: &mut impl FnMut(Piece<'a>)) {
    let (mut done, with_word) = (0, numbers == Numbers::MaskedWithWord);
    for word in
        text.split(|c: char| if with_word { c.is_whitespace() } else { !c.is_alphanumeric() })
    {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        if digits > 0 && (with_word || digits == word.len()) {
            let start = word.as_ptr().addr() - text.as_ptr().addr();
            each(Piece::Literal(&text[done..start]));
            each(Piece::Masked(if with_word { &WORD } else { &NUMBER }, word));
            done = start + word.len();
        }
    }
    each(Piece::Literal(&text[done..]));
}

fn split_at_name<'a>(text: &'a str, name: &str, each: &mut impl FnMut(Piece<'a>)) {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut done = 0;
    // A name like `init` may be an ordinary word of the error.
    if name.len() <= text.len() && (name.len() >= 12 || name.contains('_')) {
        for (start, _) in text.match_indices(name) {
            if !text[..start].ends_with(is_word) && !text[start + name.len()..].starts_with(is_word)
            {
                each(Piece::Literal(&text[done..start]));
                let is_sentence = name.contains(char::is_whitespace);
                each(Piece::Masked(if is_sentence { &OWN_SENTENCE } else { &OWN_NAME }, ""));
                done = start + name.len();
            }
        }
    }
    each(Piece::Literal(&text[done..]));
}

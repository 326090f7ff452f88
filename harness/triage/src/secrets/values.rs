//! Finds known secrets in a text: whole, encoded, shortened, or split over lines.

use std::ops::Range;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use foldhash::HashMap;
use regex::bytes::Regex;

use super::heuristics::{has_letter_and_digit, longest_word, looks_random};
use super::{Scope, Spans};

/// The index has each window of this many bytes of a secret, as one `u64`.
const GRAM: usize = 8;
const FILTER_BITS: u32 = 18;
/// The most bytes between two pieces of a secret: a line break, a prefix, a colour code.
const GAP: usize = 32;
/// In a secret that repeats itself, the most offsets that are tried for one window.
const MAX_OFFSETS: usize = 32;
/// What pytest, unittest and the harness print in place of a text's middle or end.
pub const ELLIPSIS: &str = r"\.\.\.+|\xe2\x80\xa6|\[\d+ chars\]";

/// One way to write a secret.
struct Encoding {
    bytes: Vec<u8>,
    /// False for a URL or a document, whose pieces are mostly ordinary text.
    has_secret_pieces: bool,
    /// `Name` if it is masked in names too.
    scope: Scope,
}

#[derive(Default)]
pub struct Values {
    secrets: HashMap<String, Scope>,
    encodings: Vec<Encoding>,
    /// For each window, the encodings that contain it, each with the offset.
    index: HashMap<u64, Vec<(usize, usize)>>,
    /// A bit for each hash in the index. Nearly all of a text is ruled out here.
    filter: Vec<u64>,
}

fn gram(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().expect("a window of eight bytes"))
}

/// A word of the filter, and a bit of it.
fn slot(gram: u64) -> (usize, u64) {
    let hash = gram.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILTER_BITS);
    (hash as usize / 64, 1 << (hash % 64))
}

fn encode(secret: &str) -> Vec<String> {
    let percent = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let (url, json) = (secret.bytes().map(percent).collect::<String>(), serde_json::json!(secret));
    let json = json.to_string();
    let mut all = vec![
        secret.to_owned(),
        json[1..json.len() - 1].to_owned(),
        secret.replace('\\', r"\\").replace('\'', r"\'"),
        quick_xml::escape::escape(secret).into_owned(),
        quick_xml::escape::partial_escape(secret).into_owned(),
        url.replace("%2F", "/"),
        url.replace("%20", "+"),
        url,
    ];
    // In base64, a secret can start at three offsets, and its ends mix with the adjacent bytes.
    for offset in 0..3 {
        let bytes = [&[0; 2][..offset], secret.as_bytes()].concat();
        let own = (offset * 8).div_ceil(6)..bytes.len() * 8 / 6;
        all.extend(
            [STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|code| code.encode(&bytes)[own.clone()].into()),
        );
    }
    all.sort();
    all.dedup();
    all
}

fn is_word_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

fn stands_alone(text: &[u8], span: &Range<usize>) -> bool {
    !text[..span.start].last().is_some_and(is_word_byte)
        && !text.get(span.end).is_some_and(is_word_byte)
}

fn common_start(a: &[u8], b: &[u8]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

fn common_end(a: &[u8], b: &[u8]) -> usize {
    a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count()
}

impl Values {
    pub fn has(&self, secret: &str, scope: Scope) -> bool {
        self.secrets.get(secret).is_some_and(|own| *own == scope || *own == Scope::Name)
    }

    pub fn add(&mut self, secret: &str, scope: Scope) {
        if self.has(secret, scope) {
            return;
        }
        self.secrets.insert(secret.to_owned(), scope);
        let is_document = secret.contains('\n') || secret.starts_with('{') && secret.contains('"');
        let address = secret.split_once("://").filter(|_| !is_document);
        for encoding in encode(secret) {
            self.add_encoding(encoding.into(), !is_document && address.is_none(), scope);
        }
        if let Some((_, path)) = address.and_then(|(_, rest)| rest.split_once('/')) {
            if super::heuristics::may_be_secret(path) && path.len() >= 10 {
                self.add(path, scope);
            }
        } else if is_document {
            let parts = secret.split(|c: char| !c.is_ascii_alphanumeric() && !"+/_-".contains(c));
            for part in parts.filter(|part| part.len() >= 16 && looks_random(part.as_bytes())) {
                self.add_encoding(part.into(), true, scope);
            }
        }
    }

    fn add_encoding(&mut self, bytes: Vec<u8>, has_secret_pieces: bool, scope: Scope) {
        self.filter.resize((1 << FILTER_BITS) / 64, 0);
        let runs = bytes.windows(GRAM).enumerate();
        for (offset, run) in runs.take(if has_secret_pieces { usize::MAX } else { 1 }) {
            let (offsets, (word, bit)) =
                (self.index.entry(gram(run)).or_default(), slot(gram(run)));
            if offsets.iter().filter(|(encoding, _)| *encoding == self.encodings.len()).count()
                < MAX_OFFSETS
            {
                offsets.push((self.encodings.len(), offset));
            }
            self.filter[word] |= bit;
        }
        self.encodings.push(Encoding { bytes, has_secret_pieces, scope });
    }

    pub fn find(&self, text: &[u8], scope: Scope, spans: &mut Spans) {
        if self.encodings.is_empty() {
            return;
        }
        let applies = |encoding: &&Encoding| scope == Scope::Text || encoding.scope == Scope::Name;
        let mut at = 0;
        while let Some(run) = text.get(at..at + GRAM).map(gram) {
            let ((word, bit), mut next) = (slot(run), at + 1);
            if self.filter[word] & bit != 0 {
                for &(encoding, offset) in self.index.get(&run).into_iter().flatten() {
                    let encoding = Some(&self.encodings[encoding]).filter(applies);
                    let pieces =
                        encoding.map_or(Vec::new(), |encoding| encoding.pieces(text, at, offset));
                    let ends = pieces.iter().map(|piece| piece.end.saturating_sub(GRAM - 1));
                    next = ends.fold(next, usize::max);
                    spans.extend(pieces);
                }
            }
            at = next;
        }
        if scope == Scope::Text {
            for encoding in self.encodings.iter().filter(|encoding| encoding.bytes.len() < GRAM) {
                let found = memchr::memmem::find_iter(text, &encoding.bytes);
                let found = found.map(|start| start..start + encoding.bytes.len());
                spans.extend(found.filter(|span| stands_alone(text, span)));
            }
            self.find_shortened(text, spans);
        }
    }

    /// Beside an ellipsis, a shorter piece is no accident.
    fn find_shortened(&self, text: &[u8], spans: &mut Spans) {
        static CUT: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(&format!("(?-u){ELLIPSIS}")).expect("valid"));
        for cut in CUT.find_iter(text) {
            let (before, after) = (&text[..cut.start()], &text[cut.end()..]);
            for Encoding { bytes, .. } in
                self.encodings.iter().filter(|encoding| encoding.has_secret_pieces)
            {
                let mut lengths = (1..bytes.len().min(GAP)).rev();
                let head = lengths.clone().find(|length| before.ends_with(&bytes[..*length]));
                let tail = lengths.find(|length| after.starts_with(&bytes[bytes.len() - length..]));
                let head = cut.start() - head.unwrap_or(0)..cut.start();
                let tail = cut.end()..cut.end() + tail.unwrap_or(0);
                let is_pair = head.len().min(tail.len()) >= 3;
                let is_revealing = |side: &Range<usize>| {
                    is_pair
                        || side.len() > GRAM
                        || side.len() >= 5 && looks_random(&text[side.clone()])
                };
                spans.extend([head, tail].into_iter().filter(is_revealing));
            }
        }
    }
}

impl Encoding {
    /// The pieces around `text[at]`, which is this encoding's byte `offset`, if they reveal it.
    fn pieces(&self, text: &[u8], at: usize, offset: usize) -> Spans {
        let secret = &self.bytes;
        let back = common_end(&text[..at], &secret[..offset]);
        let ahead = common_start(&text[at..], &secret[offset..]);
        let (mut whole, mut found) = (at - back..at + ahead, offset - back..offset + ahead);
        let mut pieces = Vec::from([whole.clone()]);
        let is_break = |byte: Option<&u8>| byte.is_some_and(|byte| !is_word_byte(byte));
        let is_enough = |length: usize, rest: &[u8]| length >= rest.len().clamp(2, 4);
        while is_break(text.get(whole.end)) {
            let rest = &secret[found.end..];
            let starts = whole.end + 1..text.len().min(whole.end + GAP);
            let mut later = starts.map(|start| start..start + common_start(&text[start..], rest));
            let Some(piece) = later.find(|piece| is_enough(piece.len(), rest)) else { break };
            (whole.end, found.end) = (piece.end, found.end + piece.len());
            pieces.push(piece);
        }
        // Longer pieces before this one have been found by themselves.
        let (rest, ends) = (&secret[..found.start], whole.start.saturating_sub(GAP)..whole.start);
        let earlier = ends.rev().filter(|end| is_break(text.get(*end)));
        let mut earlier = earlier.map(|end| end - common_end(&text[..end], rest)..end);
        if let Some(piece) = earlier.find(|piece| is_enough(piece.len(), rest)) {
            (whole.start, found.start) = (piece.start, found.start - piece.len());
            pieces.push(piece);
        }
        let is_revealed = self.is_revealed_by(&secret[found], stands_alone(text, &whole));
        if is_revealed { pieces } else { Vec::new() }
    }

    /// Hashes and numbers are everywhere, and so are the words of a passphrase.
    fn is_revealed_by(&self, part: &[u8], stands_alone: bool) -> bool {
        let (length, is_whole) = (part.len(), part.len() == self.bytes.len());
        // A made-up password such as `test_password` is also how tests' names start.
        let is_identifier =
            part.contains(&b'_') && part.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'_'));
        let is_mixed =
            || has_letter_and_digit(part) || part[1..].iter().any(u8::is_ascii_uppercase);
        match length {
            _ if !is_whole && !self.has_secret_pieces => false,
            20.. => true,
            _ if is_identifier => is_whole && stands_alone,
            _ if is_whole => length >= 12 || looks_random(part) || stands_alone,
            ..10 => {
                looks_random(part) && (length > GRAM || !part.iter().all(u8::is_ascii_hexdigit))
            }
            // pytest's diff of two strings shows 10 characters before the first that differs.
            _ => {
                looks_random(part)
                    || longest_word(part) >= if is_mixed() { 10 } else { 12 }
                    || length >= 12 && 3 * length > 2 * self.bytes.len()
            }
        }
    }
}

//! Parses XML into a stream of tags and text. Only XML's five predefined entities are expanded.

use std::borrow::Cow;
use std::io::{BufRead, Take};
use std::sync::mpsc::sync_channel;

use memchr::memchr;
use quick_xml::events::{BytesStart, Event};

use super::limits;

const BATCH_BYTES: usize = 64 << 10;
const BATCHES_AHEAD: usize = 8;

/// Why parsing ended early.
pub enum ParseError {
    /// The input is damaged from here on. The results before it still count.
    Damaged(String),
    /// None of the input can be used.
    Rejected(String),
    /// The document is not JUnit XML. Holds the name of its root element.
    NotJunit(String),
}

pub type ParseResult<T = ()> = Result<T, ParseError>;
/// An error comes with its byte offset in the input.
type LocatedResult = Result<(), (u64, ParseError)>;

/// A start tag, with its attributes still unparsed.
pub struct Tag<'a> {
    pub name: &'a str,
    attributes: &'a str,
}

impl Tag<'_> {
    /// Returns the unescaped value of each of `names`.
    #[inline(always)]
    pub fn attributes<const N: usize>(
        &self,
        names: [&str; N],
    ) -> ParseResult<[Option<Cow<'_, str>>; N]> {
        let mut values = [const { None::<Cow<str>> }; N];
        // quick-xml's `attributes()` examines each byte. Using it adds 7% to the instructions of
        // a whole replay (callgrind, 50,000 cases of ci/bench/triage.py's first report).
        let mut rest = self.attributes.trim_ascii();
        while !rest.is_empty() {
            let (name, value, after) = next_attribute(rest)
                .ok_or_else(|| ParseError::Damaged("an attribute is malformed".into()))?;
            if let Some(index) = names.iter().position(|wanted| *wanted == name) {
                values[index] = Some(value.into());
            }
            rest = after.trim_ascii_start();
        }
        if memchr(b'&', self.attributes.as_bytes()).is_some() {
            for value in values.iter_mut().flatten().filter(|value| value.contains('&')) {
                *value = unescape(value).into();
            }
        }
        Ok(values)
    }
}

/// Splits off the first attribute. Returns its name, its value and the remaining text.
#[inline(always)]
fn next_attribute(text: &str) -> Option<(&str, &str, &str)> {
    let (name, rest) = text.split_at(text.bytes().position(|byte| byte == b'=' || byte <= b' ')?);
    let quoted = rest.trim_ascii_start().strip_prefix('=')?.trim_ascii_start();
    let quote = quoted.bytes().next().filter(|quote| matches!(quote, b'"' | b'\''))?;
    let (value, rest) = quoted[1..].split_at(memchr(quote, &quoted.as_bytes()[1..])?);
    Some((name, value, &rest[1..]))
}

/// A reference that cannot be resolved stays as it is written.
fn unescape(text: &str) -> String {
    let one = |part| quick_xml::escape::unescape(part).unwrap_or(Cow::Borrowed(part));
    quick_xml::escape::unescape(text)
        .map_or_else(|_| text.split_inclusive(';').map(one).collect(), Cow::into_owned)
}

pub trait Visitor {
    fn open(&mut self, tag: &Tag) -> ParseResult;
    fn text(&mut self, text: &str) -> ParseResult;
    /// Called for a reference to an entity that XML does not predefine.
    fn unexpanded(&mut self, reference: &str) -> ParseResult;
    fn close(&mut self) -> ParseResult;
}

/// Passes `input` to `visitor`, up to its end or the first error.
pub fn visit(input: impl BufRead, visitor: &mut (impl Visitor + Send)) -> LocatedResult {
    let mut reader = quick_xml::Reader::from_reader(input.take(0));
    reader.config_mut().allow_dangling_amp = true;
    let first = Batch::read(&mut reader);
    let mut is_last = first.end.is_some();
    first.visit(visitor)?;
    if is_last {
        return Ok(());
    }
    // The parser and the visitor each take over 25% of a replay's instructions, so a large input
    // runs them in parallel. The batches cost 3% (callgrind, ci/bench/triage.py's first report).
    std::thread::scope(|scope| {
        let (sender, batches) = sync_channel::<Batch>(BATCHES_AHEAD);
        let visiting =
            scope.spawn(|| batches.into_iter().try_for_each(|batch| batch.visit(visitor)));
        while !is_last {
            let batch = Batch::read(&mut reader);
            is_last = batch.end.is_some();
            if sender.send(batch).is_err() {
                break;
            }
        }
        drop(sender);
        visiting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

enum Token {
    /// The token's text is the local name, whose length this holds, and then the attributes.
    Open(usize),
    Close,
    Text,
    /// The token's text is the part between `&` and `;`.
    Reference,
}

/// Tokens that share one buffer, so that they go to another thread without an allocation each.
struct Batch {
    text: String,
    /// Each token, with its end in `text` and its end in the input.
    tokens: Vec<(Token, usize, u64)>,
    /// Set in the input's last batch.
    end: Option<LocatedResult>,
}

impl Batch {
    fn read(reader: &mut quick_xml::Reader<Take<impl BufRead>>) -> Self {
        let batch_end = reader.buffer_position() + BATCH_BYTES as u64;
        let text = String::with_capacity(BATCH_BYTES * 5 / 4);
        let mut batch = Self { tokens: Vec::with_capacity(text.capacity() / 32), text, end: None };
        let mut buffer = Vec::new();
        while batch.end.is_none() && reader.buffer_position() < batch_end {
            buffer.clear();
            reader.get_mut().set_limit(limits::EVENT_BYTES + 1);
            let mut event = reader.read_event_into(&mut buffer);
            if reader.get_ref().limit() == 0 {
                event = Err(limits::too_large("a tag or text", limits::EVENT_BYTES).into());
            }
            let offset = reader.buffer_position();
            match event {
                Ok(Event::Start(tag)) => batch.open(&tag, offset),
                Ok(Event::Empty(tag)) => {
                    batch.open(&tag, offset);
                    batch.push(Token::Close, "", offset);
                }
                Ok(Event::End(_)) => batch.push(Token::Close, "", offset),
                Ok(Event::Text(text)) => batch.push(Token::Text, &text.xml10_content(), offset),
                Ok(Event::CData(text)) => batch.push(Token::Text, &text.xml10_content(), offset),
                Ok(Event::GeneralRef(name)) => {
                    batch.push(Token::Reference, &name.xml10_content(), offset)
                }
                Ok(Event::Eof) => batch.end = Some(Ok(())),
                Ok(_) => {}
                Err(quick_xml::Error::Io(error)) if error.kind() == limits::EXCEEDED => {
                    batch.end = Some(Err((offset, ParseError::Rejected(error.to_string()))))
                }
                Err(error) => {
                    batch.end = Some(Err((offset, ParseError::Damaged(error.to_string()))))
                }
            }
        }
        batch
    }

    fn push(&mut self, token: Token, text: &str, offset: u64) {
        self.text.push_str(text);
        self.tokens.push((token, self.text.len(), offset));
    }

    fn open(&mut self, tag: &BytesStart, offset: u64) {
        let name = tag.local_name().into_inner();
        self.text.push_str(name);
        self.push(Token::Open(name.len()), tag.attributes_raw(), offset);
    }

    fn visit(self, visitor: &mut impl Visitor) -> LocatedResult {
        let mut start = 0;
        for (token, end, offset) in self.tokens {
            let text = &self.text[std::mem::replace(&mut start, end)..end];
            let visited = match token {
                Token::Open(name_bytes) => {
                    let (name, attributes) = text.split_at(name_bytes);
                    visitor.open(&Tag { name, attributes })
                }
                Token::Close => visitor.close(),
                Token::Text => visitor.text(text),
                Token::Reference => match quick_xml::escape::resolve_xml_entity(text) {
                    Some(text) => visitor.text(text),
                    None if text.starts_with('#') => visitor.text(&unescape(&format!("&{text};"))),
                    None => visitor.unexpanded(&format!("&{text};")),
                },
            };
            visited.map_err(|error| (offset, error))?;
        }
        self.end.unwrap_or(Ok(()))
    }
}

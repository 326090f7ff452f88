//! XML as a stream of tags and text. No entity is expanded but the five that XML defines.

use std::borrow::Cow;
use std::io::BufRead;
use std::sync::mpsc::sync_channel;

use memchr::memchr;

use super::tokens::{Batch, Token, Tokenizer};

const BATCHES_AHEAD: usize = 8;

/// Why reading ended early.
pub enum Stop {
    /// The input is damaged. What came before stands.
    Broken(String),
    /// The input is unusable.
    Refused(String),
    /// It is XML of another kind, with this root.
    Foreign(String),
}

/// What stands between a start tag's brackets.
pub struct Tag<'a> {
    name: &'a str,
    attributes: &'a str,
}

impl Tag<'_> {
    pub fn name(&self) -> &str {
        self.name
    }

    /// The values of `names`. One that is absent is `None`.
    #[inline(always)]
    pub fn attributes<const N: usize>(
        &self,
        names: [&str; N],
    ) -> Result<[Option<Cow<'_, str>>; N], Stop> {
        let mut values = [const { None::<Cow<str>> }; N];
        // The parser's own iterator looks at each byte, which is slow.
        let mut rest = self.attributes.trim_ascii();
        while !rest.is_empty() {
            let (name, value, after) = next_attribute(rest)
                .ok_or_else(|| Stop::Broken("an attribute is malformed".into()))?;
            if let Some(place) = names.iter().position(|wanted| *wanted == name) {
                values[place] = Some(value.into());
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

/// A name, its value, and what follows.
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
    fn open(&mut self, tag: &Tag) -> Result<(), Stop>;
    fn text(&mut self, text: &str) -> Result<(), Stop>;
    /// A reference to an entity that the document may define.
    fn unexpanded(&mut self, reference: &str) -> Result<(), Stop>;
    fn close(&mut self);
}

/// Stops at the end of the input or at the first error, which comes with its byte offset.
pub fn visit(input: impl BufRead, visitor: &mut (impl Visitor + Send)) -> Result<(), (u64, Stop)> {
    let mut tokenizer = Tokenizer::new(input);
    let first = tokenizer.next_batch();
    let is_last = first.is_last();
    visit_batch(first, visitor)?;
    if is_last {
        return Ok(());
    }
    // The visitor takes as long as the parser, so on a large input they work side by side.
    std::thread::scope(|scope| {
        let (sender, batches) = sync_channel(BATCHES_AHEAD);
        let visiting =
            scope.spawn(|| batches.into_iter().try_for_each(|batch| visit_batch(batch, visitor)));
        loop {
            let batch = tokenizer.next_batch();
            let is_last = batch.is_last();
            if sender.send(batch).is_err() || is_last {
                break;
            }
        }
        drop(sender);
        visiting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn visit_batch(batch: Batch, visitor: &mut impl Visitor) -> Result<(), (u64, Stop)> {
    for (token, text, offset) in batch.tokens() {
        let visited = match token {
            Token::Open { name_bytes } => {
                let (name, attributes) = text.split_at(name_bytes);
                visitor.open(&Tag { name, attributes })
            }
            Token::Close => {
                visitor.close();
                Ok(())
            }
            Token::Text => visitor.text(text),
            Token::Reference => match quick_xml::escape::resolve_xml_entity(text) {
                Some(text) => visitor.text(text),
                None if text.starts_with('#') => visitor.text(&unescape(&format!("&{text};"))),
                None => visitor.unexpanded(&format!("&{text};")),
            },
        };
        visited.map_err(|why| (offset, why))?;
    }
    batch.end.unwrap_or(Ok(()))
}

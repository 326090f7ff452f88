//! XML as a stream of tags and text. No entity is expanded but the five that XML defines.

use std::borrow::Cow;
use std::io::{BufRead, Read};

use quick_xml::events::{BytesStart, Event};

use super::limits;

/// Why reading ended early.
pub enum Stop {
    /// The input is damaged. What came before stands.
    Broken(String),
    /// The input is unusable.
    Refused(String),
    /// It is XML of another kind, with this root.
    Foreign(String),
}

pub struct Tag<'a>(BytesStart<'a>);

impl Tag<'_> {
    pub fn name(&self) -> &str {
        self.0.local_name().into_inner()
    }

    /// The values of `names`. One that is absent is `None`.
    pub fn attributes<const N: usize>(
        &self,
        names: [&str; N],
    ) -> Result<[Option<Cow<'_, str>>; N], Stop> {
        let mut values = [const { None }; N];
        for attribute in self.0.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| Stop::Broken(error.to_string()))?;
            if let Some(place) = names.iter().position(|name| *name == attribute.key.into_inner()) {
                values[place] = Some(match attribute.value.contains('&') {
                    true => unescape(&attribute.value).into(),
                    false => attribute.value,
                });
            }
        }
        Ok(values)
    }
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

/// Counts the bytes of one event, which the parser gathers whole.
struct Piecewise<R> {
    input: R,
    bytes: u64,
}

impl<R: BufRead> Read for Piecewise<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.input.read(buffer)
    }
}

impl<R: BufRead> BufRead for Piecewise<R> {
    #[inline]
    fn fill_buf(&mut self) -> std::io::Result<&[u8]> {
        if self.bytes > limits::PIECE_BYTES {
            return Err(limits::too_large("a tag or text", limits::PIECE_BYTES));
        }
        self.input.fill_buf()
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.bytes += count as u64;
        self.input.consume(count);
    }
}

/// Stops at the end of the input or at the first error, which comes with its byte offset.
pub fn visit(input: impl BufRead, visitor: &mut impl Visitor) -> Result<(), (u64, Stop)> {
    let mut reader = quick_xml::Reader::from_reader(Piecewise { input, bytes: 0 });
    reader.config_mut().allow_dangling_amp = true;
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        reader.get_mut().bytes = 0;
        let visited = match reader.read_event_into(&mut buffer) {
            Ok(Event::Start(tag)) => visitor.open(&Tag(tag)),
            Ok(Event::Empty(tag)) => visitor.open(&Tag(tag)).map(|()| visitor.close()),
            Ok(Event::End(_)) => {
                visitor.close();
                Ok(())
            }
            Ok(Event::Text(text)) => visitor.text(&text.xml10_content()),
            Ok(Event::CData(text)) => visitor.text(&text.xml10_content()),
            Ok(Event::GeneralRef(name)) => {
                let name = name.xml10_content();
                match quick_xml::escape::resolve_xml_entity(&name) {
                    Some(text) => visitor.text(text),
                    None if name.starts_with('#') => visitor.text(&unescape(&format!("&{name};"))),
                    None => visitor.unexpanded(&format!("&{name};")),
                }
            }
            Ok(Event::Eof) => return Ok(()),
            Ok(_) => Ok(()),
            Err(quick_xml::Error::Io(error)) if error.kind() == limits::PASSED => {
                Err(Stop::Refused(error.to_string()))
            }
            Err(error) => Err(Stop::Broken(error.to_string())),
        };
        visited.map_err(|why| (reader.buffer_position(), why))?;
    }
}

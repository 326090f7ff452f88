//! XML as a stream of tags and text. No entity is expanded but the five that XML defines.

use std::borrow::Cow;
use std::io::BufRead;

use quick_xml::events::{BytesStart, Event};

pub struct Tag<'a>(BytesStart<'a>);

impl Tag<'_> {
    pub fn name(&self) -> &str {
        self.0.local_name().into_inner()
    }

    /// The values of `names`. One that is absent is `None`.
    pub fn attributes<const N: usize>(
        &self,
        names: [&str; N],
    ) -> Result<[Option<Cow<'_, str>>; N], String> {
        let mut values = [const { None }; N];
        for attribute in self.0.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| error.to_string())?;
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
    quick_xml::escape::unescape(text).map_or_else(|_| text.to_owned(), Cow::into_owned)
}

pub trait Visitor {
    fn open(&mut self, tag: &Tag) -> Result<(), String>;
    fn text(&mut self, text: &str) -> Result<(), String>;
    fn close(&mut self);
}

/// Stops at the end of the input or at the first error, which comes with its byte offset.
pub fn visit(input: impl BufRead, visitor: &mut impl Visitor) -> Result<(), (u64, String)> {
    let mut reader = quick_xml::Reader::from_reader(input);
    reader.config_mut().allow_dangling_amp = true;
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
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
                visitor.text(&unescape(&format!("&{};", name.xml10_content())))
            }
            Ok(Event::Eof) => return Ok(()),
            Ok(_) => Ok(()),
            Err(error) => Err(error.to_string()),
        };
        visited.map_err(|why| (reader.buffer_position(), why))?;
    }
}

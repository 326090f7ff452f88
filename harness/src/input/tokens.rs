//! Cuts XML into batches of tokens, which can go to another thread.

use std::io::{BufRead, Read};

use quick_xml::events::{BytesStart, Event};

use super::limits;
use super::xml::Stop;

const BATCH_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub enum Token {
    /// Its text is the local name and then the attributes.
    Open {
        name_bytes: usize,
    },
    Close,
    Text,
    /// Its text is what stands between `&` and `;`.
    Reference,
}

pub struct Batch {
    text: String,
    /// Each token, where its text ends, and where it ends in the input.
    tokens: Vec<(Token, usize, u64)>,
    /// How the input ends, if it does here.
    pub end: Option<Result<(), (u64, Stop)>>,
}

impl Batch {
    pub fn is_last(&self) -> bool {
        self.end.is_some()
    }

    pub fn tokens(&self) -> impl Iterator<Item = (Token, &str, u64)> {
        let mut start = 0;
        self.tokens.iter().map(move |&(token, end, offset)| {
            (token, &self.text[std::mem::replace(&mut start, end)..end], offset)
        })
    }

    fn push(&mut self, token: Token, text: &str, offset: u64) {
        self.text.push_str(text);
        self.tokens.push((token, self.text.len(), offset));
    }

    fn open(&mut self, tag: &BytesStart, offset: u64) {
        let name = tag.local_name().into_inner();
        self.text.push_str(name);
        self.push(Token::Open { name_bytes: name.len() }, tag.attributes_raw(), offset);
    }
}

pub struct Tokenizer<R> {
    reader: quick_xml::Reader<Piecewise<R>>,
    buffer: Vec<u8>,
}

impl<R: BufRead> Tokenizer<R> {
    pub fn new(input: R) -> Self {
        let mut reader = quick_xml::Reader::from_reader(Piecewise { input, bytes: 0 });
        reader.config_mut().allow_dangling_amp = true;
        Self { reader, buffer: Vec::new() }
    }

    pub fn next_batch(&mut self) -> Batch {
        let full = self.reader.buffer_position() + BATCH_BYTES;
        let room = BATCH_BYTES as usize * 5 / 4;
        let mut batch = Batch {
            text: String::with_capacity(room),
            tokens: Vec::with_capacity(room / 32),
            end: None,
        };
        while !batch.is_last() && self.reader.buffer_position() < full {
            self.buffer.clear();
            self.reader.get_mut().bytes = 0;
            let event = self.reader.read_event_into(&mut self.buffer);
            let offset = self.reader.buffer_position();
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
                Err(quick_xml::Error::Io(error)) if error.kind() == limits::PASSED => {
                    batch.end = Some(Err((offset, Stop::Refused(error.to_string()))))
                }
                Err(error) => batch.end = Some(Err((offset, Stop::Broken(error.to_string())))),
            }
        }
        batch
    }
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

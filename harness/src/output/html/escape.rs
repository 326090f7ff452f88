//! The only two ways by which users' text gets into the page: as markup's text, and as JSON.

use std::fmt::{self, Write as _};
use std::io::{Result, Write};

use serde::Serialize;
use serde_json::ser::{CharEscape, CompactFormatter, Formatter};

/// Whether it would be unseen, or reorder its neighbours. Joiners stay, since scripts need them.
pub fn is_hidden(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}' => true,
        '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' => true,
        _ => character.is_control(),
    }
}

/// Displays as text, in an element or a quoted attribute.
pub struct Text<'a>(pub &'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '&' => f.write_str("&amp;"),
            '"' => f.write_str("&quot;"),
            _ if is_hidden(character) => write!(f, "{}", character.escape_unicode()),
            _ => f.write_char(character),
        })
    }
}

/// JSON without any `<`, so that nothing in it ends its element. Hidden characters are spelled out.
pub fn json(out: &mut impl Write, value: &impl Serialize) -> Result<()> {
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(out, Island))?)
}

/// How many bytes [`json`] takes for it.
pub fn json_size(text: &str) -> usize {
    let mut written = Vec::with_capacity(text.len() + 2);
    json(&mut written, &text).expect("writing to memory");
    written.len()
}

struct Island;

fn spell_out<W: ?Sized + Write>(out: &mut W, character: char) -> Result<()> {
    write!(out, "\\{}", character.escape_unicode())
}

impl Formatter for Island {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> Result<()> {
        let mut rest = text;
        while let Some((at, odd)) = rest.char_indices().find(|&(_, c)| c == '<' || is_hidden(c)) {
            out.write_all(&rest.as_bytes()[..at])?;
            match odd {
                '<' => out.write_all(br"\u003c"),
                _ => spell_out(out, odd),
            }?;
            rest = &rest[at + odd.len_utf8()..];
        }
        out.write_all(rest.as_bytes())
    }

    fn write_char_escape<W: ?Sized + Write>(&mut self, out: &mut W, odd: CharEscape) -> Result<()> {
        match odd {
            CharEscape::Backspace => spell_out(out, '\u{8}'),
            CharEscape::FormFeed => spell_out(out, '\u{c}'),
            CharEscape::CarriageReturn => spell_out(out, '\r'),
            CharEscape::AsciiControl(byte) => spell_out(out, byte.into()),
            _ => CompactFormatter.write_char_escape(out, odd),
        }
    }
}

//! Escapes user text, which enters the page only as HTML text or as JSON.

use std::fmt;
use std::io::{Result, Write};

use serde::Serialize;
use serde_json::ser::{CharEscape, CompactFormatter, Formatter};

/// Whether a character is invisible or reorders text. Joiners pass, as some languages need them.
pub fn is_hidden(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}' => true,
        '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' => true,
        _ => character.is_control(),
    }
}

/// The templates' escaper, set in `askama.toml`. It suits text and double-quoted attributes.
#[derive(Clone, Copy)]
pub struct Html;

impl askama::filters::Escaper for Html {
    fn write_escaped_str<W: fmt::Write>(&self, mut f: W, text: &str) -> fmt::Result {
        text.chars().try_for_each(|character| match character {
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '&' => f.write_str("&amp;"),
            '"' => f.write_str("&quot;"),
            _ if is_hidden(character) => write!(f, "{}", character.escape_unicode()),
            _ => f.write_char(character),
        })
    }
}

/// JSON without `<`, so that it cannot end its `<script>`. Hidden characters become `\u{...}` text.
pub fn json(value: &impl Serialize) -> String {
    let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), ScriptJson);
    value.serialize(&mut serializer).expect("the page's data is valid JSON");
    String::from_utf8(serializer.into_inner()).expect("JSON is UTF-8")
}

struct ScriptJson;

fn write_code_point<W: ?Sized + Write>(out: &mut W, character: char) -> Result<()> {
    write!(out, "\\{}", character.escape_unicode())
}

impl Formatter for ScriptJson {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> Result<()> {
        let mut rest = text;
        while let Some((at, special)) = rest.char_indices().find(|&(_, c)| c == '<' || is_hidden(c))
        {
            out.write_all(&rest.as_bytes()[..at])?;
            match special {
                '<' => out.write_all(br"\u003c"),
                _ => write_code_point(out, special),
            }?;
            rest = &rest[at + special.len_utf8()..];
        }
        out.write_all(rest.as_bytes())
    }

    fn write_char_escape<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        special: CharEscape,
    ) -> Result<()> {
        match special {
            CharEscape::Backspace => write_code_point(out, '\u{8}'),
            CharEscape::FormFeed => write_code_point(out, '\u{c}'),
            CharEscape::CarriageReturn => write_code_point(out, '\r'),
            CharEscape::AsciiControl(byte) => write_code_point(out, byte.into()),
            _ => CompactFormatter.write_char_escape(out, special),
        }
    }
}

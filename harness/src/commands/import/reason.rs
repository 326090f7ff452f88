//! Finds the cause and the ticket in a comment.

use std::rc::Rc;
use std::sync::LazyLock;

use regex::Regex;

use harness_triage::known::UNSTATED_CAUSE;
use harness_triage::text::words;

const NAME_WORDS: usize = 5;
const NAME_CHARACTERS: usize = 48;
/// Words that add nothing to a name.
const FILLERS: &str = "a an and are as at be by for in is it of on that the these this those to \
    test tests we with";
/// A comment of only these words states no cause.
const PLACEHOLDERS: &str = "todo fixme xxx tbd investigate see also bug bugs issue ticket unknown";

static URL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?i)\bhttps?://[^\s<>"]*[^\s<>".,;:!?')\]]"#).expect("valid"));
static TRACKER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("(?i)issue|bug|ticket|jira|/browse/|/work_items/|/merge_requests/|/pull/")
        .expect("valid")
});
/// A key such as `NET-71` counts only at the start, since `UTF-16` looks the same.
static TICKET_ID: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i:\b(?:nv)?bugs?[ /:#]*[0-9]{3,})|[\w/-]*#[0-9]{3,}\b|^#[0-9]+$|^[A-Z]{2,}-[0-9]+(?::|$)")
        .expect("valid")
});

pub struct Reason {
    ticket: Option<String>,
    /// The category's name, unless another category has it.
    pub name: String,
    pub description: String,
}

impl Reason {
    /// `origin` names the category if `text` has neither a cause nor a ticket.
    pub fn new(text: &str, origin: &str) -> Self {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let without_urls = URL.replace_all(&text, "");
        let prose = TICKET_ID.replace_all(&without_urls, "").to_lowercase().replace('\'', "");
        let telling = || words(&prose).filter(|word| !is_among(FILLERS, word));
        let has_cause = telling().any(|word| !is_among(PLACEHOLDERS, word));
        let urls = || URL.find_iter(&text).map(|url| url.as_str());
        let ticket = urls()
            .find(|url| TRACKER.is_match(url))
            .or_else(|| Some(TICKET_ID.find(&without_urls)?.as_str().trim_end_matches(':')))
            .or_else(|| urls().next().filter(|_| !has_cause));
        let name = match ticket {
            _ if has_cause => name_of(telling().skip_while(|word| is_among(PLACEHOLDERS, word))),
            Some(ticket) => ticket_name(&ticket.to_lowercase()),
            None => origin.to_owned(),
        };
        let description = match words(&text).next() {
            _ if has_cause => text.clone(),
            Some(_) => format!("{UNSTATED_CAUSE}. Imported with the note: {text}"),
            None => format!("{UNSTATED_CAUSE}. Imported from {}.", origin.replace('_', " ")),
        };
        Self { ticket: ticket.map(str::to_owned), name, description }
    }

    pub fn ticket(&self) -> Option<&str> {
        self.ticket.as_deref()
    }
}

/// Reads a comment once, however many lines it stands above.
pub struct Reasons {
    origin: &'static str,
    last: Option<(String, Rc<Reason>)>,
}

impl Reasons {
    pub fn new(origin: &'static str) -> Self {
        Self { origin, last: None }
    }

    pub fn of(&mut self, text: &str) -> Rc<Reason> {
        self.last.take_if(|(last, _)| last != text);
        let read = || (text.to_owned(), Rc::new(Reason::new(text, self.origin)));
        self.last.get_or_insert_with(read).1.clone()
    }
}

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

fn name_of<'a>(words: impl Iterator<Item = &'a str>) -> String {
    let name = words.take(NAME_WORDS).collect::<Vec<_>>().join("_");
    name.chars().take(NAME_CHARACTERS).collect::<String>().trim_end_matches('_').to_owned()
}

/// The project or tracker, and the number: `mesa_5582`, `nvbugs_4731514` or `issue_12`.
fn ticket_name(ticket: &str) -> String {
    const ROUTES: &str = "- issues issue bug browse work_items merge_requests pull \
        show_bug.cgi id archives";
    let ticket = ticket
        .split_once("://")
        .map_or(ticket, |(_, rest)| rest.split_once('#').map_or(rest, |(page, _)| page));
    let parts: Vec<_> = ticket
        .split(['/', '?', '=', '#', ' ', ':'])
        .filter(|part| !part.is_empty() && !is_among(ROUTES, part))
        .collect();
    let name = match parts[..] {
        [.., place, number] if number.starts_with(|c: char| c.is_ascii_digit()) => {
            format!("{} {number}", place.split('.').next().unwrap_or(place))
        }
        [.., key] if key.starts_with(char::is_alphabetic) && key.contains('-') => key.to_owned(),
        [host, .., page] => format!("{} {page}", host.split('.').next().unwrap_or(host)),
        [only] if only.starts_with(char::is_alphabetic) => only.to_owned(),
        _ => format!("issue {}", parts.concat()),
    };
    name_of(words(&name))
}

//! Formats a verdict for Slack or Teams. User text goes only into fields that have no markup.

use serde_json::{Value, json};

use super::page::{Block, Item, Page, short_line};
use harness_triage::evaluate::Verdict;
use harness_triage::text::printable;

const MAX_ITEMS: usize = 5;
/// Teams accepts 28 KB, including its own additions to the message.
const MESSAGE_BYTES: usize = 20_000;
/// Slack accepts 3,000 characters in a section.
const SECTION_BYTES: usize = 3000;
const LINK_TEXT: &str = "Open the CI job";

#[derive(Clone, Copy, Debug)]
pub enum Chat {
    Slack,
    Teams,
}

/// A trusted title, and lines that may hold user text.
type List<'a> = (&'a str, Vec<String>);

impl Chat {
    /// Returns the request's body. Lists are shortened until the message fits.
    pub fn message(self, page: &Page, verdict: Verdict, link: Option<&str>) -> String {
        let link = link.filter(|link| is_plain_link(link));
        let with = |count| {
            let lists = lists(page, count);
            let message = match self {
                Self::Slack => slack(&page.summary, verdict, &lists, link)?,
                Self::Teams => teams(&page.summary, verdict, &lists, link),
            };
            Some(message.to_string()).filter(|body| count == 0 || body.len() <= MESSAGE_BYTES)
        };
        (0..=MAX_ITEMS).rev().find_map(with).expect("titles alone fit")
    }
}

fn is_plain_link(link: &str) -> bool {
    (link.starts_with("https://") || link.starts_with("http://"))
        && link.len() < 1000
        && link.chars().all(|c| c.is_ascii_graphic() && !"<>|".contains(c))
}

fn lists(page: &Page, count: usize) -> Vec<List<'_>> {
    let line = |item: &Item| {
        let short = |text: &str| short_line(&printable(text));
        match item.members.first() {
            Some(member) => format!("• {} ({})", short(&item.subject), short(member)),
            None => format!("• {}", short(&item.subject)),
        }
    };
    let mut lists = Vec::new();
    for block in page.urgent_first() {
        if let Block::List { title, items, .. } = block {
            let rest = (items.len() > count).then(|| "(the rest is left out)".to_owned());
            lists.push((&**title, items.iter().take(count).map(line).chain(rest).collect()));
        }
    }
    lists
}

/// `None` if a list is too long for a section.
fn slack(summary: &str, verdict: Verdict, lists: &[List], link: Option<&str>) -> Option<Value> {
    let escaped = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let markup_block =
        |text: String| json!({"type": "section", "text": {"type": "mrkdwn", "text": text}});
    let emoji = match verdict {
        Verdict::Passed => ":white_check_mark:",
        Verdict::Failed => ":x:",
        Verdict::Incomplete => ":warning:",
    };
    let mut blocks = vec![markup_block(format!("{emoji} *{}*", escaped(summary)))];
    for (title, lines) in lists {
        let text = Some(escaped(&lines.join("\n"))).filter(|text| text.len() <= SECTION_BYTES)?;
        let text = json!({"type": "plain_text", "text": text, "emoji": false});
        blocks.push(markup_block(format!("*{}*", escaped(title))));
        blocks.push(json!({"type": "section", "text": text}));
    }
    blocks.extend(link.map(|link| markup_block(format!("<{}|{LINK_TEXT}>", escaped(link)))));
    Some(json!({"text": escaped(summary), "blocks": blocks, "unfurl_links": false}))
}

fn teams(summary: &str, verdict: Verdict, lists: &[List], link: Option<&str>) -> Value {
    let colour = match verdict {
        Verdict::Passed => "Good",
        Verdict::Failed => "Attention",
        Verdict::Incomplete => "Warning",
    };
    let markup_block = |text: &str, size: &str, colour: &str| {
        json!({
            "type": "TextBlock", "text": text, "wrap": true,
            "weight": "Bolder", "size": size, "color": colour,
        })
    };
    // A text run has no Markdown, but it does expand `{{DATE(...)}}`.
    let plain = |line: &String| {
        let run =
            json!({"type": "TextRun", "text": line.replace("{{", "{ {").replace("{{", "{ {")});
        json!({"type": "RichTextBlock", "spacing": "None", "inlines": [run]})
    };
    let mut body = vec![markup_block(summary, "Medium", colour)];
    for (title, lines) in lists {
        body.push(markup_block(title, "Default", "Default"));
        body.extend(lines.iter().map(plain));
    }
    let open = |link| json!({"type": "Action.OpenUrl", "title": LINK_TEXT, "url": link});
    let card = json!({
        "type": "AdaptiveCard",
        "version": "1.2",
        "msteams": {"width": "Full"},
        "body": body,
        "actions": Vec::from_iter(link.map(open)),
    });
    let attachment =
        json!({"contentType": "application/vnd.microsoft.card.adaptive", "content": card});
    json!({"type": "message", "attachments": [attachment]})
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::output::samples::pages;

    fn sent(chat: Chat, page: &Page) -> Value {
        let body = chat.message(page, Verdict::Failed, Some("https://ci.invalid/a|b>"));
        assert!(body.len() <= MESSAGE_BYTES && !body.contains("ci.invalid"));
        serde_json::from_str(&body).unwrap()
    }

    /// The harness's own text has none of these characters.
    fn is_ours(text: &str) -> bool {
        !text.contains(['•', '`', '<', '[', '\\', '{'])
    }

    proptest! {
        #![proptest_config(crate::seeded(30))]

        #[test]
        fn slack_gets_users_text_as_plain_text_within_its_limits(page in pages()) {
            let message = sent(Chat::Slack, &page);
            let blocks = message["blocks"].as_array().unwrap();
            prop_assert!((page.blocks.len() + 1..=50).contains(&blocks.len()));
            for block in blocks {
                let text = block["text"]["text"].as_str().unwrap();
                prop_assert!((1..=3000).contains(&text.len()) && !text.contains(['<', '>']));
                prop_assert!(block["text"]["type"] == "plain_text" || is_ours(text));
            }
        }

        #[test]
        fn teams_gets_users_text_in_text_runs(page in pages()) {
            let message = sent(Chat::Teams, &page);
            let body = message["attachments"][0]["content"]["body"].as_array().unwrap();
            prop_assert!(body.len() > page.blocks.len());
            for block in body {
                let is_safe = match block["inlines"][0]["text"].as_str() {
                    Some(run) => !run.contains("{{"),
                    None => is_ours(block["text"].as_str().unwrap()),
                };
                prop_assert!(is_safe, "{}", block);
            }
        }
    }
}

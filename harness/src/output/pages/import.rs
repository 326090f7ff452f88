//! The page of `import`.

use crate::commands::import::{Addition, Import, Remark};
use crate::output::Render;
use crate::output::page::{Block, Item, ListKind, Page, short_line};
use harness_triage::text::counted;

impl Render for Import {
    fn page(&self) -> Page {
        let mut page = Page::new(summary(self));
        page.list("Edits", self.edits.iter().map(edit));
        let categories = self.categories.iter();
        page.list(
            "New categories",
            categories.map(|it| format!("{}: {}", it.name, it.description)),
        );
        if !self.edits.is_empty() {
            page.blocks.push(Block::Diff(self.diff.clone()));
        }
        page.list("Lines that need no entry", self.not_needed.iter().map(remark));
        page.list("Notes", &self.notes);
        let refused = self.not_imported.iter().map(remark).collect();
        page.list_of(ListKind::Errors, "Not imported", refused);
        page
    }
}

fn summary(import: &Import) -> String {
    let edits = counted(import.edits.len(), "edit");
    let mut parts = vec![match (import.edits.is_empty(), import.written) {
        (true, _) => "No edits".to_owned(),
        (false, true) => format!("{edits} written"),
        (false, false) => format!("{edits} proposed"),
    }];
    if import.already_listed > 0 {
        parts.push(format!("{} already in the list", import.already_listed));
    }
    // A line can give two entries.
    let lines = import.not_imported.chunk_by(|a, b| (&a.file, a.line) == (&b.file, b.line)).count();
    if lines > 0 {
        parts.push(format!("{} not imported", counted(lines, "line")));
    }
    let is_pending = !import.edits.is_empty() && !import.written;
    parts.join(", ") + if is_pending { "; use --write to apply" } else { "" }
}

fn edit(Addition { file, line, key, entry }: &Addition) -> String {
    let effect = match entry.get("kind").and_then(|kind| kind.as_str()) {
        Some(kind) => kind,
        None if entry.contains_key("skip") => "skip",
        None => "flaky",
    };
    let category = entry["category"].as_str().unwrap_or_default();
    format!("{file}:{line}: add {key} ({effect}, {category})")
}

fn remark(Remark { file, line, text, why }: &Remark) -> Item {
    Item::new(format!("{file}:{line}: {why}"), [short_line(text)])
}

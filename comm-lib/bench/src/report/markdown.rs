//! Markdown tables, and the spelling of their cells.

pub const MISSING: &str = "none";

pub fn table(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let rule = format!("|---|{}", "--:|".repeat(header.len() - 1));
    [line(header), rule].into_iter().chain(rows.map(line)).collect::<Vec<_>>().join("\n")
}

pub fn number(value: Option<f64>, decimals: usize) -> String {
    value.map_or(MISSING.into(), |value| format!("{value:.decimals$}"))
}

pub fn size_name(bytes: usize) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    let (unit, name) =
        units.into_iter().find(|(unit, _)| bytes.is_multiple_of(*unit)).unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}

/// Short, since every one of NCCL's settings begins with `NCCL_MAX_CTAS`.
pub fn setting_name(setting: &str) -> String {
    setting.replace("NCCL_MAX_CTAS=", "").replace(" NCCL_", " ").replace(' ', ", ")
}

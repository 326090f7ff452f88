//! Runs a measuring process, and checks in its library's log that it saw the right nodes.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::de::DeserializeOwned;

use crate::child;
use crate::trial::INIT_TIMEOUT;

/// The points that the process printed, and what went wrong, if anything did.
pub fn points<T: DeserializeOwned>(
    command: &mut Command,
    nodes: usize,
    patience: Duration,
) -> Result<(Vec<T>, Option<String>)> {
    let shows_log = ask_for_the_log(command);
    let (mut points, mut seen) = (Vec::new(), BTreeSet::new());
    let mut deadline = Instant::now() + INIT_TIMEOUT;
    let failure = child::watch(command, INIT_TIMEOUT, |line| {
        // NCCL's log is buffered, so a point can follow part of one of its lines.
        let json = line.find("{\"").map_or("", |start| &line[start..]);
        if let Ok(point) = serde_json::from_str(json) {
            points.push(point);
            deadline = Instant::now() + patience;
        } else if shows_log || line.contains("WARN") {
            eprintln!("{line}");
        }
        if let Some(count) = logged_nodes(line) {
            seen.insert(count);
            // The first call makes the connections.
            deadline = Instant::now() + 2 * patience;
        }
        Ok(Some(deadline.saturating_duration_since(Instant::now())))
    })?;
    if seen == BTreeSet::from([nodes]) {
        return Ok((points, failure));
    }
    let wrong = || format!("logged node counts of {seen:?} instead of {nodes}");
    Ok((Vec::new(), failure.or_else(|| Some(wrong()))))
}

/// Returns whether the user asked for the log too.
fn ask_for_the_log(command: &mut Command) -> bool {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default().to_uppercase();
    let is_wanted = matches!(level.as_str(), "INFO" | "TRACE");
    if !is_wanted {
        command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "INIT");
    } else if let Ok(subsystems) = std::env::var("NCCL_DEBUG_SUBSYS") {
        command.env("NCCL_DEBUG_SUBSYS", format!("{subsystems},INIT"));
    }
    command.env_remove("NCCL_DEBUG_FILE");
    is_wanted
}

/// Older releases of comm-lib say "machines", and NCCL says "nNodes".
fn logged_nodes(line: &str) -> Option<usize> {
    let mut words = line.split(' ').skip_while(|word| !word.eq_ignore_ascii_case("nranks"));
    words.find(|word| matches!(*word, "nodes" | "machines" | "nNodes"))?;
    words.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn outcome(log: &str) -> (Vec<Value>, Option<String>) {
        let mut command = Command::new("printf");
        points(command.args([r#"%s\npart of a line{"a": 7}\n"#, log]), 2, Duration::from_secs(60))
            .unwrap()
    }

    #[test]
    fn points_count_only_on_the_right_nodes() {
        for log in ["nranks 4 nodes 2 backend", "nranks 4 machines 2", "nRanks 4 nNodes 2"] {
            assert_eq!(outcome(log), (vec![json!({"a": 7})], None));
        }
        for log in ["nranks 4 nodes 1", "between nodes 2"] {
            let (points, failure) = outcome(log);
            assert!(points.is_empty() && failure.unwrap().contains("instead of 2"));
        }
    }
}

//! Runs the sweep on a library and on NCCL, each setting in a process of its own, and compares.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::Sweep;
use crate::point::{Mode, Point};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    sweep: Sweep,
    /// NCCL 2.30 or later, which can run several ranks on one GPU
    #[arg(long, value_name = "FILE")]
    peer: PathBuf,
    /// Values of NCCL_MAX_CTAS to try. The peer gets its best at each point
    #[arg(long, value_delimiter = ',', default_value = "2,4,8,16,24,32,48,64")]
    peer_max_ctas: Vec<u32>,
    /// Give up on a setting after this long without a result. Too many CTAs can deadlock NCCL
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    patience: u64,
}

struct Row {
    ours: Point,
    /// The peer's best time, and its `NCCL_MAX_CTAS`.
    peer: (f64, u32),
}

impl Row {
    fn speedup(&self) -> f64 {
        self.peer.0 / self.ours.microseconds
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    options.sweep.validate()?;
    ensure!(options.peer.is_file(), "{} is not a file", options.peer.display());
    let mut rows = Vec::new();
    for &ranks in &options.sweep.ranks {
        let (ours, finished) = sweep(options, &options.sweep.library, ranks, None)?;
        ensure!(finished, "{} failed with {ranks} ranks", options.sweep.library.display());
        let mut best: BTreeMap<(Mode, usize), (f64, u32)> = BTreeMap::new();
        for &ctas in &options.peer_max_ctas {
            let (points, finished) = sweep(options, &options.peer, ranks, Some(ctas))?;
            let ending = if finished { "" } else { ", then it failed or stalled" };
            eprintln!("peer, {ranks} ranks, NCCL_MAX_CTAS={ctas}: {} points{ending}", points.len());
            for point in points {
                let time = (point.microseconds, ctas);
                let best = best.entry((point.mode, point.bytes)).or_insert(time);
                *best = if time < *best { time } else { *best };
            }
        }
        for ours in ours {
            let peer = best.get(&(ours.mode, ours.bytes));
            let peer = *peer.with_context(|| {
                format!("the peer has no result for {ranks} ranks, {} bytes", ours.bytes)
            })?;
            rows.push(Row { ours, peer });
        }
    }
    print!("{}", report(&rows)?);
    Ok(ExitCode::from(u8::from(rows.iter().any(|row| row.speedup() <= 1.0))))
}

/// The points that one process measured, and whether it ended well.
fn sweep(
    options: &Options,
    library: &Path,
    ranks: u32,
    max_ctas: Option<u32>,
) -> Result<(Vec<Point>, bool)> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(["run", "--library"])
        .arg(library)
        .arg(format!("--ranks={ranks}"))
        .arg(format!("--min-bytes={}", options.sweep.min_bytes))
        .arg(format!("--max-bytes={}", options.sweep.max_bytes))
        .envs(max_ctas.map(|ctas| ("NCCL_MAX_CTAS", ctas.to_string())))
        .stdout(Stdio::piped())
        .spawn()?;
    let (sender, lines) = channel();
    let output = BufReader::new(child.stdout.take().expect("piped"));
    std::thread::spawn(move || {
        output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let mut points = Vec::new();
    loop {
        match lines.recv_timeout(Duration::from_secs(options.patience)) {
            // NCCL logs to standard output.
            Ok(line) => points.extend(serde_json::from_str::<Point>(&line).ok()),
            Err(RecvTimeoutError::Timeout) => break child.kill()?,
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    Ok((points, child.wait()?.success()))
}

fn size_name(bytes: usize) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    let (unit, name) =
        units.into_iter().find(|(unit, _)| bytes.is_multiple_of(*unit)).unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}

fn report(rows: &[Row]) -> Result<String> {
    let first = &rows.first().context("nothing was measured")?.ours;
    let mut text = format!("{}. Microseconds a call; NCCL_MAX_CTAS in brackets.\n", first.gpu);
    for mode in [Mode::Graph, Mode::Eager] {
        let rows: Vec<_> = rows.iter().filter(|row| row.ours.mode == mode).collect();
        let mut by_size: BTreeMap<usize, Vec<&Row>> = BTreeMap::new();
        for row in &rows {
            by_size.entry(row.ours.bytes).or_default().push(row);
        }
        let (&largest, largest_rows) = by_size.last_key_value().context("a mode is missing")?;
        write!(text, "\n| {mode:?} |")?;
        for row in largest_rows {
            write!(text, " {} ranks | NCCL | ratio |", row.ours.ranks)?;
        }
        writeln!(text, "\n|---|{}", "--:|".repeat(3 * largest_rows.len()))?;
        for (bytes, rows) in &by_size {
            write!(text, "| {} |", size_name(*bytes))?;
            for row in rows {
                let (time, ctas) = row.peer;
                write!(
                    text,
                    " {:.1} | {time:.1} ({ctas}) | {:.2} |",
                    row.ours.microseconds,
                    row.speedup()
                )?;
            }
            text.push('\n');
        }
        let mean =
            (rows.iter().map(|row| row.speedup().ln()).sum::<f64>() / rows.len() as f64).exp();
        let least = rows.iter().map(|row| row.speedup()).fold(f64::INFINITY, f64::min);
        writeln!(text, "\nGeometric mean {mean:.2}, least {least:.2}.")?;
        for Row { ours, .. } in largest_rows {
            let moved = (2 * ours.ranks * largest) as f64 / ours.microseconds / 1e3;
            let (copy, size) = (ours.copy_gb_per_second, size_name(largest));
            let share = 100.0 * moved / copy;
            writeln!(
                text,
                "{size}, {} ranks: {moved:.0} GB/s, {share:.0}% of a copy's {copy:.0}.",
                ours.ranks
            )?;
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_is_worked_out_from_the_points() {
        let row = |mode, bytes, microseconds, peer| Row {
            ours: Point {
                version: 1,
                operation: "all_reduce".into(),
                datatype: "float32".into(),
                gpu: "GPU".into(),
                ranks: 2,
                bytes,
                mode,
                microseconds,
                samples: vec![microseconds],
                copy_gb_per_second: 2000.0,
            },
            peer: (peer, 16),
        };
        let rows = [
            row(Mode::Graph, 1024, 2.0, 16.0),
            row(Mode::Graph, 1_000_000, 4.0, 8.0),
            row(Mode::Eager, 1024, 4.0, 2.0),
        ];
        let text = report(&rows).unwrap();
        for line in [
            "| 1 KiB | 2.0 | 16.0 (16) | 8.00 |",
            "Geometric mean 4.00, least 2.00.",
            "1000000 B, 2 ranks: 1000 GB/s, 50% of a copy's 2000.",
            "Geometric mean 0.50, least 0.50.",
        ] {
            assert!(text.lines().any(|printed| printed == line), "{line} is not in\n{text}");
        }
    }
}

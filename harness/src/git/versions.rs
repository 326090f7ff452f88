//! The earlier versions of a file, by the day on which they landed.

use std::path::Path;

use chrono::{DateTime, NaiveDate};

use crate::git;
use harness_triage::error::{At, Result};

/// The file as it was from the end of one day until the next version.
pub struct Version {
    pub since: NaiveDate,
    pub bytes: usize,
    blob: String,
}

pub struct FileHistory {
    top: std::path::PathBuf,
    /// Newest first, back to the file's creation or the start of a shallow clone.
    pub versions: Vec<Version>,
    /// Whether a shallow clone ends before the file does.
    pub is_cut_off: bool,
}

impl FileHistory {
    /// Follows first parents and renames. `None` outside a checkout. `git log FILE` would compare
    /// the trees of all commits, and this looks only at each day's last.
    pub fn of(file: &Path) -> Result<Option<Self>> {
        let file = file.canonicalize().at(file)?;
        let Some(head) = git::head(file.parent().unwrap_or(&file))? else { return Ok(None) };
        let (top, mut versions) = (head.top, Vec::<Version>::new());
        let mut path = file.strip_prefix(&top).unwrap_or(&file).to_string_lossy().into_owned();
        let days = last_commits_of_days(&top)?;
        let mut done = 0;
        while done < days.len() {
            let blobs = blobs_at(&top, &days[done..], &path)?;
            for (blob, bytes) in blobs.into_iter().map_while(|blob| blob) {
                // Clocks are sometimes wrong, so a parent may seem to be the younger.
                let since =
                    versions.last().map_or(days[done].0, |last| last.since.min(days[done].0));
                versions.pop_if(|last| last.blob == blob);
                versions.push(Version { since, bytes, blob });
                done += 1;
            }
            let Some([(_, newer), (_, older)]) =
                done.checked_sub(1).and_then(|at| days.get(at..=done))
            else {
                break;
            };
            match renamed_from(&top, older, newer, &path)? {
                Some(old) => path = old,
                None => break,
            }
        }
        let is_shallow = git::output(&top, &["rev-parse", "--is-shallow-repository"])? == "true";
        Ok(Some(Self { top, versions, is_cut_off: is_shallow && done == days.len() }))
    }

    /// Calls `read` with the content of each of `versions`, in order.
    pub fn read(&self, versions: &[&Version], mut read: impl FnMut(&Version, &[u8])) -> Result<()> {
        let names = String::from_iter(versions.iter().map(|version| format!("{}\n", version.blob)));
        let arguments = ["cat-file", "--buffer", "--batch="];
        let output = git::bytes(git::command(&self.top).with_input(&names), &arguments)?;
        // Each content stands between an empty header line and a line end.
        let mut rest = &output[..];
        for version in versions {
            let (own, later) = rest.split_at_checked(version.bytes + 2).ok_or_else(|| {
                error!(Git, "git cannot read the version of {}, {}", version.since, version.blob)
            })?;
            read(version, &own[1..=version.bytes]);
            rest = later;
        }
        Ok(())
    }
}

/// Newest first. The days are in UTC.
fn last_commits_of_days(top: &Path) -> Result<Vec<(NaiveDate, String)>> {
    let log = git::output(top, &["rev-list", "--first-parent", "--timestamp", "HEAD", "--"])?;
    let mut days: Vec<_> = (log.lines())
        .filter_map(|line| {
            let (seconds, commit) = line.split_once(' ')?;
            Some((DateTime::from_timestamp(seconds.parse().ok()?, 0)?.date_naive(), commit))
        })
        .collect();
    days.dedup_by_key(|(day, _)| *day);
    Ok(days.into_iter().map(|(day, commit)| (day, commit.to_owned())).collect())
}

/// The file's hash and size in each commit, or `None` where it is absent.
fn blobs_at(
    top: &Path,
    days: &[(NaiveDate, String)],
    path: &str,
) -> Result<Vec<Option<(String, usize)>>> {
    let names = String::from_iter(days.iter().map(|(_, commit)| format!("{commit}:{path}\n")));
    let git = git::command(top).with_input(&names);
    let output = git::text(git, &["cat-file", "--buffer", "--batch-check"])?;
    let parse = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [blob, "blob", size] => Some((blob.to_owned(), size.parse().ok()?)),
        _ => None,
    };
    Ok(output.lines().map(parse).collect())
}

fn renamed_from(top: &Path, older: &str, newer: &str, path: &str) -> Result<Option<String>> {
    let options = ["diff-tree", "-r", "-z", "--find-renames", "--diff-filter=R", "--name-status"];
    let output = git::output(top, &[&options[..], &[older, newer]].concat())?;
    let fields: Vec<_> = output.split('\0').collect();
    Ok(fields.chunks_exact(3).find(|rename| rename[2] == path).map(|rename| rename[1].to_owned()))
}

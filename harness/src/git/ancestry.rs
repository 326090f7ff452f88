//! Relates the commits of earlier runs to the checkout's history.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use foldhash::{HashMap, HashSet};

use crate::git;
use CommitRelation::{Ancestor, BeyondClone, OtherBranch, Uncommitted, Unknown};
use harness_triage::error::Result;
use harness_triage::history::SuiteRecord;

/// How a run's commit relates to the checkout's `HEAD`.
#[derive(Clone, Copy, PartialEq)]
pub enum CommitRelation {
    /// The run names no commit, or there is no checkout.
    Unknown,
    /// `HEAD` or an ancestor, with its position in the log. Children come before their parents.
    Ancestor(usize),
    /// The commit is missing from a shallow clone: it is too old, or on another branch.
    BeyondClone,
    OtherBranch,
    Uncommitted,
}

impl CommitRelation {
    /// Whether the run is known to have tested code that the checkout lacks.
    pub fn is_foreign(self) -> bool {
        matches!(self, OtherBranch | Uncommitted)
    }
}

pub struct Ancestry {
    /// Sorted, so that an abbreviated hash is found too.
    commits: BTreeMap<String, CommitRelation>,
    /// The relation of a commit that the checkout does not have.
    absent: CommitRelation,
    /// For each position in the log, the positions of the commit's parents.
    parents: Vec<Vec<usize>>,
    /// A cache of `descendants_of`.
    descendants: RefCell<HashMap<usize, Vec<bool>>>,
}

impl Ancestry {
    /// Reads the history of the checkout around `dir`, if any record names a commit.
    pub fn of<'a>(dir: &Path, mut records: impl Iterator<Item = &'a SuiteRecord>) -> Result<Self> {
        let dir = std::path::absolute(dir.join(".")).unwrap_or_else(|_| dir.to_owned());
        if !records.any(|record| hash_of(record).is_some()) || git::head(&dir)?.is_none() {
            return Ok(Self::without_commits(Unknown));
        }
        let log = |range: &[&str]| {
            let args = ["log", "--no-show-signature", "--topo-order", "--format=%H %T %P"];
            git::output(&dir, &[&args, range, &["--"]].concat())
        };
        let is_shallow = git::output(&dir, &["rev-parse", "--is-shallow-repository"])? == "true";
        let head_log = log(&["HEAD"])?;
        // In a shallow clone, a tag or the reflog may hold an ancestor that is cut off from HEAD.
        let others = match is_shallow {
            true => log(&["--branches", "--remotes", "--not", "HEAD"])?,
            false => log(&["--all", "--reflog", "--not", "HEAD"])?,
        };
        let column = |number| head_log.lines().filter_map(move |line| line.split(' ').nth(number));
        let [positions, trees] =
            [0, 1].map(|number| column(number).zip(0..).collect::<HashMap<_, usize>>());
        // A squash or a rebase gives the same files another commit.
        let others = others.lines().filter_map(|line| {
            let mut fields = line.split(' ');
            let (commit, same_tree) = (fields.next()?, trees.get(fields.next()?));
            Some((commit, same_tree.map_or(OtherBranch, |position| Ancestor(*position))))
        });
        let ancestors = positions.iter().map(|(commit, position)| (*commit, Ancestor(*position)));
        let parents = |line: &str| {
            line.split(' ').skip(2).filter_map(|parent| positions.get(parent).copied()).collect()
        };
        let commits = others.chain(ancestors).map(|(hash, relation)| (hash.to_owned(), relation));
        Ok(Self {
            commits: commits.collect(),
            absent: if is_shallow { BeyondClone } else { OtherBranch },
            parents: head_log.lines().map(parents).collect(),
            descendants: RefCell::default(),
        })
    }

    /// An ancestry in which every commit has the relation `absent`.
    pub fn without_commits(absent: CommitRelation) -> Self {
        let descendants = RefCell::default();
        Self { commits: BTreeMap::new(), absent, parents: Vec::new(), descendants }
    }

    pub fn relation(&self, record: &SuiteRecord) -> CommitRelation {
        match hash_of(record) {
            _ if record.edits.is_some() => Uncommitted,
            None => Unknown,
            Some(hash) => match self.commits.range::<String, _>(hash..).next() {
                Some((full, relation)) if full.starts_with(hash) => *relation,
                _ => self.absent,
            },
        }
    }

    /// Whether the commit `later` may include all changes of the commit `earlier`.
    pub fn may_contain(&self, later: CommitRelation, earlier: CommitRelation) -> bool {
        match (later, earlier) {
            (Ancestor(later), Ancestor(earlier)) if later < earlier => {
                let mut cache = self.descendants.borrow_mut();
                cache.entry(earlier).or_insert_with(|| self.descendants_of(earlier))[later]
            }
            (Ancestor(later), Ancestor(earlier)) => later == earlier,
            (BeyondClone, Ancestor(_)) => false,
            _ => true,
        }
    }

    fn descendants_of(&self, start: usize) -> Vec<bool> {
        let mut descends = vec![false; start + 1];
        descends[start] = true;
        for position in (0..start).rev() {
            descends[position] =
                self.parents[position].iter().any(|parent| descends.get(*parent) == Some(&true));
        }
        descends
    }
}

/// The commits of `records` that the checkout has outside `HEAD`'s history. Unlike [`Ancestry`], it
/// reads no more of the log than those commits need.
pub fn on_other_branches<'a>(
    dir: &Path,
    records: impl Iterator<Item = &'a SuiteRecord>,
) -> Result<HashSet<String>> {
    let commits: HashSet<_> = records.filter_map(hash_of).collect();
    if commits.is_empty() || git::head(dir)?.is_none() {
        return Ok(HashSet::default());
    }
    let input = String::from_iter(commits.iter().map(|commit| format!("{commit}\n")));
    let git = git::command(dir).with_input(&input);
    let log = git::text(git, &["rev-list", "--ignore-missing", "--stdin", "^HEAD"])?;
    Ok(log.lines().map(str::to_owned).collect())
}

pub fn hash_of(record: &SuiteRecord) -> Option<&String> {
    let is_hash = |commit: &&String| {
        commit.len() >= git::SHORTEST_HASH && commit.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    record.facts.get(harness_triage::model::COMMIT).filter(is_hash)
}

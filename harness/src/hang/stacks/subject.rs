//! A process of a hung test, with its rank.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use crate::hang::job::Ranks;
use crate::supervisor::ProcessInfo;

/// Programs that only start others and wait.
const WRAPPERS: &str = "sh bash dash env sleep timeout time tee cat make ninja ctest cargo \
    mpirun mpiexec mpiexec.hydra hydra_pmi_proxy orterun orted prterun prted srun";

pub struct Subject<'a> {
    pub process: &'a ProcessInfo,
    /// Empty if it is not known to be a rank.
    pub ranks: BTreeSet<u32>,
}

impl<'a> Subject<'a> {
    pub fn new(process: &'a ProcessInfo) -> Self {
        Self { process, ranks: BTreeSet::new() }
    }

    pub fn pid(&self) -> i32 {
        self.process.pid.as_raw_pid()
    }

    pub fn is_wrapper(&self) -> bool {
        WRAPPERS.split(' ').any(|name| name == self.process.name)
    }
}

impl Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.ranks.is_empty() {
            write!(f, "{}, ", Ranks::from(self.ranks.clone()))?;
        }
        self.process.fmt(f)
    }
}

/// Like `ranks 0, 1, 3`, followed by the processes that are no ranks.
pub fn names(subjects: &[&Subject]) -> String {
    let (ranks, others): (Vec<&Subject>, _) = subjects.iter().partition(|it| !it.ranks.is_empty());
    let ranks = BTreeSet::from_iter(ranks.iter().flat_map(|subject| subject.ranks.iter().copied()));
    let ranks = (!ranks.is_empty()).then(|| Ranks::from(ranks).to_string());
    let mut others = Vec::from_iter(others.iter().map(|subject| subject.process.to_string()));
    others.dedup();
    Vec::from_iter(ranks.into_iter().chain(others)).join(" and ")
}

//! What looks into a test's processes when it hangs or fails.

use super::ProcessInfo;
use harness_triage::model::RankReport;

pub trait Inspector: Send + Sync {
    /// A worker is about to run another test.
    fn next_test(&mut self);

    /// `slot` is that of the processes' supervisor.
    fn before_kill(
        &mut self,
        processes: &[ProcessInfo],
        slot: usize,
        is_timeout: bool,
    ) -> Explanation;

    /// It must not disturb the processes, unless the command `has_ended`.
    fn after_failure(&mut self, has_ended: bool) -> Explanation;
}

#[derive(Default)]
pub struct Explanation {
    pub text: String,
    pub ranks: RankReport,
}

impl Explanation {
    /// For a command that is no test.
    pub(super) fn of_processes(processes: &[ProcessInfo]) -> Self {
        let lines =
            String::from_iter(processes.iter().take(256).map(|process| format!("{process}\n")));
        Self { text: format!("Where each process was:\n{lines}"), ..Self::default() }
    }
}

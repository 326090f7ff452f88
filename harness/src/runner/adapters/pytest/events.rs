//! The requests that the plug-in gets, and the events that it sends.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use crate::input::{failure_kind, is_subtest_summary};
use harness_triage::model::{
    COLLECTION_FAILURE, Facts, Failure, Kind, Outcome, SKIPPED_MODULE, TestId,
};
use harness_triage::secrets;
use harness_triage::signature::shorten;

/// How much is kept at each end of a failure's message.
const KEPT_BYTES: usize = 32 << 10;

/// Requests are numbered from 1. A request without a node id ends the worker.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Request<'a> {
    pub node_id: Option<&'a str>,
    pub next: Option<&'a str>,
    pub stacks_after: Option<f64>,
}

/// A worker sends `Collected` once, and then `Started`, `Phase`s and `Finished` for each request.
/// `Ended` says that pytest is about to return its own exit code, and not that of an exception.
#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Deselected { node_ids: Vec<String> },
    NotCollected { node_id: String, failed: bool, message: String, text: String },
    Collected(Box<Ready>),
    Started { request: u64 },
    Phase(Phase),
    // With `stops`, pytest's own options ask for no more tests.
    Finished { request: u64, stops: bool, warnings: u64, holds_files: bool },
    // All the properties that the test has recorded so far.
    Properties { request: u64, pairs: Vec<(String, String)> },
    Missing { node_id: String },
    InternalError { text: String },
    Ended,
}

#[derive(Deserialize)]
pub struct Ready {
    pub rank: Rank,
    #[serde(flatten)]
    pub collection: Collection,
}

/// A process of a worker: the only one, or one of a launcher's ranks.
#[derive(Deserialize)]
pub struct Rank {
    pub name: String,
    /// The launcher's variable for the number of ranks, and its value.
    world: (String, String),
    pid: i32,
    pid_namespace: String,
}

impl Rank {
    /// How many ranks there should be, if the launcher says. The harness may be a rank itself.
    pub fn world_size(&self) -> Option<usize> {
        let (variable, value) = &self.world;
        value.parse().ok().filter(|_| std::env::var(variable).as_ref() != Ok(value))
    }

    /// Whether the rank ran on this node and has ended. Launchers ignore a rank that exits with 0.
    pub fn is_gone(&self) -> bool {
        static OWN_NAMESPACE: LazyLock<Option<String>> = LazyLock::new(|| {
            let boot = procfs::sys::kernel::random::boot_id().ok()?;
            Some(format!("{boot}{}", std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
        });
        OWN_NAMESPACE.as_ref() == Some(&self.pid_namespace)
            && !crate::supervisor::is_alive(self.pid)
    }
}

#[derive(Default, Deserialize)]
pub struct Collection {
    pub tests: Vec<Collected>,
    #[serde(skip)]
    pub deselected: Vec<TestId>,
    pub facts: Facts,
    /// Whether pytest writes a session-wide report, such as coverage, which needs a single worker.
    pub reports_on_session: bool,
    /// pytest's `max_warnings`, and the warnings of the collection.
    pub max_warnings: Option<u64>,
    pub warnings: u64,
    pub parameter_orders: ParameterOrders,
}

/// For each function whose ids are only numbers: a hash of its values, and one of their order.
pub type ParameterOrders = BTreeMap<String, (u32, u32)>;

#[derive(Deserialize)]
pub struct Collected {
    pub node_id: String,
    pub labels: Vec<String>,
    /// The names of its `xdist_group` marks.
    pub groups: Vec<String>,
    /// The file or class that xdist's `--dist` would keep in one process.
    pub scope: Option<String>,
}

#[derive(Deserialize)]
pub struct Phase {
    /// 0 for the late teardown of a shared fixture.
    pub request: u64,
    node_id: String,
    pub phase: String,
    pub outcome: String,
    pub message: String,
    pub text: String,
}

/// The names that pytest's own XML gives to `dir/file.py::Class::test[a::b]`.
pub fn test_id(node_id: &str) -> TestId {
    let (address, parameters) = node_id.split_at(node_id.find('[').unwrap_or(node_id.len()));
    let mut parts: Vec<String> = address.split("::").map(str::to_owned).collect();
    parts[0] = parts[0].strip_suffix(".py").unwrap_or(&parts[0]).replace('/', ".");
    let name = parts.pop().unwrap_or_default() + parameters;
    TestId::new(&parts.join("."), &name)
}

impl Event {
    /// The result in an event that is not about the running test.
    pub fn into_result(self) -> Option<(TestId, Outcome)> {
        let inexcusable = |message: &str, text| {
            let mut failure = Failure::new(Kind::Error, message, text);
            Arc::make_mut(&mut failure).excusable = false;
            Outcome::Failed(failure)
        };
        match self {
            Self::NotCollected { node_id, failed: true, text, .. } => {
                Some((test_id(&node_id), inexcusable(COLLECTION_FAILURE, text)))
            }
            Self::NotCollected { node_id, message, .. } => {
                let reason = format!("{SKIPPED_MODULE}: {message}");
                Some((test_id(&node_id), Outcome::Skipped(reason.into())))
            }
            Self::InternalError { text } => {
                Some((TestId::new("pytest", "internal"), inexcusable("internal error", text)))
            }
            Self::Phase(phase) if phase.outcome == "failed" => {
                Some((test_id(&phase.node_id), Outcome::Failed(phase.failure())))
            }
            _ => None,
        }
    }
}

impl Phase {
    pub fn failure(&self) -> Arc<Failure> {
        let plain = match &*self.phase {
            "call" => Kind::Failure,
            "setup" | "teardown" => Kind::Error,
            // pytest-forked reports a process's death outside the phases.
            _ => Kind::Crash,
        };
        let [mut message, mut text] = [&self.message, &self.text].map(|said| secrets::mask(said));
        shorten(&mut message, KEPT_BYTES, KEPT_BYTES);
        shorten(&mut text, 0, 2 * KEPT_BYTES);
        let mut failure = Failure::new(failure_kind(plain, "", &message), message, text);
        Arc::make_mut(&mut failure).is_summary = is_subtest_summary(&failure.message);
        failure
    }
}

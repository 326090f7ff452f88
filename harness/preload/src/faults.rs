//! The faults of `harness run --inject`.

use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::sync::OnceLock;
use std::time::Duration;

use crate::calls;
use crate::communicator::Communicator;
use crate::environment::{path, variable};
use crate::layout::{FAULT_PREFIX, FaultKind, Operation, Signature};
use crate::recorder::Recorder;
use crate::variables;

const SYSTEM_ERROR: c_int = 2;
const SIGKILL: c_int = 9;

unsafe extern "C" {
    safe fn raise(signal: c_int) -> c_int;
}

struct Fault {
    kind: FaultKind,
    rank: u32,
    number: u64,
    /// `None` for any collective.
    operation: Option<Operation>,
    delay: Duration,
    text: &'static str,
}

impl Fault {
    fn parse(fields: &'static str) -> Option<Self> {
        let mut fields = fields.splitn(6, ' ');
        Some(Self {
            kind: FaultKind::named(fields.next()?)?,
            rank: fields.next()?.parse().ok()?,
            number: fields.next()?.parse().ok()?,
            operation: Operation::named(fields.next()?),
            delay: Duration::from_millis(fields.next()?.parse().ok()?),
            text: fields.next()?,
        })
    }

    fn is_due(&self, communicator: &Communicator, signature: Signature) -> bool {
        let operation = signature.operation;
        self.operation.map_or(operation.is_collective(), |own| own == operation)
            && communicator.next_number(signature) == self.number
            && Recorder::get()
                .is_some_and(|recorder| recorder.world_rank(communicator) == self.rank)
    }
}

fn all() -> &'static [Fault] {
    static ALL: OnceLock<Vec<Fault>> = OnceLock::new();
    ALL.get_or_init(|| {
        let text = variable(variables::FAULTS).map(|text| text.to_string_lossy().into_owned());
        text.unwrap_or_default().leak().split(';').filter_map(Fault::parse).collect()
    })
}

/// A fault fires once in each test, so that a program can recover on a new communicator.
fn claim(index: usize, communicator: &Communicator) -> bool {
    let is_first =
        File::create_new(communicator.notes.path.with_file_name(format!("{FAULT_PREFIX}{index}")))
            .is_ok();
    is_first
        && path(variables::FIRED)
            .is_some_and(|dir| File::create(dir.join(index.to_string())).is_ok())
}

/// Fires the faults that are due before this call. Returns an error that replaces the call.
pub fn inject(
    communicator: &'static Communicator,
    signature: Signature,
    stream: usize,
) -> Option<c_int> {
    for (index, fault) in all().iter().enumerate() {
        if !fault.is_due(communicator, signature) || !claim(index, communicator) {
            continue;
        }
        let _ =
            std::io::stderr().write_all(format!("[harness] injected {}\n", fault.text).as_bytes());
        match fault.kind {
            FaultKind::Delay => std::thread::sleep(fault.delay),
            FaultKind::Hang => loop {
                std::thread::sleep(Duration::from_secs(3600));
            },
            FaultKind::Kill => {
                calls::begin(communicator, signature, stream);
                raise(SIGKILL);
            }
            FaultKind::Error => {
                calls::begin(communicator, signature, stream).refuse();
                communicator.note_error(SYSTEM_ERROR);
                return Some(SYSTEM_ERROR);
            }
        }
    }
    None
}

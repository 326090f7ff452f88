//! The stacks and states of a hung test's processes, gathered before they are killed.

mod native;
mod on_timeout;
pub mod python;
mod subject;
mod tool;

use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use indexmap::IndexMap;

pub use native::Debugger;
pub use on_timeout::TimeoutCommand;
pub use subject::Subject;

use crate::supervisor::cancel;
use subject::names;
use tool::capped;

const PYTHON_TIMEOUT: Duration = Duration::from_secs(3);

/// `python_file` is the file to which Python processes write their stacks. Returns what the debugger
/// and the suite's command print, and then Python's stacks with a line for each process.
pub fn gather(
    subjects: &[Subject],
    python_file: &Path,
    own: Option<&TimeoutCommand>,
) -> [String; 2] {
    let (mut dumps, mut locations, started) =
        (IndexMap::<_, Vec<_>>::new(), String::new(), Instant::now());
    let mut native = Vec::new();
    for subject in subjects {
        let dump = (started.elapsed() < PYTHON_TIMEOUT)
            .then(|| python::ask(subject.process, python_file))
            .flatten();
        let _ = match dump.as_deref().and_then(python::innermost_frame) {
            Some(frame) => writeln!(locations, "{subject}: {frame}"),
            None => writeln!(locations, "{subject}"),
        };
        if !subject.process.is_dead()
            && !subject.is_wrapper()
            && (dump.is_none() || !subject.ranks.is_empty())
        {
            native.push(subject);
        }
        dump.into_iter().for_each(|dump| dumps.entry(dump).or_default().push(subject));
    }
    let python = capped(
        dumps.iter().map(|(dump, own)| format!("Python stacks of {}:\n{dump}\n\n", names(own))),
    );
    let mut text = String::new();
    native.sort_by_key(|subject| subject.ranks.is_empty());
    // A cancelled run must end within seconds.
    if cancel::reason().is_none() {
        text += &Debugger::find()
            .map(|debugger| native::stacks(&debugger, &native))
            .unwrap_or_default();
        text += &own.map(|own| own.output(subjects)).unwrap_or_default();
    }
    [text, format!("{python}Where each process was:\n{locations}")]
}

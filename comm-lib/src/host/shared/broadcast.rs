//! Broadcast. The root writes each chunk to shared memory once and all others read it there,
//! while the root goes on to write the next.

use super::STEP_BYTES;
use super::steps::Steps;
use crate::Result;
use crate::host::copy;

pub(super) async unsafe fn run(steps: &mut Steps<'_>, root: usize) -> Result<()> {
    let call = steps.call;
    for chunk in call.pieces(STEP_BYTES) {
        // SAFETY: the parent module's condition.
        unsafe {
            let own = (steps.rank == root).then(|| call.send.add(chunk.start));
            if let Some(own) = own {
                copy(own, steps.outbox(chunk.len()), chunk.len());
            }
            steps.step(chunk.len()).await?;
            copy(own.unwrap_or(steps.inbox(root)), call.recv.add(chunk.start), chunk.len());
        }
    }
    Ok(())
}

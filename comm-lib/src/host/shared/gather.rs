//! All-gather, and gather, in which only the root keeps the result. Each rank writes its block
//! to shared memory once, and a rank that keeps the result reads the `n - 1` others.

use super::STEP_BYTES;
use super::steps::Steps;
use crate::Result;
use crate::host::copy;

pub(super) async unsafe fn run(steps: &mut Steps<'_>, keep: bool) -> Result<()> {
    let call = steps.call;
    for chunk in call.pieces(STEP_BYTES) {
        // SAFETY: the parent module's condition.
        unsafe {
            let own = call.send.add(chunk.start);
            copy(own, steps.outbox(chunk.len()), chunk.len());
            steps.step(chunk.len()).await?;
            for rank in (0..steps.size).filter(|_| keep) {
                let from = if rank == steps.rank { own } else { steps.inbox(rank) };
                copy(from, call.recv.add(rank * call.bytes() + chunk.start), chunk.len());
            }
        }
    }
    Ok(())
}

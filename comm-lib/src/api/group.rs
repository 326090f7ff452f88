use cudarc::driver::SyncOnDrop;

use super::raw::{CheckedCall, Target};
use crate::{Communicator, Result, gpu, host};

/// Calls that make progress together, on one communicator or several.
///
/// A rank that both sends and receives needs a group, or two ranks may each wait for the other
/// to receive. So does a thread that drives several ranks.
///
/// ```
/// use comm_lib::{Backend, Collectives, Communicator, Config, Group};
///
/// let ranks = Communicator::join_all(&vec![Config::new(Backend::Host); 2])?;
/// let mut received = [0; 2];
/// let mut group = Group::new();
/// group.on(&ranks[1]).recv(&mut received, 0)?;
/// group.on(&ranks[0]).send(&[7, 8], 1)?;
/// group.run()?;
/// assert_eq!(received, [7, 8]);
/// # Ok::<(), comm_lib::Error>(())
/// ```
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    on_host: Vec<(&'a host::Engine, host::HostCall<'a>)>,
    on_gpu: Vec<(&'a gpu::Engine, Vec<gpu::StreamCall>)>,
    guards: Vec<SyncOnDrop<'a>>,
}

/// A communicator whose [`Collectives`](crate::Collectives) are added to a [`Group`].
pub struct GroupedComm<'group, 'a> {
    group: &'group mut Group<'a>,
    comm: &'a Communicator,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next call on `comm` to this group. Its buffers stay borrowed until the group ends.
    pub fn on<'group>(&'group mut self, comm: &'a Communicator) -> GroupedComm<'group, 'a> {
        GroupedComm { group: self, comm }
    }

    /// Queues the GPU calls, and runs the host calls to their ends. One communicator's failure
    /// does not keep another's calls from running.
    pub fn run(self) -> Result<()> {
        gpu::launch_group(&self.on_gpu).and(host::run_group(self.on_host))
    }
}

impl<'a> Target<'a> for GroupedComm<'_, 'a> {
    fn communicator(&self) -> &Communicator {
        self.comm
    }

    fn accept(self, call: CheckedCall<'a>, guards: [Option<SyncOnDrop<'a>>; 2]) -> Result<()> {
        let Self { group, comm } = self;
        group.guards.extend(guards.into_iter().flatten());
        match call {
            CheckedCall::Empty => {}
            CheckedCall::Host(call) => group.on_host.push((&comm.host, call)),
            CheckedCall::Gpu(call) => {
                let engine = comm.gpu_engine();
                for (other, calls) in
                    group.on_gpu.iter().filter(|(other, _)| !std::ptr::eq(*other, engine))
                {
                    engine.check_can_run_beside(&call, other, calls)?;
                }
                match group.on_gpu.iter_mut().find(|(other, _)| std::ptr::eq(*other, engine)) {
                    Some((_, calls)) => calls.push(call),
                    None => group.on_gpu.push((engine, vec![call])),
                }
            }
        }
        Ok(())
    }
}

//! What lets the host's algorithms run on GPU memory: buffers that the CPU cannot touch, and a
//! device that copies and reduces them.

use std::ops::Range;
use std::time::Instant;

use smallvec::SmallVec;

use super::task::Task;
use crate::os::memory::{Input, Output};
use crate::{Call, Error, ErrorKind, Result};

/// The most sources of a [`Job`] on a device.
pub(crate) const MAX_SOURCES: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Buffer<'a> {
    Input(Input<'a>),
    /// A device can use it too if it is a part of [`Device::scratch`].
    Host(Output<'a>),
    Gpu {
        address: u64,
        len: usize,
    },
}

impl<'a> Buffer<'a> {
    pub fn len(self) -> usize {
        match self {
            Self::Gpu { len, .. } => len,
            _ => self.input().len(),
        }
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Input(input) => Self::Input(input.slice(range)),
            Self::Host(output) => Self::Host(output.slice(range)),
            Self::Gpu { address, len } => {
                assert!(range.start <= range.end && range.end <= len);
                Self::Gpu { address: address + range.start as u64, len: range.len() }
            }
        }
    }

    /// Number `index` of the equal blocks that the buffer consists of.
    pub fn block(self, index: usize, block_len: usize) -> Self {
        self.slice(index * block_len..(index + 1) * block_len)
    }

    pub fn is_on_host(self) -> bool {
        !matches!(self, Self::Gpu { .. })
    }

    pub fn input(self) -> Input<'a> {
        match self {
            Self::Input(input) => input,
            _ => self.output().input(),
        }
    }

    pub fn output(self) -> Output<'a> {
        let Self::Host(output) = self else { unreachable!("not writable host memory") };
        output
    }
}

/// For an average: the first source and the others are multiplied by `terms`, and their sum is
/// divided by `count` times `unit`.
#[derive(Clone, Copy)]
pub(crate) struct Weights {
    pub terms: [f64; 2],
    pub count: usize,
    pub unit: f64,
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Copy,
    /// By the call's factor.
    Multiply,
    /// With the call's reduction, in the order of the sources.
    Reduce(Weights),
}

/// All its buffers have one length. A target may be one of the sources.
pub(crate) struct Job<'a> {
    pub action: Action,
    pub sources: SmallVec<[Buffer<'a>; 2]>,
    /// At most three.
    pub targets: SmallVec<[Buffer<'a>; 3]>,
}

impl<'a> Job<'a> {
    pub fn copy(from: Buffer<'a>, to: Buffer<'a>) -> Self {
        Self {
            action: Action::Copy,
            sources: smallvec::smallvec![from],
            targets: smallvec::smallvec![to],
        }
    }
}

/// Stands for some jobs that a device has been given: the last command in each of its queues.
pub(crate) type Ticket = SmallVec<[(usize, u64); 4]>;

/// A GPU whose kernel is running for one call, or for one group of sends and receives.
pub(crate) trait Device: Sync {
    /// The collective.
    fn call(&self) -> Call;
    /// Host memory that both the device and the network can use.
    fn scratch(&self) -> Output<'_>;
    /// GPU memory in which a member of this rank's group publishes its part of a lane's step.
    fn outbox(&self, member: usize, lane: usize, step: u64) -> Buffer<'_>;
    /// The slots in the receiver's GPU memory for messages between two members of this rank's group.
    fn ring(&self, sender: usize, receiver: usize) -> Buffer<'_>;
    /// How many threads may run a collective's lanes.
    fn threads(&self) -> usize;

    /// The jobs may run in any order, and at the same time.
    fn start(&self, jobs: &[Job]) -> Result<Ticket>;
    fn is_done(&self, ticket: &Ticket) -> bool;
}

impl Task<'_> {
    /// Jobs wait for no peer, so only the end of the communicator or a timeout stops this.
    pub async fn until_done(&self, device: &dyn Device, ticket: &Ticket) -> Result<()> {
        let started = Instant::now();
        while !device.is_done(ticket) {
            self.comm.check()?;
            if started.elapsed() > self.comm.timeout() {
                let message =
                    format!("the GPU did not move a piece within {:?}", self.comm.timeout());
                return Err(self.comm.fail(Error::new(ErrorKind::Gpu, message)));
            }
            futures_lite::future::yield_now().await;
        }
        self.backoff.reset();
        Ok(())
    }
}

//! Queues calls on their streams, in batches of a bounded number of launches.

use std::sync::atomic::Ordering;

use super::stream::{Stream, StreamCall};
use super::{Engine, Route, deferred_free};
use crate::Result;

/// The driver queues about 1,000 launches, and then blocks the caller without watching for a failed
/// peer. Above this many, the engine waits for the queue itself before it adds another batch.
const MAX_QUEUED_LAUNCHES: usize = 640;

/// How far an engine has come with its calls of a group.
#[derive(Clone, Copy, Default)]
struct Cursor {
    call: usize,
    batch: usize,
    /// An upper bound on the group's launches that are still in the driver's queue.
    queued: usize,
}

/// What one batch of a collective has put on its stream.
pub(super) struct Batch {
    /// An upper bound.
    pub launches: usize,
    pub is_last: bool,
}

/// Queues each engine's calls, also after another engine's error, and returns the first error.
///
/// The ranks of one communicator alternate. Otherwise one rank's launches would fill the driver's
/// queue while they wait for the next rank's.
pub(crate) fn launch_group(work: &[(&Engine, Vec<StreamCall>)]) -> Result<()> {
    let (mut outcome, mut left) = (Ok(()), Vec::from_iter(work));
    while let Some(hash) = left.first().map(|(engine, _)| engine.comm.rank_table.comm_hash) {
        let ranks = left.extract_if(.., |(engine, _)| engine.comm.rank_table.comm_hash == hash);
        let mut ranks: Vec<_> = ranks.map(|rank| (rank, Cursor::default())).collect();
        while !ranks.is_empty() {
            ranks.retain_mut(|((engine, calls), cursor)| {
                engine.launch_batch(calls, cursor).unwrap_or_else(|error| {
                    outcome = outcome.clone().and(Err(error));
                    false
                })
            });
        }
    }
    outcome
}

fn is_send_or_recv(call: &StreamCall) -> bool {
    call.operation.peer().is_some()
}

impl Engine {
    /// Queues the collectives in their order, and then the sends and receives together.
    pub fn launch(&self, calls: &[StreamCall]) -> Result<()> {
        let mut cursor = Cursor::default();
        while self.launch_batch(calls, &mut cursor)? {}
        Ok(())
    }

    /// Returns whether another batch is left.
    fn launch_batch(&self, calls: &[StreamCall], cursor: &mut Cursor) -> Result<bool> {
        self.check()?;
        deferred_free::unmap_in_call();
        if self.is_before_first_call.load(Ordering::Relaxed) {
            calls.first().map_or(Ok(()), |call| self.await_earlier_work(call))?;
        }
        if cursor.queued > MAX_QUEUED_LAUNCHES {
            cursor.queued = 0;
            self.wait_for_queued_work()?;
        }
        let launched =
            match (cursor.call..calls.len()).find(|index| !is_send_or_recv(&calls[*index])) {
                None => self.launch_send_recv(calls).map(|()| false),
                Some(call) => self.launch_collective(&calls[call], cursor.batch).map(|batch| {
                    let queued = cursor.queued + batch.launches;
                    *cursor = match batch.is_last {
                        true => Cursor { call: call + 1, batch: 0, queued },
                        false => Cursor { call, batch: cursor.batch + 1, queued },
                    };
                    cursor.call < calls.len() || calls.iter().any(is_send_or_recv)
                }),
            };
        // The peers' kernels are waiting for one that will not come.
        launched.map_err(|error| self.comm.fail(error))
    }

    /// A fault in that work is the caller's and not the communicator's, so the rank only leaves.
    #[cold]
    fn await_earlier_work(&self, call: &StreamCall) -> Result<()> {
        self.is_before_first_call.store(false, Ordering::Relaxed);
        let waited = self.gpu.enter().and_then(|context| {
            self.order().await_work_on(&Stream::new(call.raw_stream(), &context), self.first_wait)
        });
        waited.inspect_err(|_| self.comm.leave())
    }

    fn launch_collective(&self, call: &StreamCall, batch: usize) -> Result<Batch> {
        let (context, mut order) = (self.gpu.enter()?, self.order());
        let stream = Stream::new(call.raw_stream(), &context);
        order.enqueue(&stream, |graph| {
            if batch == 0 {
                stream.record_launch_event(call)?;
            }
            let batch = match &self.route {
                Route::P2p(p2p) => p2p.launch_collective(&stream, call, graph, batch)?,
                Route::Proxy(proxy) => proxy
                    .launch(&stream, vec![*call], graph)
                    .map(|()| Batch { launches: 1, is_last: true })?,
            };
            Ok(if graph.is_some() { Batch { launches: 0, ..batch } } else { batch })
        })
    }

    /// They all run on the first one's stream, between a join and a fork of the other streams.
    fn launch_send_recv(&self, calls: &[StreamCall]) -> Result<()> {
        let mut messages: Vec<_> = calls.iter().copied().filter(is_send_or_recv).collect();
        let Some(&first) = messages.first() else { return Ok(()) };
        let (context, mut order) = (self.gpu.enter()?, self.order());
        let stream_of = |call: &StreamCall| Stream::new(call.raw_stream(), &context);
        messages.sort_by_key(|call| call.operation.queue());
        let mut others: Vec<_> =
            messages.iter().filter(|call| call.stream != first.stream).copied().collect();
        others.sort_by_key(|call| call.stream);
        others.dedup_by_key(|call| call.stream);
        let stream = stream_of(&first);
        others.iter().try_for_each(|other| order.follow(&stream, &stream_of(other)))?;
        order.enqueue(&stream, |graph| match &self.route {
            Route::P2p(p2p) => p2p.launch_send_recv(&stream, &messages, graph),
            Route::Proxy(proxy) => proxy.launch(&stream, messages, graph),
        })?;
        others.iter().try_for_each(|other| order.follow(&stream_of(other), &stream))
    }
}

//! Work that is queued behind a failed call does not run on its output.

use std::time::Duration;

use comm_lib::{Collectives, Communicator, ErrorKind, ReduceOp};

use crate::support::memory::{capture, download, new_stream, upload};
use crate::support::{Route, kill_this_process, wait_for_error};

/// Each kind of call is on a communicator of its own, and needs the last rank, which dies or
/// leaves.
fn work_stays_behind_failed_calls(parent: &Communicator, is_killed: bool) {
    const KINDS: [&str; 4] = ["short", "long", "receive", "graph"];
    let (last, reader) = (parent.size() - 1, new_stream());
    let mut cases = KINDS.map(|kind| {
        let (comm, stream) = (parent.split(Some(0), 0).unwrap().unwrap(), new_stream());
        let buffer = upload(&stream, &vec![1u32; if kind == "long" { 1 << 20 } else { 10 }]);
        let mut canary = upload(&stream, &[1u32; 100]);
        // This loads the kernel, which could otherwise wait for the held one.
        stream.memset_zeros(&mut canary.slice_mut(1..)).unwrap();
        stream.synchronize().unwrap();
        (kind, comm, stream, buffer, canary)
    });
    parent.barrier().unwrap();
    if parent.rank() == last {
        std::thread::sleep(Duration::from_millis(500));
        return if is_killed {
            kill_this_process()
        };
    }
    for (kind, comm, stream, buffer, canary) in &mut cases {
        let mut sum = || comm.on(stream).all_reduce_in_place(buffer, ReduceOp::Sum).unwrap();
        let graph = (*kind == "graph").then(|| capture(stream, &mut sum));
        match *kind {
            "graph" => graph.as_ref().unwrap().launch().unwrap(),
            "receive" => comm.on(stream).recv(buffer, last).unwrap(),
            _ => sum(),
        }
        stream.memset_zeros(canary).unwrap();
        assert!(
            wait_for_error(comm).contains(&format!("rank {last} ")),
            "{kind}: {}",
            wait_for_error(comm)
        );
        std::thread::sleep(Duration::from_millis(400));
        assert_eq!(download(&reader, canary)[0], 1, "the work behind the {kind} call has run");
        assert_eq!(comm.on(stream).synchronize().unwrap_err().kind(), ErrorKind::Remote);
        assert_eq!(comm.finish().unwrap_err().kind(), ErrorKind::Remote);
        comm.revoke();
        assert_eq!(download(stream, canary)[0], 0);
    }
}

crate::on_every_route!(cuda_work_stays_behind_a_failed_call, |route: Route| {
    let is_killed = route.has_processes();
    let killed =
        route.run_allowing_failures(3, |comm| work_stays_behind_failed_calls(comm, is_killed));
    assert_eq!(killed.len(), usize::from(is_killed), "{killed:?}");
});

/// The call needs more launches than the driver queues, and the first of them holds the stream.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_very_long_call_returns_its_peers_death() {
    let killed = Route::Processes.run_allowing_failures(2, |comm| {
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_secs(2));
            kill_this_process();
        }
        let stream = new_stream();
        let mut buffer = stream.alloc_zeros::<u8>(6 << 30).unwrap();
        let error = comm.on(&stream).all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap_err();
        assert!(error.to_string().starts_with("rank 1 died"), "{error}");
        comm.revoke();
    });
    assert_eq!(killed.len(), 1, "{killed:?}");
}

//! The order of graphs and eager calls, and graphs whose communicator has been destroyed.

use comm_lib::{Collectives, Communicator, Group, PreMulSum, ReduceOp};

use crate::support::Route;
use crate::support::memory::{capture, download, new_stream, upload};
use crate::support::reference::Data;

/// Long enough for the Simple protocol.
const COUNT: usize = 300_000;

/// Two graphs and eager calls, each on a stream of its own, feed one another. Only the library
/// orders them. A sum with the factors 1 and 2 triples equal inputs, and never wraps to 0.
fn graphs_and_eager_calls_alternate(comm: &Communicator) {
    const ROUNDS: u32 = 1000;
    let (peer, triple) = (1 - comm.rank(), PreMulSum(1 + comm.rank() as u32));
    let (streams, initial) =
        ([(); 3].map(|()| new_stream()), Data { seed: 3, ranks: 1 }.of::<u32>(0, 0..COUNT));
    let [mut first, mut second, mut third] =
        streams.each_ref().map(|stream| upload(stream, &initial));
    let summing = capture(&streams[0], || {
        comm.on(&streams[0]).all_reduce(&first, &mut second, triple).unwrap()
    });
    let swapping = capture(&streams[1], || {
        let mut group = Group::new();
        group.on(comm).on(&streams[1]).send(&second, peer).unwrap();
        group.on(comm).on(&streams[1]).recv(&mut third, peer).unwrap();
        group.run().unwrap();
        comm.on(&streams[1]).all_reduce_in_place(&mut third.slice_mut(..100), triple).unwrap();
    });
    comm.barrier().unwrap();
    for _ in 0..ROUNDS {
        summing.launch().unwrap();
        swapping.launch().unwrap();
        comm.on(&streams[2]).all_reduce(&third, &mut first, triple).unwrap();
    }
    comm.on(&streams[2]).synchronize().unwrap();
    comm.barrier().unwrap();
    for (index, value) in download(&streams[2], &first).into_iter().enumerate() {
        let sums = ROUNDS * if index < 100 { 3 } else { 2 };
        assert_eq!(value, initial[index].wrapping_mul(3u32.wrapping_pow(sums)), "element {index}");
    }
}

crate::on_every_route!(cuda_graphs_and_eager_calls_keep_their_order, |route: Route| route
    .run(2, graphs_and_eager_calls_alternate));

/// Rank 0 drops the communicator while its launch waits for rank 1, and both launch again later.
fn graphs_outlive_their_communicator(parent: &Communicator) {
    let (comm, stream) = (parent.split(Some(0), 0).unwrap().unwrap(), new_stream());
    let mut buffer = upload(&stream, &vec![1u32; COUNT]);
    let graph = capture(&stream, || {
        comm.on(&stream).all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap()
    });
    parent.barrier().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(500 * comm.rank() as u64));
    graph.launch().unwrap();
    drop(comm);
    // An init runs the deferred frees, and then allocates memory that they may have freed.
    let other = parent.split(Some(0), 0).unwrap().unwrap();
    graph.launch().unwrap();
    assert!(download(&stream, &buffer) == vec![4; COUNT]);
    other.barrier().unwrap();
}

crate::on_every_route!(cuda_graphs_outlive_their_communicator, |route: Route| route
    .run(2, graphs_outlive_their_communicator));

/// Freeing the destroyed communicator's memory would wait for the receive.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_init_does_not_wait_for_a_posted_receive() {
    Route::SpinningProcesses.run(2, |comm| {
        let (destroyed, stream) = (comm.split(Some(0), 0).unwrap(), new_stream());
        let mut buffer = upload(&stream, &[comm.rank() as u32]);
        if comm.rank() == 0 {
            comm.on(&stream).recv(&mut buffer, 1).unwrap();
        }
        drop(destroyed);
        let _created = comm.split(Some(0), 0).unwrap();
        if comm.rank() == 1 {
            comm.on(&stream).send(&buffer, 0).unwrap();
        }
        comm.on(&stream).synchronize().unwrap();
        assert_eq!(download(&stream, &buffer), [1]);
    });
}

//! The one test body for every back end and transport: each operation, type and reduction against a
//! reference, on seeded data, with guards around the buffers.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use comm_lib::Operation::*;
use comm_lib::float8::{F8E4M3, F8E5M2};
use comm_lib::{
    Call, Collectives, Communicator, Factor, Operation, ReduceOp, Registration, Result,
};

use super::memory::Memory;
use super::reference::{Data, Sample};
use crate::for_each_type;

const GUARD: usize = 256;
const POISON: u8 = 0x5a;

/// Block sizes on both sides of each threshold for the protocol, algorithm or number of steps.
pub const SIZES: &[usize] = &[0, 4, 48, 52, 124, 1000, 4100, 16_392, 70_004, 262_144, 600_012];

#[derive(Clone, Copy, Debug, PartialEq)]
enum PreMul {
    No,
    ByValue,
    ByAddress,
}

/// `Send` stands for a group that sends a block to every rank and receives one from each.
#[derive(Clone, Copy, Debug)]
struct Case {
    operation: Operation,
    pre_mul: PreMul,
    count: usize,
    in_place: bool,
    /// How many elements the input and the output lie past an aligned address.
    misalignments: [usize; 2],
    seed: u64,
}

pub struct Conformance<'a> {
    memory: Memory<'a>,
    /// Whether partial results are rounded at each hop.
    rounds_at_each_hop: bool,
    /// Whether each case is captured once, and replayed on two sets of data.
    pub in_graphs: bool,
    /// Whether each rank registers both buffers of a case, neither, one, or parts of them.
    pub registers_at_random: bool,
    /// The same on every rank.
    random: fastrand::Rng,
}

impl<'a> Conformance<'a> {
    pub fn new(comm: &'a Communicator, longest_block: usize) -> Self {
        Self::on(Memory::new(comm, Self::memory_bytes(comm, longest_block)))
    }

    pub fn memory_bytes(comm: &Communicator, longest_block: usize) -> usize {
        2 * comm.size() * longest_block + 8 * GUARD
    }

    pub fn on(memory: Memory<'a>) -> Self {
        let size = memory.comm.size();
        Self {
            memory,
            registers_at_random: false,
            rounds_at_each_hop: false,
            in_graphs: false,
            random: fastrand::Rng::with_seed(size as u64),
        }
    }

    /// For ranks that may use the ring or the tree, which round partial results at each hop.
    pub fn with_hop_rounding(comm: &'a Communicator, longest_block: usize) -> Self {
        Self { rounds_at_each_hop: true, ..Self::new(comm, longest_block) }
    }

    pub fn everything(&mut self) {
        self.every_operation_at(SIZES);
        self.every_type_and_reduction(&[131, 9001]);
        self.every_pair_of_8_bit_floats();
    }

    pub fn every_operation_at(&mut self, sizes: &[usize]) {
        for &bytes in sizes {
            for in_place in [false, true] {
                for operation in self.reductions(ReduceOp::Sum) {
                    self.check_random::<f32>(operation, PreMul::No, bytes / 4, in_place);
                }
                for operation in self.copies() {
                    // Odd lengths give each block another alignment.
                    let count = bytes.saturating_sub(self.random.usize(..2) * 3);
                    self.check_random::<u8>(operation, PreMul::No, count, in_place);
                }
            }
        }
    }

    pub fn every_type_and_reduction(&mut self, counts: &[usize]) {
        fn one_type<T: Sample>(test: &mut Conformance, count: usize) {
            let plain = ReduceOp::ALL.iter().map(|op| (*op, PreMul::No));
            for (op, pre_mul) in
                plain.chain([PreMul::ByValue, PreMul::ByAddress].map(|by| (ReduceOp::Sum, by)))
            {
                for operation in test.reductions(op) {
                    let in_place = test.random.bool();
                    test.check_random::<T>(operation, pre_mul, count, in_place);
                }
            }
            for operation in test.copies() {
                test.check_random::<T>(operation, PreMul::No, count, false);
            }
        }
        for &count in counts {
            for_each_type!(one_type(self, count));
        }
    }

    /// One case of a random kind, with a block of up to `longest` bytes. A wrong result panics.
    pub fn any_case(&mut self, longest: usize) -> Result<()> {
        let op = ReduceOp::ALL[self.random.usize(..ReduceOp::ALL.len())];
        let operations = [&self.reductions(op)[..], &self.copies()].concat();
        let (operation, in_place) =
            (operations[self.random.usize(..operations.len())], self.random.bool());
        let count = self.random.usize(..longest / 4) >> self.random.usize(..16);
        let case = self.random_case(operation, PreMul::No, count, in_place);
        self.check::<u32>(case)
    }

    /// The first two ranks hold every pair of values, and the result must be the nearest value.
    pub fn every_pair_of_8_bit_floats(&mut self) {
        fn one_type<T: Sample + Into<f64>>(
            memory: &mut Memory,
            op: ReduceOp,
            rounds_at_each_hop: bool,
        ) {
            let value = |bits: u8| bytemuck::cast::<u8, T>(bits).into();
            let finite: Vec<_> = (0..128).filter(|bits| value(*bits).is_finite()).collect();
            let (neutral, combine): (f64, fn(f64, f64) -> f64) =
                if op == ReduceOp::Sum { (0.0, |a, b| a + b) } else { (1.0, |a, b| a * b) };
            let neutral = *finite.iter().find(|bits| value(**bits) == neutral).unwrap();
            let input =
                |rank: usize, pair: u16| pair.to_le_bytes().get(rank).copied().unwrap_or(neutral);
            let (rank, buffer) = (memory.comm.rank(), memory.at(0));
            memory.write(0, &(0..=u16::MAX).map(|pair| input(rank, pair)).collect::<Vec<_>>());
            let call = Call::new(AllReduce { op }, buffer, buffer, 1 << 16, T::TYPE);
            memory.between_barriers(|| memory.queue(&[call])).unwrap();
            for (pair, result) in
                (0..=u16::MAX).zip(memory.read(0..1 << 16)).skip(rank).step_by(memory.comm.size())
            {
                let exact = combine(value(input(0, pair)), value(input(1, pair)));
                let above = finite
                    .partition_point(|bits| value(*bits) < exact.abs())
                    .clamp(1, finite.len() - 1);
                let (low, high) = (value(above as u8 - 1), value(above as u8));
                let goes_up = exact.abs() > low.midpoint(high)
                    || exact.abs() == low.midpoint(high) && above % 2 == 0;
                let nearest = if goes_up { high } else { low }.copysign(exact);
                let is_right =
                    if exact.is_nan() { value(result).is_nan() } else { value(result) == nearest };
                // An infinity saturates at its first hop.
                let is_right = is_right
                    || rounds_at_each_hop
                        && [0, 1].iter().any(|rank| value(input(*rank, pair)).is_infinite());
                assert!(
                    is_right,
                    "{op} of {} {pair:#06x} is {}, not {exact}",
                    T::TYPE,
                    value(result)
                );
            }
        }
        if self.memory.comm.size() > 1 {
            for op in [ReduceOp::Sum, ReduceOp::Prod] {
                for_each_type!(one_type(&mut self.memory, op, self.rounds_at_each_hop): F8E4M3, F8E5M2);
            }
        }
    }

    fn reductions(&mut self, op: ReduceOp) -> [Operation; 3] {
        [AllReduce { op }, Reduce { op, root: self.root() }, ReduceScatter { op }]
    }

    fn copies(&mut self) -> [Operation; 6] {
        let root = self.root();
        [
            Broadcast { root },
            AllGather,
            AllToAll,
            Gather { root },
            Scatter { root },
            Send { peer: 0 },
        ]
    }

    fn root(&mut self) -> usize {
        self.random.usize(..self.memory.comm.size())
    }

    fn check_random<T: Sample>(
        &mut self,
        operation: Operation,
        pre_mul: PreMul,
        count: usize,
        in_place: bool,
    ) {
        let case = self.random_case(operation, pre_mul, count, in_place);
        self.check::<T>(case).unwrap_or_else(|error| panic!("{error}: {} {case:?}", T::TYPE));
    }

    fn random_case(
        &mut self,
        operation: Operation,
        pre_mul: PreMul,
        count: usize,
        in_place: bool,
    ) -> Case {
        let (rank, random) = (self.memory.comm.rank(), &mut self.random);
        let misalignments =
            [[0, 0], [0, 0], [1, 1], [0, 1], [rank % 7, rank % 7]][random.usize(..5)];
        let seed = random.u64(..1 << 40);
        let in_place = in_place && !matches!(operation, Send { .. });
        Case { operation, pre_mul, count, in_place, misalignments, seed }
    }

    fn check<T: Sample>(&mut self, case: Case) -> Result<()> {
        let (rank, ranks, block) =
            (self.memory.comm.rank(), self.memory.comm.size(), case.count * size_of::<T>());
        let (blocks_in, blocks_out) = blocks(case.operation, rank, ranks);
        let mut send = GUARD + case.misalignments[0] * size_of::<T>();
        let mut recv = (send + blocks_in * block + GUARD).next_multiple_of(GUARD)
            + case.misalignments[1] * size_of::<T>();
        if case.in_place {
            let own_block = |shorter, longer| if shorter < longer { rank * block } else { 0 };
            (send, recv) =
                (send + own_block(blocks_in, blocks_out), send + own_block(blocks_out, blocks_in));
        }
        let (input, output) = (send..send + blocks_in * block, recv..recv + blocks_out * block);
        let calls = self.calls::<T>(case, send, recv);
        let _registrations = self.register(case, input.clone(), output.clone());
        let graph = self.in_graphs.then(|| self.memory.capture(&calls));

        for seed in case.seed..case.seed + 1 + u64::from(self.in_graphs) {
            let data = Data { seed, ranks };
            let mut image = vec![POISON; input.end.max(output.end) + GUARD];
            image[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&factor::<T>(case, rank)));
            image[input.clone()].copy_from_slice(bytemuck::cast_slice(
                &data.of::<T>(rank, 0..blocks_in * case.count),
            ));
            self.memory.write(0, &image);
            self.memory.between_barriers(|| match &graph {
                Some(graph) => {
                    graph.launch().unwrap();
                    Ok(())
                }
                None => self.memory.queue(&calls),
            })?;

            let after = self.memory.read(0..image.len());
            let result = &after[output.clone()];
            image[output.clone()].copy_from_slice(result);
            assert!(
                image == after,
                "rank {rank} had a write outside its output: {} {case:?}",
                T::TYPE
            );
            self.check_output::<T>(case, data, result)?;
        }
        Ok(())
    }

    fn register(
        &mut self,
        case: Case,
        input: Range<usize>,
        output: Range<usize>,
    ) -> Vec<Registration> {
        let comm = self.memory.comm;
        let choice = fastrand::Rng::with_seed(case.seed + comm.rank() as u64).usize(..10);
        let ranges = match choice {
            _ if !self.registers_at_random => [0..0, 0..0],
            0 => [0..0, 0..0],
            1 => [input, 0..0],
            2 => [input.start + 1..input.end, output],
            3 => [input, output.start..output.end - 1],
            _ => [input, output],
        };
        let register =
            |range: Range<usize>| comm.register(self.memory.at(range.start), range.len()).unwrap();
        ranges.into_iter().filter(|range| !range.is_empty()).map(register).collect()
    }

    fn calls<T: Sample>(&mut self, case: Case, send: usize, recv: usize) -> Vec<Call> {
        let (comm, block) = (self.memory.comm, case.count * size_of::<T>());
        let factor_address = self.memory.at(0);
        let mut call = |operation, index: usize| {
            Call::new(
                operation,
                self.memory.at(send + index * block),
                self.memory.at(recv + index * block),
                case.count,
                T::TYPE,
            )
        };
        let mut value = [0; 8];
        value[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&factor::<T>(case, comm.rank())));
        match (case.operation, case.pre_mul) {
            (Send { .. }, _) => (0..comm.size())
                .flat_map(|peer| [call(Recv { peer }, peer), call(Send { peer }, peer)])
                .collect(),
            (operation, PreMul::No) => vec![call(operation, 0)],
            (operation, PreMul::ByValue) => {
                vec![call(operation, 0).pre_multiplied(Factor::Value(value))]
            }
            (operation, PreMul::ByAddress) => {
                vec![call(operation, 0).pre_multiplied(Factor::At(factor_address))]
            }
        }
    }

    fn check_output<T: Sample>(&self, case: Case, data: Data, output: &[u8]) -> Result<()> {
        let comm = self.memory.comm;
        let (rank, ranks, count) = (comm.rank(), comm.size(), case.count);
        let factors: Vec<T> = (0..ranks).map(|rank| factor(case, rank)).collect();
        let is_all_reduce = matches!(case.operation, AllReduce { .. });
        // All ranks get the same bits, as is checked below, so each checks only a share of them.
        let (first, step) = if is_all_reduce { (rank, ranks) } else { (0, 1) };
        for (index, bytes) in output.chunks(size_of::<T>()).enumerate().skip(first).step_by(step) {
            let location =
                || format!("rank {rank} of {ranks}, element {index}: {} {case:?}", T::TYPE);
            let copied = |from, index| {
                assert!(bytes == bytemuck::bytes_of(&data.at::<T>(from, index)), "{}", location())
            };
            let reduced = |op, index| {
                let input = |from| match case.pre_mul {
                    PreMul::No => data.at::<T>(from, index),
                    _ => data.at::<T>(from, index).times(factors[from]),
                };
                let roundings = if self.rounds_at_each_hop { ranks } else { 1 };
                bytemuck::pod_read_unaligned::<T>(bytes).assert_reduces(
                    (0..ranks).map(input),
                    op,
                    roundings,
                    &location,
                );
            };
            match case.operation {
                AllReduce { op } | Reduce { op, .. } => reduced(op, index),
                ReduceScatter { op } => reduced(op, rank * count + index),
                Broadcast { root } => copied(root, index),
                Scatter { root } => copied(root, rank * count + index),
                AllGather | Gather { .. } => copied(index / count, index % count),
                _ => copied(index / count, rank * count + index % count),
            }
        }
        if is_all_reduce {
            let (mut hasher, mut hashes) = (DefaultHasher::new(), vec![0; ranks]);
            hasher.write(output);
            comm.all_gather(&[hasher.finish()], &mut hashes)?;
            assert!(
                hashes.iter().all(|hash| *hash == hashes[0]),
                "the ranks' bits differ: {} {case:?}",
                T::TYPE
            );
        }
        Ok(())
    }
}

fn factor<T: Sample>(case: Case, rank: usize) -> T {
    Data { seed: !case.seed, ranks: 0 }.at(rank, 0)
}

/// The lengths of the input and the output, in blocks.
fn blocks(operation: Operation, rank: usize, ranks: usize) -> (usize, usize) {
    let at = |root| usize::from(rank == root);
    match operation {
        AllReduce { .. } => (1, 1),
        Reduce { root, .. } => (1, at(root)),
        ReduceScatter { .. } => (ranks, 1),
        Broadcast { root } => (at(root), 1),
        Scatter { root } => (at(root) * ranks, 1),
        AllGather => (1, ranks),
        Gather { root } => (1, at(root) * ranks),
        _ => (ranks, ranks),
    }
}

/// Two ranks move and reduce more than 4 GiB. Marker bytes reveal any offset that wraps.
pub fn beyond_4_gib(comm: &Communicator) {
    const BYTES: usize = (4 << 30) + 4099 * 2;
    const HALF: usize = BYTES / 2;
    let marks = [0, 4097, HALF - 1, HALF, HALF + 4097, (4 << 30) + 1, BYTES - 1];
    let (rank, mut memory) = (comm.rank(), Memory::new(comm, BYTES));
    let mark = |rank: usize, offset: usize| (offset % 101 + 7 * rank + 1) as u8;
    let (whole, own_half) = (memory.at(0), memory.at(rank * HALF));
    let mut check = |operation, send, count, expected: &dyn Fn(usize) -> u8| {
        marks.iter().for_each(|offset| memory.write(*offset, &[mark(rank, *offset)]));
        let call = Call::new(operation, send, whole, count, comm_lib::DataType::Uint8);
        memory.between_barriers(|| memory.queue(&[call])).unwrap();
        for offset in marks {
            assert_eq!(
                memory.read(offset..offset + 1),
                [expected(offset)],
                "{operation:?} at {offset}"
            );
        }
    };
    check(AllReduce { op: ReduceOp::Sum }, whole, BYTES, &|offset| {
        mark(0, offset) + mark(1, offset)
    });
    check(Broadcast { root: 1 }, whole, BYTES, &|offset| mark(1, offset));
    check(AllGather, own_half, HALF, &|offset| mark(offset / HALF, offset));
    check([Send { peer: 1 }, Recv { peer: 0 }][rank], whole, BYTES, &|offset| mark(0, offset));
}

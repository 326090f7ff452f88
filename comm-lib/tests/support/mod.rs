//! Ranks as threads or processes, seeded data, and a float64 reference.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::fmt::Debug;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use comm_lib::half::{bf16, f16};
use comm_lib::{Backend, Communicator, Config, Element, ReduceOp, UniqueId};

pub fn config(backend: Backend) -> Config {
    let mut config = Config::new(backend);
    config.timeout = Duration::from_secs(40);
    config
}

/// Runs `body` as every rank, a thread each. A rank leaves when its body ends.
pub fn on_threads(size: usize, config: &Config, body: impl Fn(&Communicator) + Sync) {
    let ranks = Communicator::join_all(&vec![config.clone(); size]).unwrap();
    std::thread::scope(|scope| {
        for comm in ranks {
            let body = &body;
            scope.spawn(move || body(&comm));
        }
    });
}

/// Runs `body` as every rank, each in a process that runs the current test again.
pub fn on_processes(size: usize, config: &Config, body: impl Fn(&Communicator)) -> Vec<ExitStatus> {
    const SEAT: &str = "COMM_TEST_SEAT";
    // Not 0, which a child that ran no test would give.
    const BODY_PASSED: i32 = 42;
    if let Ok(seat) = std::env::var(SEAT) {
        let bytes: Vec<u8> = seat.split(' ').map(|byte| byte.parse().unwrap()).collect();
        let id = UniqueId::from_bytes(&bytes[1..]).unwrap();
        body(&Communicator::join(&id, bytes[0].into(), size, config).unwrap());
        std::process::exit(BODY_PASSED);
    }
    let id = UniqueId::new().unwrap().to_bytes().map(|byte| byte.to_string()).join(" ");
    let test = std::thread::current().name().expect("a test's thread").to_owned();
    let start = |rank| {
        Command::new(std::env::current_exe().unwrap())
            .args(["--exact", &test, "--include-ignored", "--nocapture", "--quiet"])
            .env(SEAT, format!("{rank} {id}"))
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = (0..size).map(start).collect();
    let statuses = children.into_iter().map(|mut child| child.wait().unwrap());
    statuses.filter(|status| status.code() != Some(BODY_PASSED)).collect()
}

pub fn kill_this_process() -> ! {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        .unwrap();
    unreachable!()
}

pub trait Sample: Element + PartialEq + Debug + Send + Sync {
    fn from_bits(random: u64) -> Self;
    /// Panics unless `self` is the reduction of `inputs`.
    fn assert_reduces(
        self,
        inputs: impl Iterator<Item = Self> + Clone,
        op: ReduceOp,
        place: &dyn Fn() -> String,
    );
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            fn from_bits(random: u64) -> Self {
                random as Self
            }

            fn assert_reduces(self, inputs: impl Iterator<Item = Self> + Clone, op: ReduceOp, place: &dyn Fn() -> String) {
                let sum = inputs.clone().fold(0, Self::wrapping_add);
                let expected = match op {
                    ReduceOp::Sum => sum,
                    ReduceOp::Prod => inputs.fold(1, Self::wrapping_mul),
                    ReduceOp::Max => inputs.max().unwrap(),
                    ReduceOp::Min => inputs.min().unwrap(),
                    _ => sum / inputs.count() as Self,
                };
                assert_eq!(self, expected, "{}", place());
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $wide:ty, $narrow:expr;)*) => {$(
        impl Sample for $type {
            /// From 0.5 to 1.5 in size, so that products stay in range.
            fn from_bits(random: u64) -> Self {
                let size = 0.5 + (random >> 11) as f64 / (1u64 << 53) as f64;
                $narrow(if random % 2 == 0 { size } else { -size })
            }

            fn assert_reduces(self, inputs: impl Iterator<Item = Self> + Clone, op: ReduceOp, place: &dyn Fn() -> String) {
                let inputs = inputs.map(f64::from);
                let (ranks, sum) = (inputs.clone().count() as f64, inputs.clone().sum::<f64>());
                let (expected, scale) = match op {
                    ReduceOp::Sum => (sum, 1.5 * ranks),
                    ReduceOp::Prod => (inputs.clone().product(), inputs.product::<f64>().abs()),
                    ReduceOp::Max => (inputs.fold(f64::MIN, f64::max), 0.0),
                    ReduceOp::Min => (inputs.fold(f64::MAX, f64::min), 0.0),
                    _ => (sum / ranks, 1.5),
                };
                // One rounding to the type, after one in the accumulator for each rank.
                let allowed = expected.abs() * f64::from(Self::EPSILON) / 2.0 + scale * ranks * f64::from(<$wide>::EPSILON);
                let error = (f64::from(self) - expected).abs();
                assert!(error <= allowed, "{}: {self} is not {expected}", place());
            }
        }
    )*};
}

integers!(i8, u8, i32, u32, i64, u64);
floats! {
    f16: f32, f16::from_f64;
    bf16: f32, bf16::from_f64;
    f32: f32, |value| value as f32;
    f64: f64, |value| value;
}

/// Calls a generic function once for each element type.
#[macro_export]
macro_rules! for_each_type {
    ($function:ident $arguments:tt) => {
        $crate::for_each_type!($function $arguments: i8, u8, i32, u32, i64, u64, f32, f64, comm_lib::half::f16, comm_lib::half::bf16)
    };
    ($function:ident $arguments:tt: $($type:ty),*) => {{
        $($function::<$type> $arguments;)*
    }};
}

/// Random data that any rank can work out for any other.
#[derive(Clone, Copy, Debug)]
pub struct Data {
    pub seed: u64,
    pub ranks: usize,
}

impl Data {
    pub fn at<T: Sample>(self, rank: usize, index: usize) -> T {
        let stream = fastrand::Rng::with_seed(self.seed ^ (rank as u64) << 48).u64(..);
        T::from_bits(
            fastrand::Rng::with_seed(
                stream.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)),
            )
            .u64(..),
        )
    }

    pub fn of<T: Sample>(self, rank: usize, range: std::ops::Range<usize>) -> Vec<T> {
        range.map(|index| self.at(rank, index)).collect()
    }

    /// Checks that `result` is the reduction of all ranks' data from `start` on.
    pub fn assert_reduced<T: Sample>(self, result: &[T], start: usize, op: ReduceOp) {
        for (index, value) in (start..).zip(result) {
            let place =
                || format!("{op} of {} x {}, {self:?}, element {index}", result.len(), T::TYPE);
            value.assert_reduces((0..self.ranks).map(|rank| self.at(rank, index)), op, &place);
        }
    }
}

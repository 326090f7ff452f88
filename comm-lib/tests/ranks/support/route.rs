//! The ways in which GPU ranks reach each other.

use std::process::ExitStatus;

use comm_lib::{Backend, Communicator, Config};

use super::{config, configs_on, on_processes, on_threads};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Threads,
    /// Threads with `COMM_DIRECT=0`.
    ThreadsAsProcesses,
    Processes,
    /// Processes without stream waits, which run the same kernels as ranks on separate GPUs.
    SpinningProcesses,
    /// Processes on separate nodes.
    Proxy,
}

impl Route {
    pub fn configs(self, size: usize) -> Vec<Config> {
        let mut config = config(Backend::Cuda);
        config.stream_waits = self != Self::SpinningProcesses;
        config.direct = self != Self::ThreadsAsProcesses;
        configs_on(&if self == Self::Proxy { "abcde" } else { "aaaaa" }[..size], &config)
    }

    /// Returns the exit statuses of the ranks that did not pass.
    pub fn run_allowing_failures(
        self,
        size: usize,
        body: impl Fn(&Communicator) + Sync,
    ) -> Vec<ExitStatus> {
        self.run_with(&self.configs(size), body)
    }

    pub fn has_processes(self) -> bool {
        !matches!(self, Self::Threads | Self::ThreadsAsProcesses)
    }

    /// The same with `configs`, which are changed copies of the route's.
    pub fn run_with(
        self,
        configs: &[Config],
        body: impl Fn(&Communicator) + Sync,
    ) -> Vec<ExitStatus> {
        if self.has_processes() {
            return on_processes(configs, body);
        }
        on_threads(configs.len(), &configs[0], body);
        Vec::new()
    }

    pub fn run(self, size: usize, body: impl Fn(&Communicator) + Sync) {
        assert_eq!(self.run_allowing_failures(size, body), []);
    }
}

/// A module with a GPU test for each route.
#[macro_export]
macro_rules! on_every_route {
    ($name:ident, $body:expr) => {
        mod $name {
            use super::*;
            $crate::on_every_route!(@each $body; threads Threads, threads_as_processes ThreadsAsProcesses, processes Processes, spinning_processes SpinningProcesses, proxy Proxy);
        }
    };
    (@each $body:expr; $($test:ident $route:ident),*) => {$(
        #[test]
        #[ignore = "needs a CUDA GPU"]
        fn $test() {
            let body: fn(Route) = $body;
            body(Route::$route);
        }
    )*};
}

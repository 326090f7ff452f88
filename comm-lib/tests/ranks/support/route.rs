//! The ways in which GPU ranks reach each other.

use std::process::ExitStatus;

use comm_lib::{Backend, Communicator, Config};

use super::{config, configs_on, on_processes, on_threads};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Threads,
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
        configs_on(&if self == Self::Proxy { "abcde" } else { "aaaaa" }[..size], &config)
    }

    /// Returns the exit statuses of the ranks that did not pass.
    pub fn run_allowing_failures(
        self,
        size: usize,
        body: impl Fn(&Communicator) + Sync,
    ) -> Vec<ExitStatus> {
        if self != Self::Threads {
            return on_processes(&self.configs(size), body);
        }
        on_threads(size, &self.configs(size)[0], body);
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
            $crate::on_every_route!(@each $body; threads Threads, processes Processes, spinning_processes SpinningProcesses, proxy Proxy);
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

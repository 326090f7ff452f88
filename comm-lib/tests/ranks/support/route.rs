//! The ways in which GPU ranks reach each other.

use std::process::ExitStatus;

use comm_lib::{Backend, Communicator, Config};

use super::{config, on, on_processes, on_threads};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Threads,
    Processes,
    /// With the kernels and launches of ranks on separate GPUs.
    SpinningProcesses,
    /// Processes on separate machines.
    Host,
}

impl Route {
    pub fn configs(self, size: usize) -> Vec<Config> {
        let mut config = config(Backend::Cuda);
        config.stream_waits = self != Self::SpinningProcesses;
        on(&if self == Self::Host { "abcde" } else { "aaaaa" }[..size], &config)
    }

    /// Returns how the ranks ended that did not pass.
    pub fn run_to_any_end(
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
        assert_eq!(self.run_to_any_end(size, body), []);
    }
}

/// A module with a GPU test for each route.
#[macro_export]
macro_rules! on_every_route {
    ($name:ident, $body:expr) => {
        mod $name {
            use super::*;
            $crate::on_every_route!(@each $body; threads Threads, processes Processes, spinning_processes SpinningProcesses, host Host);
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

//! The ways in which our library can be made to move data, and what each is compared with.

use crate::point::Mode;
use crate::setup::{BufferKind, Setup};

/// Makes threads on one GPU behave as processes on separate GPUs.
const DEPLOYED: &str = "COMM_DIRECT=0";
const UNREGISTERED: &str = "COMM_DIRECT=0 NCCL_GRAPH_REGISTER=0";

/// The variables that choose a route.
pub const VARIABLES: [&str; 2] = ["COMM_DIRECT", "NCCL_GRAPH_REGISTER"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Plain,
    /// Plain buffers that are not registered when a graph captures them.
    Unregistered,
    Windows,
    /// The route that only threads on one GPU can take.
    Threads,
    Processes,
}

impl Route {
    pub const ALL: [Self; 5] =
        [Self::Plain, Self::Unregistered, Self::Windows, Self::Threads, Self::Processes];

    /// The route on which one of our results was measured.
    pub fn of(setting: &str, setup: Setup) -> Self {
        match (setting, setup.buffers) {
            _ if setup.processes => Self::Processes,
            (_, BufferKind::Windows) => Self::Windows,
            (DEPLOYED, _) => Self::Plain,
            (UNREGISTERED, _) => Self::Unregistered,
            _ => Self::Threads,
        }
    }

    /// Our environment variables.
    pub fn setting(self) -> &'static str {
        match self {
            Self::Plain | Self::Windows => DEPLOYED,
            Self::Unregistered => UNREGISTERED,
            Self::Threads | Self::Processes => "",
        }
    }

    /// Our setup, on float32.
    pub fn setup(self) -> Setup {
        let buffers = if self == Self::Windows { BufferKind::Windows } else { BufferKind::Plain };
        Setup { processes: self == Self::Processes, buffers, ..Setup::default() }
    }

    /// Eager calls take the same route whether or not graphs register buffers.
    pub fn has(self, mode: Mode) -> bool {
        self != Self::Unregistered || mode == Mode::Graph
    }

    /// Whether NCCL may use windows too, where they are faster.
    pub fn faces_windows(self) -> bool {
        matches!(self, Self::Windows | Self::Threads)
    }

    /// Whether NCCL's results with this setup count against this route.
    pub fn faces(self, peer: Setup) -> bool {
        peer.processes == (self == Self::Processes)
            && (peer.buffers == BufferKind::Plain || self.faces_windows())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_result_is_traced_to_its_route() {
        for route in Route::ALL {
            assert_eq!(Route::of(route.setting(), route.setup()), route);
        }
    }
}

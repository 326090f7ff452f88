//! A barrier and a max-reduction between ranks that do not use the library under test.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Barrier, Mutex};

use anyhow::{Context, Result};

pub trait RankSync {
    /// The largest of all ranks' times. No rank returns before all have called.
    fn slowest(&self, own: f64) -> Result<f64>;

    fn barrier(&self) -> Result<()> {
        self.slowest(0.0).map(drop)
    }
}

pub struct Threads {
    barrier: Barrier,
    slowest: Mutex<f64>,
}

impl Threads {
    pub fn new(ranks: usize) -> Self {
        Self { barrier: Barrier::new(ranks), slowest: Mutex::new(0.0) }
    }
}

impl RankSync for Threads {
    fn slowest(&self, own: f64) -> Result<f64> {
        let shared = || self.slowest.lock().expect("no rank panics");
        self.barrier.wait();
        *shared() = 0.0;
        self.barrier.wait();
        let mut slowest = shared();
        *slowest = slowest.max(own);
        drop(slowest);
        self.barrier.wait();
        Ok(*shared())
    }

    fn barrier(&self) -> Result<()> {
        self.barrier.wait();
        Ok(())
    }
}

/// Rank 0 has a socket to each of the others.
pub enum Processes {
    Leader(Vec<UnixStream>),
    Follower(UnixStream),
}

impl RankSync for Processes {
    fn slowest(&self, own: f64) -> Result<f64> {
        match self {
            Self::Leader(followers) => {
                let mut slowest = own;
                for follower in followers {
                    slowest = slowest.max(receive(follower)?);
                }
                followers.iter().try_for_each(|follower| send(follower, slowest))?;
                Ok(slowest)
            }
            Self::Follower(leader) => send(leader, own).and_then(|()| receive(leader)),
        }
    }
}

fn send(mut socket: &UnixStream, time: f64) -> Result<()> {
    socket.write_all(&time.to_ne_bytes()).context("another rank has ended")
}

fn receive(mut socket: &UnixStream) -> Result<f64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes).context("another rank has ended")?;
    Ok(f64::from_ne_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_learns_the_slowest_time_of_each_round() {
        let (near, far) = UnixStream::pair().unwrap();
        let (leader, follower) = (Processes::Leader(vec![near]), Processes::Follower(far));
        let threads = Threads::new(2);
        let pairs: [[&(dyn RankSync + Sync); 2]; 2] = [[&leader, &follower], [&threads, &threads]];
        for pair in pairs {
            std::thread::scope(|scope| {
                for (sync, times) in pair.into_iter().zip([[9.0, 1.0], [3.0, 2.0]]) {
                    scope.spawn(move || {
                        assert_eq!(times.map(|own| sync.slowest(own).unwrap()), [9.0, 2.0]);
                    });
                }
            });
        }
    }
}

//! Carries requests and events: over a socket, or through files for a launcher's ranks.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::PathBuf;

use indexmap::IndexMap;
use tempfile::TempDir;

use super::events::{Event, Request};
use crate::supervisor::wire::{self, Inbox};

const REQUESTS_FILE: &str = "requests";
const SEVERAL_PYTESTS: &str =
    "the command starts several pytests; name what starts them as `launcher`";

pub struct Transport {
    medium: Medium,
    /// One for each rank that has connected.
    inboxes: Vec<Inbox>,
}

enum Medium {
    Socket { name: String, listener: UnixListener, stream: Option<UnixStream> },
    Files { dir: TempDir, offsets: IndexMap<PathBuf, u64> },
}

impl Transport {
    pub fn socket() -> io::Result<Self> {
        let name = format!("harness-{:016x}", RandomState::new().hash_one(0));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { medium: Medium::Socket { name, listener, stream: None }, inboxes: Vec::new() })
    }

    pub fn files(dir: TempDir) -> io::Result<Self> {
        File::create(dir.path().join(REQUESTS_FILE))?;
        Ok(Self { medium: Medium::Files { dir, offsets: IndexMap::new() }, inboxes: Vec::new() })
    }

    pub fn address(&self) -> std::ffi::OsString {
        match &self.medium {
            Medium::Socket { name, .. } => format!("@{name}").into(),
            Medium::Files { dir, .. } => dir.path().into(),
        }
    }

    pub fn ranks(&self) -> usize {
        self.inboxes.len()
    }

    /// Readable when data has arrived. `None` for files, which must be polled.
    pub fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.medium {
            Medium::Socket { stream: Some(stream), .. } => Some(stream.as_fd()),
            Medium::Socket { listener, .. } => Some(listener.as_fd()),
            Medium::Files { .. } => None,
        }
    }

    pub fn send(&self, request: &Request) -> io::Result<()> {
        match &self.medium {
            // If the worker is gone, its supervisor says so.
            Medium::Socket { stream, .. } => {
                stream.iter().try_for_each(|stream| wire::send(stream, request)).or(Ok(()))
            }
            Medium::Files { dir, .. } => {
                let path = dir.path().join(REQUESTS_FILE);
                wire::send(File::options().append(true).open(path)?, request)
            }
        }
    }

    /// Reads all that has arrived.
    pub fn fill(&mut self) -> io::Result<()> {
        match &mut self.medium {
            Medium::Socket { listener, stream, .. } => {
                if let Ok((caller, _)) = listener.accept()
                    && is_trusted(&caller)?
                {
                    if !self.inboxes.is_empty() {
                        return Err(io::Error::other(SEVERAL_PYTESTS));
                    }
                    caller.set_nonblocking(true)?;
                    (*stream, self.inboxes) = (Some(caller), vec![Inbox::default()]);
                }
                while let Some(open) = stream {
                    match self.inboxes[0].fill(&*open) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                        Ok(0) | Err(_) => *stream = None,
                        Ok(_) => {}
                    }
                }
            }
            Medium::Files { dir, offsets } => {
                let files = dir.path().read_dir()?.flatten();
                for file in files.filter(|file| file.file_name() != REQUESTS_FILE) {
                    offsets.entry(file.path()).or_default();
                }
                self.inboxes.resize_with(offsets.len(), Inbox::default);
                for ((path, position), inbox) in offsets.iter_mut().zip(&mut self.inboxes) {
                    let mut file = File::open(path)?;
                    file.seek(SeekFrom::Start(*position))?;
                    while let count @ 1.. = inbox.fill(&file)? {
                        *position += count as u64;
                    }
                }
            }
        }
        Ok(())
    }

    /// The next event that has been read, with its rank.
    pub fn take(&mut self) -> io::Result<Option<(usize, Event)>> {
        let mut ranks = self.inboxes.iter_mut().enumerate();
        let next = ranks.find_map(|(rank, inbox)| Some(inbox.take()?.map(|event| (rank, event))));
        Ok(next.transpose()?)
    }
}

/// Any user of the node can connect to an abstract socket.
fn is_trusted(caller: &UnixStream) -> io::Result<bool> {
    let user = rustix::net::sockopt::socket_peercred(caller)?.uid;
    Ok(user == rustix::process::geteuid() || user.is_root())
}

//! A safe face for one reliable endpoint, with its completion queue and address vector.
//!
//! An operation uses only registered memory. Its context and that memory's mapping live until it
//! completes or the endpoint closes. Every call takes `&mut self`, as `FI_THREAD_DOMAIN` requires.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;
use std::sync::Arc;

use super::abi::{self, Fid, Pointer};
use super::library::Library;
use super::provider::Provider;
use crate::log;
use crate::os::memory::{Input, Mapping, Output};

/// No provider's address is longer.
pub const NAME_BYTES: usize = 256;
const COMPLETIONS_PER_READ: usize = 16;

/// A peer in the address vector.
#[derive(Clone, Copy)]
pub struct Peer(u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct OperationId(u64);

/// An operation that has ended. The length counts only for a receive.
pub type Completion = (OperationId, io::Result<usize>);

#[derive(Clone, Copy)]
pub enum Transfer<'a> {
    Send(Input<'a>, Peer),
    Receive(Output<'a>),
}

impl<'a> Transfer<'a> {
    pub fn bytes(self) -> Input<'a> {
        match self {
            Self::Send(bytes, _) => bytes,
            Self::Receive(bytes) => bytes.input(),
        }
    }
}

/// An open object of libfabric, with the layout `T`. Dropping it closes it.
struct Object<T>(NonNull<T>);

impl<T> Object<T> {
    /// # Safety
    /// If `open` succeeds, it has stored a new object with the layout `T`.
    unsafe fn open(
        library: &Library,
        call: &str,
        open: impl FnOnce(*mut *mut Fid) -> c_int,
    ) -> io::Result<Self> {
        let mut fid = null_mut();
        library.check(call, open(&mut fid))?;
        NonNull::new(fid.cast()).map(Self).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn fid(&self) -> *mut Fid {
        self.0.as_ptr().cast()
    }

    fn get(&self) -> &T {
        // SAFETY: the object is open, and its public fields do not change.
        unsafe { self.0.as_ref() }
    }

    fn ops(&self) -> &abi::FidOps {
        // SAFETY: every object starts with a `Fid`, whose table is static.
        unsafe { &*(*self.fid()).ops }
    }

    fn bind<U>(&self, other: &Object<U>, flags: u64) -> c_int {
        // SAFETY: both objects are open, and the provider refuses a pair that it cannot bind.
        unsafe { (self.ops().bind)(self.fid(), other.fid(), flags) }
    }

    fn enable(&self) -> c_int {
        // SAFETY: the object is open, and this command has no argument.
        unsafe { (self.ops().control)(self.fid(), abi::FI_ENABLE, null_mut()) }
    }

    /// Gives the object back if the provider refuses.
    fn close(self) -> Result<(), Self> {
        // SAFETY: the object is open, and is forgotten once it is not.
        if unsafe { (self.ops().close)(self.fid()) } != 0 {
            return Err(self);
        }
        std::mem::forget(self);
        Ok(())
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        let returned = unsafe { (self.ops().close)(self.fid()) };
        if returned != 0 {
            let object = std::any::type_name::<T>();
            log::info!(log::Subsystem::Net, "fi_close returned {returned} for {object}");
        }
    }
}

struct Region {
    mr: Object<abi::Mr>,
    memory: Arc<Mapping>,
}

struct Posted {
    id: OperationId,
    /// The provider writes to it. Unlike a box, an `Rc` may move while others point into it.
    context: Rc<std::cell::UnsafeCell<abi::Context>>,
    region: Rc<Region>,
}

/// The fields are in the order in which they must close.
pub struct Endpoint {
    /// It is `None` only while the endpoint closes.
    ep: Option<Object<abi::Ep>>,
    /// By the address of the context.
    posted: HashMap<usize, Posted>,
    /// By start address, each with the number of its registrations.
    regions: BTreeMap<usize, (Rc<Region>, usize)>,
    cq: Object<abi::Cq>,
    av: Object<abi::Av>,
    domain: Object<abi::Domain>,
    fabric: Object<abi::Fabric>,
    provider: Provider,
    has_wait_fd: bool,
    binds_regions: bool,
    last_key: u64,
    /// By address, since communicators have peers in common.
    peers: HashMap<Vec<u8>, Peer>,
    last_id: u64,
    /// The bits of a tag that the provider matches.
    pub tag_mask: u64,
}

// SAFETY: libfabric's objects belong to no thread, and no clone of an `Rc` leaves this value.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub fn open(provider: Provider) -> io::Result<Self> {
        let (library, info) = (provider.library(), provider.info());
        // SAFETY: `info` comes from fi_getinfo. Each call opens the kind of object that it is
        // taken for, from an open parent, and zero is the default of every attribute.
        let endpoint = unsafe {
            let fabric = Object::<abi::Fabric>::open(library, "fi_fabric", |new| {
                (library.fabric)((*info).fabric_attr, new, null_mut())
            })?;
            let domain = Object::<abi::Domain>::open(library, "fi_domain", |new| {
                ((*fabric.get().ops).domain)(fabric.fid(), info, new, null_mut())
            })?;
            let (ops, attributes) = (&*domain.get().ops, &*(*info).domain_attr);
            let av = Object::open(library, "fi_av_open", |new| {
                // shm refuses a larger vector, and the others grow theirs.
                let (r#type, count) = (attributes.av_type, 256);
                let mut wanted = abi::AvAttr { r#type, count, ..std::mem::zeroed() };
                (ops.av_open)(domain.fid(), &mut wanted, new, null_mut())
            })?;
            let open_cq = |wait_obj| {
                let format = abi::FI_CQ_FORMAT_MSG;
                let mut wanted = abi::CqAttr { format, wait_obj, ..std::mem::zeroed() };
                Object::open(library, "fi_cq_open", |new| {
                    (ops.cq_open)(domain.fid(), &mut wanted, new, null_mut())
                })
            };
            let waitable = open_cq(abi::FI_WAIT_FD);
            let has_wait_fd = waitable.is_ok();
            let cq = waitable.or_else(|_| open_cq(abi::FI_WAIT_NONE))?;
            let ep = Object::open(library, "fi_endpoint", |new| {
                (ops.endpoint)(domain.fid(), info, new, null_mut())
            })?;
            let tag_format = (*(*info).ep_attr).mem_tag_format;
            Self {
                ep: Some(ep),
                posted: HashMap::new(),
                regions: BTreeMap::new(),
                cq,
                av,
                domain,
                fabric,
                has_wait_fd,
                binds_regions: attributes.mr_mode & abi::FI_MR_ENDPOINT != 0,
                provider,
                last_key: 0,
                peers: HashMap::new(),
                last_id: 0,
                tag_mask: u64::MAX.checked_shr(tag_format.leading_zeros()).unwrap_or(u64::MAX),
            }
        };
        let ep = endpoint.ep();
        library.check("fi_ep_bind", ep.bind(&endpoint.av, 0))?;
        library.check("fi_ep_bind", ep.bind(&endpoint.cq, abi::FI_SEND | abi::FI_RECV))?;
        library.check("fi_enable", ep.enable())?;
        Ok(endpoint)
    }

    fn ep(&self) -> &Object<abi::Ep> {
        self.ep.as_ref().expect("an open endpoint")
    }

    /// The address that peers [insert](Self::insert).
    pub fn name(&mut self) -> io::Result<Vec<u8>> {
        let (ep, mut name, mut len) = (self.ep(), vec![0; NAME_BYTES], NAME_BYTES);
        // SAFETY: the provider writes at most `len` bytes.
        let returned = unsafe { ((*ep.get().cm).getname)(ep.fid(), name.as_mut_ptr(), &mut len) };
        self.provider.library().check("fi_getname", returned)?;
        name.truncate(len);
        Ok(name)
    }

    pub fn insert(&mut self, name: &[u8]) -> io::Result<Peer> {
        if let Some(known) = self.peers.get(name) {
            return Ok(*known);
        }
        let (av, mut padded, mut peer) = (&self.av, [0; NAME_BYTES + 1], abi::FI_ADDR_UNSPEC);
        padded[..NAME_BYTES].iter_mut().zip(name).for_each(|(to, from)| *to = *from);
        // SAFETY: `padded` is as long as an address of any format, and ends with a NUL.
        let inserted = unsafe {
            ((*av.get().ops).insert)(av.fid(), padded.as_ptr(), 1, &mut peer, 0, null_mut())
        };
        self.provider.library().check("fi_av_insert", inserted)?;
        match inserted {
            1 => Ok(*self.peers.entry(name.to_vec()).or_insert(Peer(peer))),
            _ => Err(io::Error::other("fi_av_insert refused the address")),
        }
    }

    pub fn register(&mut self, memory: &Arc<Mapping>) -> io::Result<()> {
        let (library, start) = (self.provider.library(), memory.0.as_mut_ptr());
        if let Some((_, count)) = self.regions.get_mut(&start.addr()) {
            *count += 1;
            return Ok(());
        }
        self.last_key += 1;
        let (domain, len, key) = (&self.domain, memory.0.len(), self.last_key);
        // SAFETY: the call opens a memory region, whose `Region` keeps the memory mapped.
        let mr = unsafe {
            let (register, access) = ((*domain.get().mr).reg, abi::FI_SEND | abi::FI_RECV);
            Object::open(library, "fi_mr_reg", |new| {
                register(domain.fid(), start.cast(), len, access, 0, key, 0, new, null_mut())
            })
        }?;
        if self.binds_regions {
            library.check("fi_mr_bind", mr.bind(self.ep(), 0))?;
            library.check("fi_mr_enable", mr.enable())?;
        }
        self.regions.insert(start.addr(), (Rc::new(Region { mr, memory: memory.clone() }), 1));
        Ok(())
    }

    /// The region closes after its last operation.
    pub fn deregister(&mut self, memory: &Mapping) {
        let start = memory.0.as_ptr().addr();
        match self.regions.get_mut(&start) {
            Some((_, count)) if *count > 1 => *count -= 1,
            _ => _ = self.regions.remove(&start),
        }
    }

    fn region_of(&self, bytes: Input) -> Option<&Rc<Region>> {
        let (start, (region, _)) = self.regions.range(..=bytes.as_ptr().addr()).next_back()?;
        (bytes.as_ptr().addr() - start + bytes.len() <= region.memory.0.len()).then_some(region)
    }

    pub fn is_registered(&self, bytes: Input) -> bool {
        self.region_of(bytes).is_some()
    }

    /// Starts a transfer of registered memory. Returns `None` if the provider is busy.
    pub fn post(&mut self, transfer: Transfer, tag: u64) -> io::Result<Option<OperationId>> {
        let bytes = transfer.bytes();
        let region = self.region_of(bytes).ok_or(io::ErrorKind::InvalidInput)?.clone();
        let context = Rc::new(std::cell::UnsafeCell::new(abi::Context { internal: [0; _] }));
        let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len());
        let (ep, desc, key): (_, _, Pointer) =
            (self.ep(), region.mr.get().mem_desc, context.get().cast());
        // SAFETY: the bytes lie in `region`, which `posted` keeps with the context until the
        // provider has finished with both.
        let returned = unsafe {
            let ops = &*ep.get().tagged;
            match transfer {
                Transfer::Send(_, to) => (ops.send)(ep.fid(), start, len, desc, to.0, tag, key),
                Transfer::Receive(_) => {
                    (ops.recv)(ep.fid(), start, len, desc, abi::FI_ADDR_UNSPEC, tag, 0, key)
                }
            }
        };
        match -returned as c_int {
            0 => {
                self.last_id += 1;
                let id = OperationId(self.last_id);
                self.posted.insert(key.addr(), Posted { id, context, region });
                Ok(Some(id))
            }
            abi::FI_EAGAIN => Ok(None),
            code => Err(self.provider.library().error(code)),
        }
    }

    /// Asks the provider to end an operation early. It still has a completion.
    pub fn cancel(&mut self, id: OperationId) {
        if let Some(posted) = self.posted.values().find(|posted| posted.id == id) {
            let ep = self.ep();
            // SAFETY: the context is that of a posted operation. A refusal means that the
            // operation has begun, and it then ends by itself.
            let _ = unsafe { ((*ep.get().ops).cancel)(ep.fid(), posted.context.get().cast()) };
        }
    }

    /// Lets the provider work, and appends some of the operations that have ended.
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> io::Result<()> {
        let (library, cq) = (self.provider.library(), &self.cq);
        let mut complete = |context: Pointer, result| {
            // A broken connection may also be reported with no context.
            completions.extend(self.posted.remove(&context.addr()).map(|it| (it.id, result)));
        };
        // SAFETY: zeroed entries are valid, and have the format that the queue was opened with.
        let (read, entries) = unsafe {
            let mut entries: [abi::CqEntry; COMPLETIONS_PER_READ] = std::mem::zeroed();
            (((*cq.get().ops).read)(cq.fid(), entries.as_mut_ptr(), entries.len()), entries)
        };
        let returned = if read == -abi::FI_EAVAIL as isize {
            // SAFETY: a zeroed entry is valid, and has room for the fields of later versions.
            let (read, entry) = unsafe {
                let mut entry: abi::CqError = std::mem::zeroed();
                (((*cq.get().ops).readerr)(cq.fid(), &mut entry, 0), entry)
            };
            if read > 0 {
                let (error, code) = (library.error(entry.err.abs()), entry.prov_errno);
                let message = format!("{error}; the provider's code is {code}");
                complete(entry.op_context, Err(io::Error::new(error.kind(), message)));
            }
            read
        } else {
            let filled = &entries[..read.max(0) as usize];
            filled.iter().for_each(|entry| complete(entry.op_context, Ok(entry.len)));
            read
        };
        match returned as c_int {
            code if code == -abi::FI_EAGAIN => Ok(()),
            code => library.check("fi_cq_read", code),
        }
    }

    /// A file that becomes readable when there is work, if the provider has one.
    pub fn wait_fd(&mut self) -> Option<OwnedFd> {
        let (cq, mut fd): (_, c_int) = (self.has_wait_fd.then_some(&self.cq)?, -1);
        // SAFETY: for a queue with `FI_WAIT_FD`, the command stores a descriptor that is open.
        unsafe {
            let returned = (cq.ops().control)(cq.fid(), abi::FI_GETWAIT, (&raw mut fd).cast());
            (returned == 0 && fd >= 0)
                .then(|| BorrowedFd::borrow_raw(fd).try_clone_to_owned())?
                .ok()
        }
    }

    /// Whether the [file](Self::wait_fd) will announce the next work.
    pub fn may_wait(&mut self) -> bool {
        let (fabric, mut cq) = (&self.fabric, self.cq.fid());
        // SAFETY: the queue belongs to this fabric, and has a wait object.
        self.has_wait_fd && unsafe { ((*fabric.get().ops).trywait)(fabric.fid(), &mut cq, 1) } == 0
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let Some(Err(ep)) = self.ep.take().map(Object::close) else { return };
        // A provider with `FI_MR_ENDPOINT` wants the regions closed first. Whatever an operation
        // may still use must outlive the endpoint.
        let keep = |(_, Posted { context, region, .. })| (context, region.memory.clone());
        let in_use = Vec::from_iter(self.posted.drain().map(keep));
        self.regions.clear();
        if let Err(ep) = ep.close() {
            log::warn(format_args!("libfabric could not close an endpoint, so its memory stays"));
            std::mem::forget((ep, in_use));
        }
    }
}

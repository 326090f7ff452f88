//! Splitting and shrinking. A new communicator has its parent's settings, so configs are not read.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use comm_lib::{Communicator, Result};

use crate::group::with_open;
use crate::handle::{Comm, Handle, natural, output};
use crate::status::{Status, invalid};

const NO_COLOR: c_int = -1;
const SHRINK_DEFAULT: c_int = 0;
const SHRINK_ABORT: c_int = 1;

struct Request<Wish> {
    parent: Arc<Handle>,
    child: Arc<Handle>,
    wish: Wish,
}

/// The calls of one group, which may be for several ranks of a communicator.
#[derive(Default)]
pub struct Requests {
    splits: Vec<Request<(Option<u32>, c_int)>>,
    shrinks: Vec<Request<Vec<usize>>>,
}

impl Requests {
    /// In rounds, since a parent's calls must keep their order.
    pub fn run(mut self) -> Result<()> {
        while let Some(round) = first_of_each(&mut self.splits) {
            let calls =
                round.iter().map(|split| Ok((split.parent.get()?, split.wish.0, split.wish.1)));
            fill(&round, Communicator::split_together(&calls.collect::<Result<Vec<_>>>()?)?);
        }
        while let Some(round) = first_of_each(&mut self.shrinks) {
            let calls = round.iter().map(|shrink| Ok((shrink.parent.get()?, &shrink.wish[..])));
            fill(
                &round,
                Communicator::shrink_together(&calls.collect::<Result<Vec<_>>>()?)?
                    .into_iter()
                    .map(Some),
            );
        }
        Ok(())
    }
}

fn first_of_each<Wish>(requests: &mut Vec<Request<Wish>>) -> Option<Vec<Request<Wish>>> {
    let mut round: Vec<Request<Wish>> = Vec::new();
    for request in std::mem::take(requests) {
        let has_one = round.iter().any(|earlier| Arc::ptr_eq(&earlier.parent, &request.parent));
        if has_one { requests.push(request) } else { round.push(request) }
    }
    (!round.is_empty()).then_some(round)
}

fn fill<Wish>(round: &[Request<Wish>], children: impl IntoIterator<Item = Option<Communicator>>) {
    for (request, child) in round.iter().zip(children) {
        child.map(|child| request.child.comm.get_or_init(|| child));
    }
}

/// `add` returns whether this rank gets a communicator.
unsafe fn request(
    name: &str,
    comm: Comm,
    result: *mut Comm,
    add: impl FnOnce(&mut Requests, Arc<Handle>, Arc<Handle>) -> Result<bool>,
) -> Status {
    // SAFETY: the crate's conditions.
    with_open(name, |group| unsafe {
        let (result, child, mut alone) =
            (output(result)?, Arc::<Handle>::default(), Requests::default());
        result.write(std::ptr::null());
        let requests = group.map_or(&mut alone, |group| &mut group.offspring);
        let gets_one = add(requests, Handle::share(comm)?, child.clone())?;
        alone.run()?;
        if gets_one {
            result.write(Arc::into_raw(child));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    comm: Comm,
    color: c_int,
    key: c_int,
    result: *mut Comm,
    _config: *mut c_void,
) -> Status {
    let add = |requests: &mut Requests, parent, child| {
        let color = (color != NO_COLOR).then(|| natural(color, "color")).transpose()?;
        requests.splits.push(Request {
            parent,
            child,
            wish: (color.map(|color| color as u32), key),
        });
        Ok(color.is_some())
    };
    // SAFETY: the crate's conditions.
    unsafe { request("ncclCommSplit", comm, result, add) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    comm: Comm,
    excluded: *const c_int,
    count: c_int,
    result: *mut Comm,
    _config: *mut c_void,
    flags: c_int,
) -> Status {
    let add = |requests: &mut Requests, parent: Arc<Handle>, child| {
        let count = natural(count, "number of excluded ranks")?;
        if excluded.is_null() && count > 0 {
            return Err(invalid("the list of excluded ranks is null"));
        }
        // SAFETY: the list has `count` entries.
        let wish = (0..count)
            .map(|index| natural(unsafe { excluded.add(index).read() }, "excluded rank"))
            .collect::<Result<Vec<_>>>()?;
        // A refused call must not abort anything.
        parent.get()?.survivors(&wish)?;
        match flags {
            SHRINK_DEFAULT => {}
            SHRINK_ABORT => parent.get()?.abort(),
            _ => return Err(invalid(format!("{flags} is not a flag for shrinking"))),
        }
        requests.shrinks.push(Request { parent, child, wish });
        Ok(true)
    };
    // SAFETY: the crate's conditions.
    unsafe { request("ncclCommShrink", comm, result, add) }
}

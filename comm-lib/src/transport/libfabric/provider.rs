//! Asks libfabric for a provider, and chooses this rank's NIC.

use std::io;
use std::net::IpAddr;
use std::ptr::{null, null_mut};

use super::abi::{self, Info};
use super::library::{Library, text};

/// A list that the library has allocated.
struct InfoList(&'static Library, *mut Info);

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: this value owns the list, and fi_freeinfo accepts null.
        unsafe { (self.0.freeinfo)(self.1) }
    }
}

/// What the choice needs to know about one entry of the list.
#[derive(Clone)]
pub struct Nic {
    pub provider: String,
    pub domain: String,
    pub address_format: u32,
    pub ip: Option<IpAddr>,
}

pub struct Provider {
    list: InfoList,
    chosen: *mut Info,
    pub nic: Nic,
}

impl Provider {
    /// `ip` is the address on which this rank listens.
    pub fn find(longest_message: usize, ip: IpAddr, local_rank: usize) -> io::Result<Self> {
        let library = Library::get()?;
        let mut list = get_info(library, abi::FI_REMOTE_COMM, longest_message)?;
        // A provider for one host, such as shm, serves only on request.
        if list.1.is_null() && std::env::var_os("FI_PROVIDER").is_some() {
            list = get_info(library, 0, longest_message)?;
        }
        let (mut entries, mut nics, mut next) = (Vec::new(), Vec::new(), list.1);
        // SAFETY: each pointer is null or an entry of the list, as fi_getinfo has filled it in.
        unsafe {
            while let Some(info) = next.as_ref() {
                entries.push(next);
                nics.push(describe(info));
                next = info.next;
            }
        }
        let index = choose(&nics, ip, local_rank).ok_or_else(|| {
            io::Error::other("no provider has reliable tagged messages; `fi_info` lists them all")
        })?;
        Ok(Self { list, chosen: entries[index], nic: nics.swap_remove(index) })
    }

    pub fn library(&self) -> &'static Library {
        self.list.0
    }

    /// It is valid while this value lives.
    pub fn info(&self) -> *mut Info {
        self.chosen
    }
}

/// The list is null if no provider fits.
fn get_info(library: &'static Library, caps: u64, longest_message: usize) -> io::Result<InfoList> {
    // SAFETY: for null, fi_dupinfo allocates a zeroed entry with all its attributes.
    let hints = InfoList(library, unsafe { (library.dupinfo)(null()) });
    let mut found = null_mut();
    // SAFETY: nothing else points to the new entry or its attributes.
    let returned = unsafe {
        let info = hints.1.as_mut().ok_or(io::ErrorKind::OutOfMemory)?;
        info.caps = abi::FI_TAGGED | caps;
        info.mode = abi::FI_CONTEXT | abi::FI_CONTEXT2;
        // A send completes once the peer's endpoint has it. ofi_rxm takes this only as a hint.
        (*info.tx_attr).op_flags = abi::FI_TRANSMIT_COMPLETE;
        (*info.ep_attr).r#type = abi::FI_EP_RDM;
        (*info.ep_attr).max_msg_size = longest_message;
        (*info.domain_attr).threading = abi::FI_THREAD_DOMAIN;
        (*info.domain_attr).resource_mgmt = abi::FI_RM_ENABLED;
        (*info.domain_attr).mr_mode = abi::FI_MR_LOCAL
            | abi::FI_MR_ALLOCATED
            | abi::FI_MR_VIRT_ADDR
            | abi::FI_MR_PROV_KEY
            | abi::FI_MR_ENDPOINT;
        (library.getinfo)(library.api, null(), null(), 0, info, &mut found)
    };
    if returned != -abi::FI_ENODATA {
        library.check("fi_getinfo", returned)?;
    }
    Ok(InfoList(library, found))
}

/// # Safety
/// `info` comes from fi_getinfo.
unsafe fn describe(info: &Info) -> Nic {
    let has_ip = (abi::FI_SOCKADDR..=abi::FI_SOCKADDR_IN6).contains(&info.addr_format)
        && !info.src_addr.is_null();
    // SAFETY: such an entry has all its attributes, and `src_addrlen` bytes of address.
    unsafe {
        let address = has_ip.then(|| std::slice::from_raw_parts(info.src_addr, info.src_addrlen));
        Nic {
            provider: text((*info.fabric_attr).prov_name),
            domain: text((*info.domain_attr).name),
            address_format: info.addr_format,
            ip: address.and_then(ip_of),
        }
    }
}

fn ip_of(sockaddr: &[u8]) -> Option<IpAddr> {
    match u16::from_ne_bytes(*sockaddr.first_chunk()?).into() {
        libc::AF_INET => Some((*sockaddr.get(4..)?.first_chunk::<4>()?).into()),
        libc::AF_INET6 => Some((*sockaddr.get(8..)?.first_chunk::<16>()?).into()),
        _ => None,
    }
}

/// libfabric lists its best provider first. Among that provider's NICs, this takes the one with
/// `ip`, or else spreads the node's ranks over them.
pub fn choose(nics: &[Nic], ip: IpAddr, local_rank: usize) -> Option<usize> {
    let first = nics.first()?;
    let candidates = nics.iter().enumerate().filter(|(_, nic)| nic.provider == first.provider);
    if let Some((index, _)) = candidates.clone().find(|(_, nic)| nic.ip == Some(ip)) {
        return Some(index);
    }
    let mut distinct = Vec::<usize>::new();
    for (index, nic) in candidates {
        if nic.address_format == first.address_format
            && !nic.ip.is_some_and(|ip| ip.is_loopback())
            && distinct.iter().all(|seen| nics[*seen].domain != nic.domain)
        {
            distinct.push(index);
        }
    }
    Some(local_rank.checked_rem(distinct.len()).map_or(0, |turn| distinct[turn]))
}

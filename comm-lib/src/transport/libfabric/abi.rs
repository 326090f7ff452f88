//! The part of libfabric's binary interface that this transport uses, for versions 1.9 to 2.x.
//!
//! Most of its functions are inline calls through tables, so they have no symbols. Structures only
//! grow at their ends, and one that the library allocates is declared up to the last field in use.

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// Each field has its name in C, or else a name that starts with `_`.
macro_rules! structures {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty,)* })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)* })*
        /// The structure, field, offset and size of each field.
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($(
            ($c_name, stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
        )*)*];
    };
}

constants! {
    FI_TAGGED: u64 = 1 << 3;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_CONTEXT: u64 = 1 << 59;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_RM_ENABLED: c_int = 2;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_ERRNO_OFFSET: c_int = 256;
    FI_EAVAIL: c_int = 259;
}

pub type Pointer = *mut c_void;
/// Opens a child of an object, from attributes of type `A`.
type Open<A> = unsafe extern "C" fn(*mut Fid, *mut A, *mut *mut Fid, Pointer) -> c_int;

structures! {
    Info = "fi_info" {
        next: *mut Info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        _dest_addrlen: usize,
        src_addr: *const u8,
        _unused: [Pointer; 2],
        tx_attr: *mut TxAttr,
        _rx_attr: Pointer,
        ep_attr: *mut EpAttr,
        domain_attr: *mut DomainAttr,
        fabric_attr: *mut FabricAttr,
    }
    TxAttr = "fi_tx_attr" {
        _unused: [u64; 2],
        op_flags: u64,
    }
    EpAttr = "fi_ep_attr" {
        r#type: c_int,
        _protocol: [u32; 2],
        max_msg_size: usize,
        _sizes: [usize; 4],
        mem_tag_format: u64,
    }
    DomainAttr = "fi_domain_attr" {
        _domain: Pointer,
        name: *const c_char,
        threading: c_int,
        _progress: [c_int; 2],
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
    }
    FabricAttr = "fi_fabric_attr" {
        _unused: [Pointer; 2],
        prov_name: *const c_char,
    }

    AvAttr = "fi_av_attr" {
        r#type: c_int,
        _rx_ctx_bits: c_int,
        count: usize,
        _unused: [u64; 4],
    }
    CqAttr = "fi_cq_attr" {
        _unused: [u64; 2],
        format: c_int,
        wait_obj: c_int,
        _more: [u64; 2],
    }
    CqEntry = "fi_cq_msg_entry" {
        op_context: Pointer,
        _flags: u64,
        len: usize,
    }
    CqError = "fi_cq_err_entry" {
        op_context: Pointer,
        _unused: [u64; 6],
        err: c_int,
        prov_errno: c_int,
        _more: [u64; 8],
    }
    Context = "fi_context2" {
        internal: [usize; 8],
    }

    Fid = "fid" {
        _unused: [usize; 2],
        ops: *const FidOps,
    }
    FidOps = "fi_ops" {
        _size: usize,
        close: unsafe extern "C" fn(*mut Fid) -> c_int,
        bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut Fid, c_int, Pointer) -> c_int,
    }
    Fabric = "fid_fabric" {
        _fid: Fid,
        ops: *const FabricOps,
    }
    FabricOps = "fi_ops_fabric" {
        _size: usize,
        domain: Open<Info>,
        _unused: [Pointer; 3],
        trywait: unsafe extern "C" fn(*mut Fid, *mut *mut Fid, c_int) -> c_int,
    }
    Domain = "fid_domain" {
        _fid: Fid,
        ops: *const DomainOps,
        mr: *const MrOps,
    }
    DomainOps = "fi_ops_domain" {
        _size: usize,
        av_open: Open<AvAttr>,
        cq_open: Open<CqAttr>,
        endpoint: Open<Info>,
    }
    MrOps = "fi_ops_mr" {
        _size: usize,
        reg: unsafe extern "C" fn(
            *mut Fid, Pointer, usize, u64, u64, u64, u64, *mut *mut Fid, Pointer,
        ) -> c_int,
    }
    Mr = "fid_mr" {
        _fid: Fid,
        mem_desc: Pointer,
    }
    Av = "fid_av" {
        _fid: Fid,
        ops: *const AvOps,
    }
    AvOps = "fi_ops_av" {
        _size: usize,
        insert: unsafe extern "C" fn(*mut Fid, *const u8, usize, *mut u64, u64, Pointer) -> c_int,
    }
    Cq = "fid_cq" {
        _fid: Fid,
        ops: *const CqOps,
    }
    CqOps = "fi_ops_cq" {
        _size: usize,
        read: unsafe extern "C" fn(*mut Fid, *mut CqEntry, usize) -> isize,
        _readfrom: Pointer,
        readerr: unsafe extern "C" fn(*mut Fid, *mut CqError, u64) -> isize,
    }
    Ep = "fid_ep" {
        _fid: Fid,
        ops: *const EpOps,
        cm: *const CmOps,
        _unused: [Pointer; 2],
        tagged: *const TaggedOps,
    }
    EpOps = "fi_ops_ep" {
        _size: usize,
        cancel: unsafe extern "C" fn(*mut Fid, Pointer) -> isize,
    }
    CmOps = "fi_ops_cm" {
        _unused: [usize; 2],
        getname: unsafe extern "C" fn(*mut Fid, *mut u8, *mut usize) -> c_int,
    }
    TaggedOps = "fi_ops_tagged" {
        _size: usize,
        recv: unsafe extern "C" fn(
            *mut Fid, Pointer, usize, Pointer, u64, u64, u64, Pointer,
        ) -> isize,
        _unused: [Pointer; 2],
        send: unsafe extern "C" fn(*mut Fid, Pointer, usize, Pointer, u64, u64, Pointer) -> isize,
    }
}

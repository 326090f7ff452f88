use std::fmt::Write;
use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi;
use super::endpoint::{Endpoint, Transfer};
use super::packet::FRAGMENT_BYTES;
use super::provider::{Nic, Provider, choose};
use super::queues::Queues;
use crate::os::memory::{Mapping, Output, SharedBytes, anonymous_file};

#[test]
#[ignore = "needs libfabric"]
fn libfabric_headers_agree_with_the_bindings() {
    let mut source = String::from("#include <stddef.h>\n");
    for header in ["cm", "errno", "tagged"] {
        writeln!(source, "#include <rdma/fi_{header}.h>").unwrap();
    }
    let mut require =
        |fact: String| writeln!(source, "_Static_assert({fact}, \"{fact}\");").unwrap();
    for (name, value) in abi::CONSTANTS {
        require(format!("{name} == {value}ull"));
    }
    for (structure, field, offset, size) in abi::FIELDS.iter().filter(|it| !it.1.starts_with('_')) {
        let field = field.trim_start_matches("r#");
        require(format!("offsetof(struct {structure}, {field}) == {offset}"));
        require(format!("sizeof(((struct {structure} *)0)->{field}) == {size}"));
    }
    // The structures that this side allocates.
    require(format!("sizeof(struct fi_av_attr) == {}", size_of::<abi::AvAttr>()));
    require(format!("sizeof(struct fi_cq_attr) == {}", size_of::<abi::CqAttr>()));
    require(format!("sizeof(struct fi_cq_msg_entry) == {}", size_of::<abi::CqEntry>()));
    require(format!("sizeof(struct fi_cq_err_entry) <= {}", size_of::<abi::CqError>()));
    require(format!("sizeof(struct fi_context2) == {}", size_of::<abi::Context>()));
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    assert!(Command::new("cc").arg("-fsyntax-only").arg(file.path()).status().unwrap().success());
}

#[test]
fn ranks_take_the_nic_of_their_listener_or_else_take_turns() {
    let nic = |provider: &str, domain: &str, ip: &str| Nic {
        provider: provider.into(),
        domain: domain.into(),
        address_format: 2,
        ip: ip.parse().ok(),
    };
    let nics = [
        nic("verbs", "mlx5_0", "192.0.2.1"),
        nic("verbs", "mlx5_0", "192.0.2.2"),
        nic("verbs", "lo", "127.0.0.1"),
        nic("verbs", "mlx5_1", ""),
        nic("tcp", "eth0", "192.0.2.9"),
    ];
    let choices =
        |ip: &str| [0, 1, 2].map(|rank| choose(&nics, ip.parse().unwrap(), rank).unwrap());
    assert_eq!(choices("192.0.2.2"), [1, 1, 1]);
    assert_eq!(choices("127.0.0.1"), [2, 2, 2]);
    assert_eq!(choices("192.0.2.9"), [0, 3, 0]);
}

/// Whether this is a child process with `FI_PROVIDER`. Otherwise it runs one for each provider.
fn is_child_with_provider() -> bool {
    const CHILD: &str = "COMM_TEST_CHILD_ARG";
    if std::env::var_os(CHILD).is_some() {
        return true;
    }
    for provider in ["tcp", "shm"] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", std::thread::current().name().unwrap(), "--ignored"]);
        let output = child.env(CHILD, "1").env("FI_PROVIDER", provider).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains(" 1 passed"), "{provider}: {text}");
    }
    false
}

fn open() -> Queues {
    let provider = Provider::find(FRAGMENT_BYTES, Ipv4Addr::LOCALHOST.into(), 0).unwrap();
    assert!(provider.nic.ip.is_none_or(|ip| ip.is_loopback()));
    Queues::new(Endpoint::open(provider).unwrap()).unwrap()
}

fn new_memory() -> Arc<Mapping> {
    Arc::new(Mapping::new(&anonymous_file(FRAGMENT_BYTES).unwrap(), 0, FRAGMENT_BYTES).unwrap())
}

fn view(memory: &Mapping) -> Output<'_> {
    memory.at::<SharedBytes<FRAGMENT_BYTES>>(0).view().slice(100..FRAGMENT_BYTES)
}

fn until<T>(ends: &mut [Queues], mut attempt: impl FnMut(&mut [Queues]) -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        ends.iter_mut().for_each(|end| _ = end.progress().unwrap());
        if let Some(result) = attempt(ends) {
            return result;
        }
        assert!(started.elapsed() < Duration::from_secs(20));
    }
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_passes_registered_memory_without_a_copy() {
    if !is_child_with_provider() {
        return;
    }
    for is_registered in [[true, true], [true, false], [false, true], [false, false]] {
        let (mut ends, memory) = ([open(), open()], [new_memory(), new_memory()]);
        for side in (0..2).filter(|side| is_registered[*side]) {
            ends[side].endpoint.register(&memory[side]).unwrap();
        }
        let (from, into) = (view(&memory[0]), view(&memory[1]));
        let data = Vec::from_iter((0..from.len()).map(|index| (index % 251) as u8));
        from.with_slice(|bytes| bytes.copy_from_slice(&data));
        let (name, tag) = (ends[1].endpoint.name().unwrap(), ends[1].new_tag());
        let peer = ends[0].endpoint.insert(&name).unwrap();
        let transfers = [Transfer::Send(from.input(), peer), Transfer::Receive(into)];
        let [receive, send] = [1, 0].map(|side| {
            until(&mut ends, |ends| {
                let slot = ends[side].slot_for(transfers[side].bytes()).ok().unwrap();
                assert_eq!(slot.is_none(), is_registered[side]);
                if let Some(slot) = slot.as_ref().filter(|_| side == 0) {
                    slot.view(from.len()).copy_from(from.input());
                }
                ends[side].post_fragment(transfers[side], slot, tag).ok().unwrap()
            })
        });
        let (len, slot) = until(&mut ends, |ends| ends[1].finish(receive).ok().unwrap());
        until(&mut ends, |ends| ends[0].finish(send).ok().unwrap());
        let arrived = slot.as_ref().map_or(into, |slot| slot.view(len));
        assert!(arrived.input().with_slice(|bytes| bytes == data));
    }
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_keeps_memory_mapped_until_its_operation_ends() {
    if !is_child_with_provider() {
        return;
    }
    let (mut ends, memory) = ([open()], [new_memory(), new_memory()]);
    let [cancelled, _] = memory.each_ref().map(|memory| {
        let [end] = &mut ends;
        end.endpoint.register(memory).unwrap();
        let tag = end.new_tag();
        let id = end.post_fragment(Transfer::Receive(view(memory)), None, tag).ok().unwrap();
        end.abandon(id.unwrap());
        end.endpoint.deregister(memory);
        assert!(!end.endpoint.is_registered(view(memory).input()));
        id.unwrap()
    });
    let users = || memory.each_ref().map(Arc::strong_count);
    assert_eq!(users(), [2, 2]);
    ends[0].endpoint.cancel(cancelled);
    until(&mut ends, |_| (users() == [1, 2]).then_some(()));
    drop(ends);
    assert_eq!(users(), [1, 1]);
}

//! An Ethernet switch that delays and drops frames. Not every kernel has netem.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

const DELAY: Duration = Duration::from_millis(1);
const ONE_LOSS_IN: usize = 100;
/// Each frame starts with this header, which keeps checksum and segmentation offloads working.
const VIRTIO_HEADER: usize = 10;
const PACKET_VNET_HDR: i32 = 15;
const PACKET_IGNORE_OUTGOING: i32 = 23;

fn open_port(name: &str) -> Socket {
    let every_protocol = (libc::ETH_P_ALL as u16).to_be();
    let (socket, name) =
        (Socket::new(Domain::PACKET, Type::RAW, None).unwrap(), format!("{name}\0"));
    socket.set_recv_buffer_size(8 << 20).unwrap();
    // SAFETY: each pointer is to a live value of the length that is passed with it.
    unsafe {
        for option in [PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING] {
            let on = std::ptr::from_ref(&1i32).cast();
            assert_eq!(libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, on, 4), 0);
        }
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: every_protocol,
            sll_ifindex: libc::if_nametoindex(name.as_ptr().cast()) as i32,
            ..std::mem::zeroed()
        };
        assert_eq!(
            libc::bind(
                socket.as_raw_fd(),
                (&raw const address).cast(),
                size_of_val(&address) as u32
            ),
            0
        );
    }
    socket
}

/// Joins the interfaces `port1` to `port<ports>` until the process ends. The last byte of a node's
/// Ethernet address is its port's number. Returns the count of dropped frames.
pub fn start(ports: usize) -> Arc<AtomicUsize> {
    let sockets =
        Arc::new(Vec::from_iter((1..=ports).map(|port| open_port(&format!("port{port}")))));
    let (dropped, (delay, delayed)) = (Arc::<AtomicUsize>::default(), mpsc::channel());
    for from in 0..ports {
        let (sockets, dropped, delay) = (sockets.clone(), dropped.clone(), delay.clone());
        let (mut random, mut frame) = (fastrand::Rng::with_seed(from as u64), vec![0; 1 << 17]);
        std::thread::spawn(move || {
            while let Ok(length) = std::io::Read::read(&mut &sockets[from], &mut frame) {
                match random.usize(..ONE_LOSS_IN) {
                    0 => _ = dropped.fetch_add(1, Ordering::Relaxed),
                    _ => delay
                        .send((Instant::now() + DELAY, from, frame[..length].to_vec()))
                        .unwrap(),
                }
            }
        });
    }
    std::thread::spawn(move || {
        for (due, from, frame) in delayed {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let destination = &frame[VIRTIO_HEADER..][..6];
            let is_for =
                |to: &usize| destination[0] & 1 == 1 || usize::from(destination[5]) == to + 1;
            // A frame that cannot be sent is one more loss.
            (0..ports)
                .filter(|to| *to != from)
                .filter(is_for)
                .for_each(|to| _ = sockets[to].send(&frame));
        }
    });
    dropped
}

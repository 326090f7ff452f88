//! How far apart two GPUs are on the PCI bus.

use std::path::Path;

use crate::PeerLevel;

/// `devices` is sysfs's directory of PCI devices, and `buses` are bus ids like `0000:c1:00.0`.
pub(super) fn pci_distance(devices: &Path, buses: [&str; 2]) -> PeerLevel {
    let dirs = buses.map(|bus| devices.join(bus.to_ascii_lowercase()).canonicalize());
    let [Ok(first), Ok(second)] = &dirs else { return PeerLevel::System };
    // Below a host bridge come its root port, two ports for each switch, and the device.
    let [own, other] = [first, second].map(|dir| {
        Vec::from_iter(dir.iter().skip_while(|part| !part.as_encoded_bytes().starts_with(b"pci0")))
    });
    let shared = own.iter().zip(&other).take_while(|(a, b)| a == b).count();
    let numa_node = |dir: &Path| std::fs::read(dir.join("numa_node")).ok();
    match shared {
        2.. if own.len().max(other.len()) - shared <= 2 => PeerLevel::PciSwitch,
        2.. => PeerLevel::PciSwitches,
        _ if numa_node(first) == numa_node(second) => PeerLevel::HostBridge,
        _ => PeerLevel::System,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_distance_is_the_widest_part_of_the_path() {
        let root = tempfile::tempdir().unwrap();
        let gpus = [
            ("pci0000:00/root1/up/down1/up/down1/0000:0a:00.0", 0),
            ("pci0000:00/root1/up/down1/up/down2/0000:0b:00.0", 0),
            ("pci0000:00/root1/up/down2/up/down1/0000:0c:00.0", 0),
            ("pci0000:00/root2/0000:0d:00.0", 0),
            ("pci0000:40/root1/0000:4a:00.0", 0),
            ("pci0000:80/root1/0000:8a:00.0", 1),
        ];
        for (path, node) in gpus {
            let dir = root.path().join(path);
            std::fs::create_dir_all(&dir).unwrap();
            std::fs::write(dir.join("numa_node"), node.to_string()).unwrap();
            std::os::unix::fs::symlink(&dir, root.path().join(dir.file_name().unwrap())).unwrap();
        }
        let distance = |bus| {
            pci_distance(root.path(), ["0000:0A:00.0", &format!("0000:{bus}:00.0")]).to_string()
        };
        assert_eq!(
            ["0B", "0c", "0d", "4a", "8a", "ff"].map(distance),
            ["PIX", "PXB", "PHB", "PHB", "SYS", "SYS"]
        );
    }
}

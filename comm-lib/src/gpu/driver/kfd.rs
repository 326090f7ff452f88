//! An AMD card's architecture, from the kernel. HIP has it only in a struct whose layout changes
//! between releases.

#[cfg(feature = "hip")]
const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";

#[cfg(feature = "hip")]
pub(super) fn is_present() -> bool {
    std::path::Path::new(NODES).exists()
}

#[cfg(feature = "hip")]
pub(super) fn arch_at(bus: &str) -> Option<String> {
    let nodes = std::fs::read_dir(NODES).ok()?.flatten();
    nodes
        .flat_map(|node| std::fs::read_to_string(node.path().join("properties")))
        .find_map(|node| arch_if_at(&node, bus))
}

/// `bus` is like `0000:c1:00.0`. The partitions of a card differ only in its last part.
fn arch_if_at(properties: &str, bus: &str) -> Option<String> {
    let property = |name: &str| {
        properties
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u32>().ok())
    };
    let parts: Vec<_> =
        bus.split([':', '.']).flat_map(|part| u32::from_str_radix(part, 16)).collect();
    let [domain, bus, device, _] = parts[..] else { return None };
    let is_there = property("domain").unwrap_or(0) == domain
        && property("location_id")? >> 3 == bus << 5 | device;
    let version = property("gfx_target_version").filter(|version| is_there && *version > 0)?;
    Some(format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_matched_by_its_bus_and_named_in_hexadecimal() {
        let node = |version| {
            format!("simd_count 440\ngfx_target_version {version}\nlocation_id 49408\ndomain 0\n")
        };
        assert_eq!(arch_if_at(&node(90010), "0000:c1:00.0").unwrap(), "gfx90a");
        assert_eq!(arch_if_at(&node(90402), "0000:C1:00.3").unwrap(), "gfx942");
        assert_eq!(arch_if_at(&node(90402), "0000:c2:00.0"), None);
        assert_eq!(arch_if_at(&node(0), "0000:c1:00.0"), None);
    }
}

//! AMD's GPUs, as the kernel shows them in sysfs. This needs no ROCm.

use std::path::{Path, PathBuf};

use super::{Checked, Devices, Found, GpuUnavailable, Vendor, cuda, first_line};
use harness_triage::model::Facts;

pub const VISIBLE: &str = "HIP_VISIBLE_DEVICES";
/// The ROCr runtime, below HIP, applies this variable first.
const VISIBLE_TO_RUNTIME: &str = "ROCR_VISIBLE_DEVICES";

struct Card {
    /// The card's directory in sysfs.
    device: PathBuf,
    render_node: PathBuf,
    arch: String,
    uuid: String,
}

struct System<'a> {
    root: &'a Path,
    variable: &'a dyn Fn(&str) -> Option<String>,
}

const THIS_SYSTEM: fn() -> System<'static> =
    || System { root: Path::new("/"), variable: &|name| std::env::var(name).ok() };

pub fn find() -> Found {
    THIS_SYSTEM().find()
}

pub fn check() -> Checked {
    THIS_SYSTEM().check()
}

impl System<'_> {
    /// In the runtime's order. A container sees every card in sysfs, but has only its own in /dev.
    fn cards(&self) -> Vec<Card> {
        let nodes = self.root.join("sys/class/kfd/kfd/topology/nodes");
        let card = |node: PathBuf| {
            let properties = std::fs::read_to_string(node.join("properties")).ok()?;
            let number = |name: &str| -> Option<u64> {
                let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
                pairs.find(|(key, _)| *key == name)?.1.trim().parse().ok()
            };
            number("simd_count").filter(|count| *count > 0)?;
            let (target, render) =
                (number("gfx_target_version")?, format!("renderD{}", number("drm_render_minor")?));
            Some(Card {
                device: self.root.join("sys/class/drm").join(&render).join("device"),
                render_node: Some(self.root.join("dev/dri").join(render))
                    .filter(|node| node.exists())?,
                arch: format!("gfx{}{:x}{:x}", target / 10000, target / 100 % 100, target % 100),
                uuid: format!("GPU-{:016x}", number("unique_id").unwrap_or(0)),
            })
        };
        let nodes = (0..).map(|number: u32| nodes.join(number.to_string()));
        nodes.take_while(|node| node.exists()).filter_map(card).collect()
    }

    /// The visible cards, each with its name in `HIP_VISIBLE_DEVICES`.
    fn visible_cards(&self) -> Vec<(String, Card)> {
        let cards = choose(self.cards(), (self.variable)(VISIBLE_TO_RUNTIME));
        let for_hip = [VISIBLE, cuda::VISIBLE].into_iter().filter_map(self.variable);
        let for_hip = for_hip.into_iter().find(|value| !value.is_empty());
        choose(cards.into_iter().map(|(_, card)| card).collect(), for_hip)
    }

    fn find(&self) -> Found {
        let cards = self.visible_cards();
        let (_, first) = cards.first().ok_or(GpuUnavailable::absent("there is no AMD GPU"))?;
        let name = first_line(first.device.join("product_name"));
        let mut facts = Facts::from([
            ("gpu".into(), name.unwrap_or(format!("AMD {}", first.arch))),
            ("arch".into(), first.arch.clone()),
        ]);
        let driver = first_line(self.root.join("sys/module/amdgpu/version"));
        facts.extend(driver.map(|version| ("driver".into(), version)));
        let devices = cards.into_iter().map(|(name, _)| name).collect();
        Ok(Devices { vendor: Vendor::Amd, devices, facts })
    }

    /// Without ROCm nothing can run on the card, so this only detects a card that is gone.
    fn check(&self) -> Checked {
        let (_, card) = self.visible_cards().into_iter().next().ok_or("it is gone")?;
        let opened = std::fs::File::options().read(true).write(true).open(&card.render_node);
        opened.map_err(|error| format!("{}: {error}", card.render_node.display()))?;
        match std::fs::read(card.device.join("config")).as_deref() {
            Ok([0xff, 0xff, ..]) => Err("it does not answer on the PCI bus".into()),
            _ => Ok(()),
        }
    }
}

/// Selects cards by a list of indices or UUIDs, up to its first invalid or repeated entry.
fn choose(cards: Vec<Card>, list: Option<String>) -> Vec<(String, Card)> {
    let names = super::visible(list, cards.len());
    let mut cards: Vec<_> = cards.into_iter().map(Some).collect();
    let take = |name: String| {
        let by_uuid = || {
            let has_uuid = |card: &Card| name.starts_with("GPU-") && card.uuid.starts_with(&name);
            cards.iter().position(|card| card.as_ref().is_some_and(has_uuid))
        };
        let index = name.parse().ok().or_else(by_uuid)?;
        Some((name, cards.get_mut(index)?.take()?))
    };
    names.into_iter().map_while(take).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A CPU, and four cards of which the container lacks the second.
    fn node() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, content: &[u8]| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        };
        for node in 0..5 {
            let (simds, minor) = (node.min(1) * 440, 127 + node);
            let properties = format!(
                "simd_count {simds}\ngfx_target_version 90010\ndrm_render_minor {minor}\nunique_id {node}\n"
            );
            let node_dir = format!("sys/class/kfd/kfd/topology/nodes/{node}");
            write(format!("{node_dir}/properties"), properties.as_bytes());
            let device = format!("sys/class/drm/renderD{minor}/device");
            write(format!("{device}/product_name"), b"AMD Instinct MI250X\n");
            write(format!("{device}/config"), if node == 4 { b"\xff\xff" } else { b"\x02\x10" });
            if node != 2 {
                write(format!("dev/dri/renderD{minor}"), b"");
            }
        }
        root
    }

    #[test]
    fn cards_are_those_that_the_caller_lets_us_see() {
        let root = node();
        for (variables, devices, is_first_healthy) in [
            (&[][..], "0,1,2", true),
            (&[(VISIBLE, "2,0")], "2,0", false),
            (&[(cuda::VISIBLE, "1,7,0")], "1", true),
            (&[(VISIBLE_TO_RUNTIME, "2,1")], "0,1", false),
            (&[(VISIBLE_TO_RUNTIME, "2,1"), (VISIBLE, "1")], "1", true),
            (&[(VISIBLE_TO_RUNTIME, "GPU-0000000000000004")], "0", false),
            (&[(VISIBLE, "-1")], "", false),
        ] {
            let variable = |name: &str| {
                variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
            };
            let system = System { root: root.path(), variable: &variable };
            let found = system.find().ok();
            let names = found.as_ref().map_or(String::new(), |gpus| gpus.devices.join(","));
            assert_eq!(names, devices);
            assert_eq!(system.check().is_ok(), is_first_healthy, "{variables:?}");
            if let Some(Devices { facts, .. }) = found {
                assert_eq!([&*facts["gpu"], &*facts["arch"]], ["AMD Instinct MI250X", "gfx90a"]);
            }
        }
    }
}

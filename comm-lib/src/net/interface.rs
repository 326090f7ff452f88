//! Chooses the network interface as NCCL does.

use std::net::IpAddr;

use crate::env::invalid_setting;
use crate::log::{Subsystem, info};
use crate::types::Context;
use crate::{Config, Result};

/// The address to listen on. Without a list of interfaces there may be none.
pub(crate) fn choose(config: &Config) -> Result<Option<IpAddr>> {
    let list = config.interfaces.as_deref();
    let found = if_addrs::get_if_addrs().context("listing the network interfaces")?;
    let usable = found.iter().filter(|found| found.is_loopback() || found.is_oper_up());
    let usable: Vec<_> = usable.map(|found| (found.name.as_str(), found.ip())).collect();
    match (best(&usable, list, config.prefers_ipv6), list) {
        (Some((name, ip)), _) => {
            info!(Subsystem::Bootstrap, "Bootstrap: Using {name}:{ip}");
            Ok(Some(ip))
        }
        (None, None) => Ok(None),
        (None, Some(list)) => {
            let mut names: Vec<_> = usable.iter().map(|(name, _)| *name).collect();
            names.sort_unstable();
            names.dedup();
            Err(invalid_setting(
                "NCCL_SOCKET_IFNAME",
                list,
                format!("it matches none of [{}]", names.join(", ")),
            ))
        }
    }
}

fn best<'a>(
    usable: &[(&'a str, IpAddr)],
    list: Option<&str>,
    prefers_ipv6: bool,
) -> Option<(&'a str, IpAddr)> {
    let preference = |(name, ip): &(&str, IpAddr)| {
        let is_bridge = name.starts_with("docker") || name.starts_with("virbr");
        let is_passed_over = prefers_ipv6 && ip.is_ipv4();
        (ip.is_loopback(), is_passed_over, is_bridge, !name.starts_with("ib"), ip.is_ipv6())
    };
    let listed =
        usable.iter().copied().filter(|(name, _)| list.is_none_or(|list| is_listed(name, list)));
    listed.min_by_key(preference)
}

fn is_listed(name: &str, list: &str) -> bool {
    let (list, inverted) = list.strip_prefix('^').map_or((list, false), |rest| (rest, true));
    let (list, exact) = list.strip_prefix('=').map_or((list, false), |rest| (rest, true));
    let fits =
        |entry: &str| name == entry || !exact && !entry.is_empty() && name.starts_with(entry);
    // NCCL takes what follows a colon for a port, and ignores it.
    let without_port = |entry: &str| entry.split(':').next().is_some_and(fits);
    list.split(',').map(str::trim).any(|entry| fits(entry) || without_port(entry)) != inverted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_preferences_are_nccls() {
        let usable = [
            ("lo", [127, 0, 0, 1]),
            ("docker0", [172, 17, 0, 1]),
            ("eth10", [10, 0, 0, 1]),
            ("eth1", [10, 0, 1, 1]),
            ("ib0", [10, 0, 2, 1]),
        ];
        let usable = usable.map(|(name, ip)| (name, IpAddr::from(ip)));
        for (list, expected) in [
            (None, Some("ib0")),
            (Some("eth1"), Some("eth10")),
            (Some("=eth1,eth2"), Some("eth1")),
            (Some("^ib,eth"), Some("docker0")),
            (Some("^=ib0,eth10"), Some("eth1")),
            (Some("=eth1:0"), Some("eth1")),
            (Some("lo"), Some("lo")),
            (Some("=eth"), None),
        ] {
            assert_eq!(best(&usable, list, false).map(|(name, _)| name), expected, "{list:?}");
        }
        let both = [usable[3], ("eth1", "2001:db8::1".parse().unwrap())];
        assert_eq!([false, true].map(|ipv6| best(&both, None, ipv6)), both.map(Some));
    }
}

//! NCCL's lists of protocols and algorithms, and the choice of a protocol by size.

use std::fmt;
use std::str::FromStr;

use crate::collective::NAMES;
use crate::types::Protocol;
use crate::{Error, Operation, Result};

/// For each operation, a bit for each allowed name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Allowed([u8; NAMES.len()]);

impl Allowed {
    const EVERYTHING: Self = Self([u8::MAX; _]);

    /// Reads `ring,tree;allreduce:^tree`.
    fn parse(text: &str, names: &[&str]) -> Result<Self> {
        let mut allowed = Self::EVERYTHING;
        for (position, entry) in
            text.split(';').filter(|entry| !entry.trim().is_empty()).enumerate()
        {
            match entry.split_once(':') {
                None if position == 0 => allowed = Self([parse_list(entry, names)?; _]),
                None => return Err(Error::argument("only the first list may lack an operation")),
                Some((operation, list)) => {
                    for index in operations_named(operation)? {
                        allowed.0[index] = parse_list(list, names)?;
                    }
                }
            }
        }
        Ok(allowed)
    }

    #[inline]
    fn of(&self, operation: Operation) -> u8 {
        self.0[usize::from(operation.parts().0)]
    }

    /// Keeps only the `usable` names. An operation that is allowed none of them may use all.
    fn among(self, usable: u8) -> Self {
        Self(self.0.map(|mask| if mask & usable == 0 { usable } else { mask & usable }))
    }
}

/// A bit for each of `names` in a list, which a leading `^` inverts.
fn parse_list(list: &str, names: &[&str]) -> Result<u8> {
    let (list, inverted) = list.trim().strip_prefix('^').map_or((list, false), |rest| (rest, true));
    let mut mask = 0;
    for word in list.split(',').map(str::trim).filter(|word| !word.is_empty()) {
        let index = names.iter().position(|name| name.eq_ignore_ascii_case(word));
        mask |= 1
            << index.ok_or_else(|| {
                Error::argument(format!("{word:?} is not one of {}", names.join(", ")))
            })?;
    }
    Ok(if inverted { !mask } else { mask })
}

/// A send and its receive must choose the same protocol, so both are named `sendrecv`.
fn operations_named(word: &str) -> Result<Vec<usize>> {
    let names = NAMES.map(|name| match name {
        "send" | "recv" => "sendrecv".to_owned(),
        _ => name.replace('_', ""),
    });
    let found: Vec<_> =
        (0..names.len()).filter(|index| names[*index].eq_ignore_ascii_case(word.trim())).collect();
    match found.is_empty() {
        true => Err(Error::argument(format!(
            "{word:?} is not one of {}",
            names[..names.len() - 1].join(", ")
        ))),
        false => Ok(found),
    }
}

/// The protocols that may be used, parsed from a list like `NCCL_PROTO`'s. The default is all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocols(Allowed);

impl Default for Protocols {
    fn default() -> Self {
        Self(Allowed::EVERYTHING)
    }
}

impl FromStr for Protocols {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(Allowed::parse(text, &Protocol::NAMES)?).among(&Protocol::ALL))
    }
}

impl Protocols {
    /// Keeps only the protocols that a route supports. An operation left with none may use all of
    /// them.
    pub(crate) fn among(self, usable: &[Protocol]) -> Self {
        Self(self.0.among(usable.iter().fold(0, |mask, protocol| mask | protocol.bit())))
    }

    /// The first allowed protocol whose limit holds `bytes`, or else the last allowed one.
    #[inline]
    pub(crate) fn choose(&self, operation: Operation, bytes: usize, limits: Limits) -> Protocol {
        let allows = |protocol: Protocol| self.0.of(operation) & protocol.bit() != 0;
        let fits = |limit| limit > 0 && bytes <= limit;
        if allows(Protocol::Ll) && fits(limits.ll) {
            Protocol::Ll
        } else if allows(Protocol::Ll128) && (fits(limits.ll128) || !allows(Protocol::Simple)) {
            Protocol::Ll128
        } else if allows(Protocol::Simple) {
            Protocol::Simple
        } else {
            Protocol::Ll
        }
    }
}

/// The largest block, in bytes, that uses each protocol. 0 disables the protocol, and `None` is the
/// route's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Thresholds {
    pub ll: Option<usize>,
    pub ll128: Option<usize>,
}

/// [`Thresholds`] with the defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub ll: usize,
    pub ll128: usize,
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LL {}, LL128 {}", self.ll, self.ll128)
    }
}

impl Thresholds {
    #[inline]
    pub(crate) fn or(self, measured: Limits) -> Limits {
        Limits { ll: self.ll.unwrap_or(measured.ll), ll128: self.ll128.unwrap_or(measured.ll128) }
    }
}

/// The algorithms that may be used, parsed from a list like `NCCL_ALGO`'s. The default is all.
///
/// `Ring` stands for those that move the fewest bytes. `Tree` and `PAT` both stand for those whose
/// steps are logarithmic in the ranks. A list with none of the three leaves the choice open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Algorithms(Allowed);

const ALGORITHMS: [&str; 7] =
    ["Ring", "Tree", "PAT", "CollnetChain", "CollnetDirect", "NVLS", "NVLSTree"];
const RING: u8 = 0b001;
const LOGARITHMIC: u8 = 0b110;

impl Default for Algorithms {
    fn default() -> Self {
        Self(Allowed::EVERYTHING.among(RING | LOGARITHMIC))
    }
}

impl FromStr for Algorithms {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(Allowed::parse(text, &ALGORITHMS)?.among(RING | LOGARITHMIC)))
    }
}

impl Algorithms {
    pub(crate) fn are_unrestricted(&self) -> bool {
        self.0.0.iter().all(|mask| mask & RING != 0 && mask & LOGARITHMIC != 0)
    }

    pub(crate) fn choose_ring(&self, operation: Operation, ring_is_better: bool) -> bool {
        let allowed = self.0.of(operation);
        allowed & LOGARITHMIC == 0 || allowed & RING != 0 && ring_is_better
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ReduceOp;
    use crate::types::Protocol::*;

    const SUM: Operation = Operation::AllReduce { op: ReduceOp::Sum };

    #[test]
    fn sizes_and_lists_choose_the_protocol() {
        let limits = Limits { ll: 10, ll128: 100 };
        for (list, operation, expected) in [
            ("ll,LL128,simple", SUM, [Ll, Ll128, Ll128, Simple]),
            ("LL", SUM, [Ll; 4]),
            ("LL128", SUM, [Ll128; 4]),
            ("Simple", SUM, [Simple; 4]),
            ("^LL128", SUM, [Ll, Simple, Simple, Simple]),
            ("^Simple", SUM, [Ll, Ll128, Ll128, Ll128]),
            ("LL;allreduce:^LL", SUM, [Ll128, Ll128, Ll128, Simple]),
            ("LL;allreduce:^LL", Operation::AllGather, [Ll; 4]),
            ("SendRecv:Simple", Operation::Recv { peer: 0 }, [Simple; 4]),
        ] {
            let protocols: Protocols = list.parse().unwrap();
            let chosen = [10, 11, 100, 101].map(|bytes| protocols.choose(operation, bytes, limits));
            assert_eq!(chosen, expected, "{list}");
        }
    }

    #[test]
    fn a_link_without_a_protocol_uses_those_that_it_has() {
        let limits = Limits { ll: 0, ll128: 100 };
        for protocols in [Protocols::default(), "allreduce:LL128".parse().unwrap()] {
            assert_eq!(protocols.among(&[Ll, Simple]).choose(SUM, 50, limits), Simple);
        }
    }

    #[test]
    fn lists_force_an_algorithm_or_leave_it_open() {
        for (list, is_open, rings) in [
            ("^NVLS", true, [false, true]),
            ("allreduce:NVLS", true, [false, true]),
            ("Ring,;", false, [true, true]),
            ("Ring", false, [true, true]),
            ("ring;allreduce:tree,nvls", false, [false, false]),
        ] {
            let algorithms: Algorithms = list.parse().unwrap();
            assert_eq!(algorithms.are_unrestricted(), is_open, "{list}");
            assert_eq!(
                [false, true].map(|large| algorithms.choose_ring(SUM, large)),
                rings,
                "{list}"
            );
        }
    }
}

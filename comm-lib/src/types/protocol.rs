use std::fmt;

/// How a receiver learns that data has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// Every 8 bytes hold a flag and 4 bytes of data.
    Ll = 0,
    /// Every 128 bytes hold a flag and 120 bytes of data.
    Ll128 = 1,
    /// One flag follows all the data.
    Simple = 2,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Ll, Self::Ll128, Self::Simple];
    pub const NAMES: [&str; 3] = ["LL", "LL128", "Simple"];

    pub const fn bit(self) -> u8 {
        1 << self as u8
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize])
    }
}

//! `ncclConfig_t` and `ncclCollConfig_t`.

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::time::Duration;

use comm_lib::internal::{log_setting, switch, variable};
use comm_lib::{Config, Result, warn};

use crate::ffi::{CText, Event, UserCall, Versioned};
use crate::result::{ensure, invalid_argument};

const MAGIC: u32 = 0xcafe_beef;
/// How long a communicator's first operation waits for the stream's earlier work. In NCCL that
/// call blocks to connect, and PyTorch's NaN check relies on it to report an earlier GPU fault.
const FIRST_CALL_WAIT: Duration = Duration::from_secs(1);

pub type ConfigPtr = Option<Versioned<RawConfig>>;
pub type CollConfigPtr = Option<Versioned<RawCollConfig>>;

/// An integer field, which is `NCCL_CONFIG_UNDEF_INT` unless the caller has set it.
#[repr(transparent)]
#[derive(PartialEq)]
struct IntField(c_int);

impl Default for IntField {
    fn default() -> Self {
        Self(c_int::MIN)
    }
}

impl IntField {
    /// Checks the value, and logs it under NCCL's `label` for the field.
    fn read(self, name: &str, label: &str, range: RangeInclusive<c_int>) -> Result<Option<c_int>> {
        let (value, (min, max)) = (self.0, range.into_inner());
        let error = |limit| format!("the config's {name} is {value}, and must be at {limit}");
        match value {
            _ if self == Self::default() => return Ok(None),
            _ if value < min => return Err(invalid_argument(error(format!("least {min}")))),
            _ if value > max => return Err(invalid_argument(error(format!("most {max}")))),
            _ => log_setting(format_args!("config: {label} is {value}")),
        }
        Ok(Some(value))
    }
}

/// The start of `ncclConfig_t`. Its later fields tune features that comm-lib does not have.
#[repr(C)]
#[derive(Default)]
pub struct RawConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: IntField,
    cga_cluster_size: IntField,
    min_ctas: IntField,
    max_ctas: IntField,
    net_name: CText,
    split_share: IntField,
    traffic_class: IntField,
    comm_name: CText,
}

impl RawConfig {
    fn read(config: Versioned<Self>) -> Result<Self> {
        let mut config = config.read();
        ensure(config.magic == MAGIC, "the config was not set up with NCCL_CONFIG_INITIALIZER")?;
        // In these NCCL releases, the struct ends in padding where a later release has a field.
        match config.version {
            ..21700 => config.cga_cluster_size = IntField::default(),
            21700..22500 => config.traffic_class = IntField::default(),
            _ => {}
        }
        Ok(config)
    }
}

/// The settings of an `ncclConfig_t` that have an effect.
#[derive(Clone, Copy, Default)]
pub struct CommOptions {
    pub is_non_blocking: bool,
    max_blocks: Option<NonZeroUsize>,
}

impl CommOptions {
    /// A null config gives the defaults. `NCCL_COMM_BLOCKING` overrides the config.
    pub fn read(config: ConfigPtr) -> Result<Self> {
        const MAX: c_int = c_int::MAX;
        let raw = config.map(RawConfig::read).transpose()?.unwrap_or_default();
        let blocking = raw.blocking.read("blocking", "Blocking", 0..=1)?;
        let max_ctas = raw.max_ctas.read("maxCTAs", "Max CTAs", 1..=MAX)?;
        raw.min_ctas.read("minCTAs", "Min CTAs (no effect)", 1..=max_ctas.unwrap_or(MAX))?;
        raw.cga_cluster_size.read("cgaClusterSize", "CGA cluster size (no effect)", 0..=MAX)?;
        raw.split_share.read("splitShare", "Split share (no effect)", 0..=1)?;
        raw.traffic_class.read("trafficClass", "Traffic class (no effect)", c_int::MIN..=MAX)?;
        if let Some(name) = raw.net_name.read().filter(|name| !name.eq_ignore_ascii_case("Socket"))
        {
            warn(format_args!("the config's netName is {name:?}, but the only network is Socket"));
        }
        if let Some(name) = raw.comm_name.read() {
            log_setting(format_args!("config: Comm name is {name}"));
        }
        let env_blocking = variable("NCCL_COMM_BLOCKING").and_then(|text| switch(&text));
        let is_non_blocking = !env_blocking.unwrap_or(blocking != Some(0));
        let max_blocks = max_ctas.and_then(|ctas| NonZeroUsize::new(ctas as usize));
        Ok(Self { is_non_blocking, max_blocks })
    }

    /// Adds these options to a config from the environment, whose own settings win.
    pub fn apply(self, mut config: Config) -> Config {
        config.max_blocks = config.max_blocks.or(self.max_blocks);
        config.first_call_wait = FIRST_CALL_WAIT;
        config
    }
}

/// `ncclCollConfig_t`. Only `max_ctas` and the event have an effect.
#[repr(C)]
#[derive(Default)]
pub struct RawCollConfig {
    size: usize,
    magic: u32,
    version: u32,
    ext: usize,
    min_ctas: IntField,
    max_ctas: IntField,
    /// From `nvlsCTAs` to `userProfilerTag`.
    ignored: [u64; 4],
    launch_completion_event: Event,
}

impl RawCollConfig {
    pub fn apply(self, call: UserCall) -> Result<UserCall> {
        ensure(self.magic == MAGIC, "the config was not set up with NCCL_COLLCONFIG_INITIALIZER")?;
        let max_blocks = usize::try_from(self.max_ctas.0).ok().and_then(NonZeroUsize::new);
        Ok(call.with_config(max_blocks, self.launch_completion_event))
    }
}

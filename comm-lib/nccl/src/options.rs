//! `ncclConfig_t` and `ncclCollConfig_t`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::num::NonZeroUsize;
use std::ptr::{null, null_mut};
use std::time::Duration;

use comm_lib::internal::{log_setting, switch, variable};
use comm_lib::{Call, Config, Result, warn};

use crate::status::invalid;

const MAGIC: u32 = 0xcafe_beef;
const UNDEFINED: c_int = c_int::MIN;
const BLOCKING: &str = "NCCL_COMM_BLOCKING";
/// NCCL's first call blocks while it connects, and PyTorch's NaN check relies on a fault that
/// came before it being reported there.
const FIRST_CALL_WAIT: Duration = Duration::from_secs(1);

/// The fields that are read. Later ones tune hardware and features that comm-lib does not use.
#[repr(C)]
pub struct RawConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    network: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    name: *const c_char,
}

impl RawConfig {
    const UNSET: Self = Self {
        size: 0,
        magic: 0,
        version: 0,
        blocking: UNDEFINED,
        cluster_size: UNDEFINED,
        min_blocks: UNDEFINED,
        max_blocks: UNDEFINED,
        network: null(),
        split_share: UNDEFINED,
        traffic_class: UNDEFINED,
        name: null(),
    };

    unsafe fn read(given: *const Self) -> Result<Self> {
        // SAFETY: the crate's conditions.
        let mut config = unsafe { read_over(Self::UNSET, given) };
        if config.magic != MAGIC {
            return Err(invalid("the config was not set up with NCCL_CONFIG_INITIALIZER"));
        }
        // In these releases, the struct's padding lies where a later field does.
        match config.version {
            ..21700 => config.cluster_size = UNDEFINED,
            21700..22500 => config.traffic_class = UNDEFINED,
            _ => {}
        }
        Ok(config)
    }
}

/// The caller's struct is shorter if its header is older.
unsafe fn read_over<T>(mut defaults: T, given: *const T) -> T {
    // SAFETY: every release's struct starts with its size, and any bytes are valid in ours.
    unsafe {
        let size = given.cast::<usize>().read().min(size_of::<T>());
        given.cast::<u8>().copy_to((&raw mut defaults).cast(), size);
    }
    defaults
}

/// The options of one collective. Those that are not named choose among what comm-lib lacks.
#[repr(C)]
pub struct RawCallConfig {
    size: usize,
    magic: u32,
    version: u32,
    extensions: usize,
    min_blocks: c_int,
    max_blocks: c_int,
    unread: [u64; 4],
    launch_event: *mut c_void,
}

impl RawCallConfig {
    const UNSET: Self = Self {
        size: 0,
        magic: 0,
        version: 0,
        extensions: 0,
        min_blocks: UNDEFINED,
        max_blocks: UNDEFINED,
        unread: [0; _],
        launch_event: null_mut(),
    };

    #[inline]
    pub unsafe fn apply(given: *const Self, call: Call) -> Result<Call> {
        if given.is_null() {
            return Ok(call);
        }
        // SAFETY: the crate's conditions.
        let config = unsafe { read_over(Self::UNSET, given) };
        if config.magic != MAGIC {
            return Err(invalid("the config was not set up with NCCL_COLLCONFIG_INITIALIZER"));
        }
        let most = usize::try_from(config.max_blocks).ok().and_then(NonZeroUsize::new);
        Ok(most
            .map_or(call, |most| call.with_max_blocks(most))
            .with_launch_event(config.launch_event))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub is_non_blocking: bool,
    max_blocks: Option<NonZeroUsize>,
}

/// `names` are the field's, and NCCL's words for it in the log.
fn number(value: c_int, names: (&str, &str), allowed: (c_int, c_int)) -> Result<Option<c_int>> {
    let ((field, words), (least, most)) = (names, allowed);
    match value {
        UNDEFINED => return Ok(None),
        _ if value < least => {
            return Err(invalid(format!(
                "the config's {field} is {value}, and must be at least {least}"
            )));
        }
        _ if value > most => {
            return Err(invalid(format!(
                "the config's {field} is {value}, and must be at most {most}"
            )));
        }
        _ => log_setting(format_args!("config: {words} is {value}")),
    }
    Ok(Some(value))
}

impl Options {
    /// A null config has the defaults. The environment outranks it.
    pub unsafe fn read(given: *const RawConfig) -> Result<Self> {
        let raw = match given.is_null() {
            true => RawConfig::UNSET,
            // SAFETY: the crate's conditions.
            false => unsafe { RawConfig::read(given) }?,
        };
        let blocking = number(raw.blocking, ("blocking", "Blocking"), (0, 1))?;
        let most = number(raw.max_blocks, ("maxCTAs", "Max CTAs"), (1, c_int::MAX))?;
        number(
            raw.min_blocks,
            ("minCTAs", "Min CTAs (no effect)"),
            (1, most.unwrap_or(c_int::MAX)),
        )?;
        number(
            raw.cluster_size,
            ("cgaClusterSize", "CGA cluster size (no effect)"),
            (0, c_int::MAX),
        )?;
        number(raw.split_share, ("splitShare", "Split share (no effect)"), (0, 1))?;
        number(
            raw.traffic_class,
            ("trafficClass", "Traffic class (no effect)"),
            (UNDEFINED, c_int::MAX),
        )?;

        let text = |text: *const c_char| {
            // SAFETY: the config's texts end with a NUL.
            (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
        };
        if let Some(network) = text(raw.network).filter(|name| !name.eq_ignore_ascii_case("Socket"))
        {
            warn(format_args!(
                "the config's netName is {network:?}, but the only network is Socket"
            ));
        }
        text(raw.name).inspect(|name| log_setting(format_args!("config: Comm name is {name}")));

        let from_variable = variable(BLOCKING).and_then(|text| switch(&text));
        let is_non_blocking = from_variable.map_or(blocking == Some(0), |blocks| !blocks);
        let max_blocks = most.and_then(|most| NonZeroUsize::new(most as usize));
        Ok(Self { is_non_blocking, max_blocks })
    }

    /// `config` is the environment's.
    pub fn applied_to(self, mut config: Config) -> Config {
        config.max_blocks = config.max_blocks.or(self.max_blocks);
        config.first_call_wait = FIRST_CALL_WAIT;
        config
    }
}

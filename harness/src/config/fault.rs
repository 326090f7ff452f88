//! The value of `--inject`.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::preload::layout::{FaultKind, Operation};
use harness_triage::duration::Time;
use harness_triage::error::{Error, Result};

const DEFAULT_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Fault {
    kind: FaultKind,
    rank: u32,
    call: u64,
    /// `None` for any collective.
    operation: Option<Operation>,
    delay: Option<Duration>,
}

impl Fault {
    /// As the preload library reads it.
    pub fn fields(&self) -> String {
        let Self { kind, rank, call, operation, delay } = self;
        let (operation, delay) =
            (operation.map_or("-", Operation::name), delay.unwrap_or(DEFAULT_DELAY));
        format!("{} {rank} {call} {operation} {} {self}", kind.name(), delay.as_millis())
    }

    pub fn why_never_fired(&self) -> String {
        let Self { rank, call, operation, .. } = self;
        let operation = operation.map_or("collective", Operation::name);
        format!(
            "--inject {self} never fired: in no test did rank {rank} reach {operation} #{call} of a shared libnccl or librccl, or another fault came first"
        )
    }
}

impl std::str::FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        let (kind, settings) = text.split_once(':').unwrap_or((&text, ""));
        let Some(kind) = FaultKind::named(kind.trim()) else {
            bail!(Usage, "expected KIND:rank=R,call=N, where KIND is error, kill, hang or delay");
        };
        let (mut rank, mut call, mut operation, mut delay) = (None, None, None, None);
        for setting in settings.split(',').filter(|setting| !setting.trim().is_empty()) {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            let (name, value) = (name.trim(), value.trim());
            let invalid =
                |expected: &str| error!(Usage, "`{name}` is {value:?}, and must be {expected}");
            let is_repeated = match name {
                "rank" => {
                    rank.replace(value.parse().map_err(|_| invalid("a number from 0"))?).is_some()
                }
                "call" => {
                    let number = value.parse().ok().filter(|number| *number > 0);
                    call.replace(number.ok_or_else(|| invalid("a number from 1"))?).is_some()
                }
                "op" => {
                    let named = Operation::named(value).filter(|named| named.is_message());
                    operation.replace(named.ok_or_else(|| invalid("send or recv"))?).is_some()
                }
                "time" if kind == FaultKind::Delay => delay
                    .replace(value.parse::<Time>().map_err(|_| invalid("a time, such as 2s"))?.0)
                    .is_some(),
                "time" => bail!(Usage, "`time` is only for a delay"),
                _ => {
                    bail!(Usage, "there is no setting `{name}`; there are rank, call, op and time")
                }
            };
            if is_repeated {
                bail!(Usage, "`{name}` is given twice");
            }
        }
        let (Some(rank), Some(call)) = (rank, call) else {
            bail!(Usage, "a fault needs a rank and a call, as in {}:rank=1,call=3", kind.name());
        };
        Ok(Self { kind, rank, call, operation, delay })
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:rank={},call={}", self.kind.name(), self.rank, self.call)?;
        self.operation.iter().try_for_each(|operation| write!(f, ",op={}", operation.name()))?;
        let time =
            self.delay.map(|delay| humantime::format_duration(delay).to_string().replace(' ', ""));
        time.iter().try_for_each(|time| write!(f, ",time={time}"))
    }
}

impl TryFrom<String> for Fault {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Fault> for String {
    fn from(fault: Fault) -> Self {
        fault.to_string()
    }
}

//! What a failed test's ranks were doing.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RankReport {
    /// The likeliest cause, such as `rank 2 died first, after all_reduce #40`.
    pub cause: Option<String>,
    /// The ranks' last calls. Ranks that made the same calls share a column.
    pub columns: Vec<CallColumn>,
    /// How many ranks made yet other calls.
    pub ranks_without_column: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CallColumn {
    /// Like `ranks 0, 1, 3`.
    pub ranks: String,
    /// The oldest first. Nulls keep the call that matters in the same row of every column.
    pub calls: Vec<Option<LastCall>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct LastCall {
    /// Like `all_reduce #41 (512 x float32, sum)`.
    pub call: String,
    /// Like `finished` or `waits here`.
    pub state: String,
    /// Whether the ranks wait in it, or disagree about it.
    pub is_marked: bool,
}

impl RankReport {
    /// `message`, followed by the cause.
    pub fn added_to(&self, message: &str) -> String {
        match &self.cause {
            Some(cause) if !message.ends_with(cause) => format!("{message}: {cause}"),
            _ => message.to_owned(),
        }
    }
}

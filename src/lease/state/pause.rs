//! A time in which a scope starts no task.

use serde::{Deserialize, Serialize};

use crate::lease::clock::Millis;

const OPERATORS_CAUSE: &str = "an operator paused it";

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(from = "StoredPause")]
pub(crate) struct Pause {
    pub(crate) kind: PauseKind,
    /// Without one, it lasts until `resume`.
    pub(crate) until: Option<Millis>,
    pub(crate) cause: String,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PauseKind {
    Operator,
    Breaker,
    /// The handler can't be called.
    Handler,
    /// The API has said to wait, or throttles every call. A kind that a later release adds is waited out alike.
    #[serde(rename = "vendor", other)]
    Api,
}

/// Older items have no kind.
#[derive(Deserialize)]
struct StoredPause {
    kind: Option<PauseKind>,
    until: Option<Millis>,
    cause: String,
}

impl From<StoredPause> for Pause {
    fn from(StoredPause { kind, until, cause }: StoredPause) -> Self {
        let kind = kind.unwrap_or_else(|| {
            // An older worker drops the kind when it rewrites an item, so the cause may be in either wording.
            let wording = cause.replace("circuit breaker", "breaker");
            if cause == OPERATORS_CAUSE {
                PauseKind::Operator
            } else if wording.starts_with("the breaker's probe") || wording.contains("in a row opened the breaker") {
                PauseKind::Breaker
            } else {
                PauseKind::Api
            }
        });
        Self { kind, until, cause }
    }
}

impl Pause {
    pub(crate) fn by_operator(until: Option<Millis>) -> Self {
        Self { kind: PauseKind::Operator, until, cause: OPERATORS_CAUSE.to_owned() }
    }

    pub(crate) fn end(&self) -> Millis {
        self.until.unwrap_or(Millis::MAX)
    }
}

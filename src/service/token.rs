//! The token that stands for one task.

use std::fmt;
use std::sync::Arc;

/// The right to answer one task. `Debug` hides it, so that it stays out of logs.
#[derive(Clone, PartialEq, Eq)]
pub struct TaskToken(Arc<str>);

impl TaskToken {
    /// Wraps a token as Step Functions issued it.
    pub fn new(token: impl AsRef<str>) -> Self {
        Self(token.as_ref().into())
    }

    /// The token as Step Functions issued it, for the AWS CLI or another SDK.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for TaskToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TaskToken(..)")
    }
}

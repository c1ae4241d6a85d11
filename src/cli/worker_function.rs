//! The Lambda function of a deployed worker, which `--worker` or `--stack` selects.

use std::time::Duration;

#[cfg_attr(not(feature = "functions"), expect(dead_code))]
pub(super) struct Function {
    pub(super) name: String,
    pub(super) region: String,
    pub(super) timeout: Duration,
}

//! The failure for a process that answers more than it may.

use std::fmt::Display;

use crate::config::ActivitySpec;
use crate::config::settings::BATCH_SIZE;
use crate::handler::{Failure, names, too_large};

pub(crate) fn answer_too_large(bytes: impl Display, spec: &ActivitySpec) -> Failure {
    let limit = spec.max_output_bytes();
    let cause = match (spec.batch, &spec.payload_bucket) {
        (Some(batch), _) => format!(
            "the reply to a batch is {bytes} bytes and the limit is {limit}; lower {BATCH_SIZE}, which is {}",
            batch.size
        ),
        (None, Some(_)) => {
            format!("the output is {bytes} bytes and the limit is {limit}; store it yourself and return where it is")
        }
        (None, None) => return too_large(bytes),
    };
    Failure::new(names::OUTPUT_TOO_LARGE, cause)
}

//! The plain values that every other part shares.

mod arn;
mod deadlines;
mod error;
mod json;
mod limits;
#[cfg(feature = "stand-in")]
pub(crate) mod states;
mod summary;
pub(crate) mod timestamp;
mod token;

#[cfg(feature = "stand-in")]
pub(crate) use arn::is_name;
pub(crate) use arn::{Arn, Resource};
pub(crate) use deadlines::{Cutoff, Deadlines, REPLY_MARGIN, Stop, before, deadline_after, sleep_until_some};
pub(crate) use error::chain;
pub use error::{Error, ErrorKind};
pub(crate) use json::Fields;
pub(crate) use limits::{
    MAX_CAUSE_BYTES, MAX_ERROR_BYTES, MAX_PAYLOAD_BYTES, MAX_TOKEN_BYTES, MAX_WORKER_NAME_BYTES, cut,
};
pub(crate) use summary::TaskOutcome;
pub use summary::{Stopped, Summary};
pub use token::TaskToken;

//! RFC 3339 times, by the SDK's own type.

use std::time::SystemTime;

use aws_sdk_sfn::primitives::{DateTime, DateTimeFormat};

pub(crate) fn epoch_seconds(text: &str) -> Option<i64> {
    DateTime::from_str(text, DateTimeFormat::DateTimeWithOffset).ok().map(|time| time.secs())
}

pub(crate) fn format(time: SystemTime) -> Option<String> {
    DateTime::from(time).fmt(DateTimeFormat::DateTime).ok()
}

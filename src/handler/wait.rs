//! Reads how long a vendor says to wait, in the forms that vendors write.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_sdk_sfn::primitives::{DateTime, DateTimeFormat};

/// No wait is 31 years long, so a number from here on is a time since 1970.
const FIRST_EPOCH_SECOND: f64 = 1e9;
const FIRST_EPOCH_MILLISECOND: f64 = 1e12;
/// An error's message may be long, and only its start is the wait.
const MAX_WORDS: usize = 6;

/// The wait that `text` starts with. A time that has passed is no wait.
pub(super) fn read(text: &str, now: SystemTime) -> Option<Duration> {
    let words = Vec::from_iter(text.split_whitespace().take(MAX_WORDS));
    // The longest start first, so that "2 minutes" is not taken for 2 seconds.
    (1..=words.len()).rev().find_map(|count| {
        let start = words[..count].join(" ");
        let start = start.trim_start_matches(['"', '\'']).trim_end_matches(['.', ',', ';', ':', '!', '"', '\'']);
        as_number(start, now).or_else(|| as_date(start, now)).or_else(|| humantime::parse_duration(start).ok())
    })
}

fn as_number(text: &str, now: SystemTime) -> Option<Duration> {
    let number: f64 = text.parse().ok()?;
    let since_1970 = match number {
        ..FIRST_EPOCH_SECOND => return Duration::try_from_secs_f64(number).ok(),
        ..FIRST_EPOCH_MILLISECOND => number,
        _ => number / 1_000.0,
    };
    let time = UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(since_1970).ok()?)?;
    Some(time.duration_since(now).unwrap_or_default())
}

fn as_date(text: &str, now: SystemTime) -> Option<Duration> {
    let with_zone = DateTime::from_str(text, DateTimeFormat::HttpDate)
        .or_else(|_| DateTime::from_str(&text.replacen(' ', "T", 1), DateTimeFormat::DateTimeWithOffset));
    let time = match with_zone {
        Ok(time) => SystemTime::try_from(time).ok()?,
        // Without a zone it is taken for UTC.
        Err(_) => humantime::parse_rfc3339_weak(text).ok()?,
    };
    Some(time.duration_since(now).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_as_vendors_write_it() {
        // 2026-10-21T07:27:00Z
        let now = UNIX_EPOCH + Duration::from_secs(1_792_567_620);
        for (text, seconds) in [
            ("30", Some(30.0)),
            (" 2.5s. Busy", Some(2.5)),
            ("30 seconds, please", Some(30.0)),
            ("30: the vendor is busy", Some(30.0)),
            ("2 minutes", Some(120.0)),
            ("500ms", Some(0.5)),
            ("6m0s", Some(360.0)),
            ("1h2m3.5s", Some(3_723.5)),
            ("Wed, 21 Oct 2026 07:28:00 GMT", Some(60.0)),
            ("2026-10-21T07:28:00Z", Some(60.0)),
            ("2026-10-21T09:28:00.500+02:00", Some(60.5)),
            ("2026-10-21 07:28:00+00:00", Some(60.0)),
            ("2026-10-21 07:28:00", Some(60.0)),
            ("2020-01-01T00:00:00Z", Some(0.0)),
            ("1792567680", Some(60.0)),
            ("1792567680000", Some(60.0)),
            ("2026-10-21", None),
            ("-5", None),
            ("NaN", None),
            ("soon", None),
            ("", None),
        ] {
            assert_eq!(read(text, now).map(|wait| wait.as_secs_f64()), seconds, "{text:?}");
        }
    }
}

//! Parses how long the API says to wait, in the forms that APIs commonly use.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_sdk_sfn::primitives::{DateTime, DateTimeFormat};

/// No wait is 31 years long, so a number from here on is a time since 1970.
const FIRST_EPOCH_SECOND: f64 = 1e9;
/// An API writes one of these before its wait, in the middle of a sentence.
const ADVICE: [&str; 3] = ["try again in ", "retry in ", "retry after "];
/// An error's message may be long, and only its start is the wait.
const MAX_WORDS: usize = 6;

/// The wait that `text` starts with. A time in the past gives a wait of zero.
pub(super) fn read(text: &str, now: SystemTime) -> Option<Duration> {
    let words = Vec::from_iter(text.split_whitespace().take(MAX_WORDS));
    // A handler may pass on its client's whole message, like "429 Client Error", where the number is no wait.
    let is_status = |start: &str| words.len() > 1 && start.parse().is_ok_and(|it: u16| (400..600).contains(&it));
    let wait = prefixes(&words).filter(|start| !is_status(start)).find_map(|start| {
        as_number(&start, now).or_else(|| as_date(&start, now)).or_else(|| humantime::parse_duration(&start).ok())
    });
    wait.or_else(|| advised_in(text))
}

/// The wait in a sentence like "Please try again in 8s."
pub(super) fn advised_in(text: &str) -> Option<Duration> {
    let lower_case = text.to_ascii_lowercase();
    let (_, rest) = ADVICE.iter().find_map(|advice| lower_case.split_once(advice))?;
    prefixes(&Vec::from_iter(rest.split_whitespace().take(MAX_WORDS)))
        .find_map(|it| humantime::parse_duration(&it).ok())
}

/// The prefixes of `words`, longest first, so that "2 minutes" is not taken for 2 seconds.
fn prefixes(words: &[&str]) -> impl Iterator<Item = String> {
    (1..=words.len()).rev().map(|count| {
        let start = words[..count].join(" ");
        start.trim_start_matches(['"', '\'']).trim_end_matches(['.', ',', ';', ':', '!', '"', '\'']).to_owned()
    })
}

fn as_number(text: &str, now: SystemTime) -> Option<Duration> {
    let number: f64 = text.parse().ok()?;
    if number < FIRST_EPOCH_SECOND {
        return Duration::try_from_secs_f64(number).ok();
    }
    // It may count seconds, milliseconds, microseconds or nanoseconds.
    let in_seconds = [1.0, 1e3, 1e6, 1e9].map(|per_second| number / per_second);
    let since_1970 = in_seconds.into_iter().find(|seconds| *seconds < 1_000.0 * FIRST_EPOCH_SECOND)?;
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
    fn a_wait_is_read_as_apis_write_it() {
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
            ("1792567680000000", Some(60.0)),
            ("1792567680000000000", Some(60.0)),
            ("429", Some(429.0)),
            ("429 seconds", Some(429.0)),
            ("429 Client Error: Too Many Requests for url: https://vendor.test/", None),
            ("429: Too Many Requests", None),
            ("429 Slow down. Please try again in 250ms.", Some(0.25)),
            ("Busy. Please retry after 20 seconds. Ask for more.", Some(20.0)),
            ("Please try again in a while", None),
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

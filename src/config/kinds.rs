//! The kinds of value that a setting can have, and how each is read.

use std::time::Duration;

use super::echo::Echo;
use super::poll_mode::PollMode;
use crate::model::{Arn, Bucket, Resource};

/// No execution lasts longer than a year.
const MAX_SECONDS: f64 = 31_536_000.0;

pub(crate) trait Kind {
    type Value;

    /// Whether an entry of `WORKER_ACTIVITIES` may give it as a JSON list.
    const IS_LIST: bool = false;

    /// `text` is trimmed and not empty. The error says how to write it instead.
    fn parse(&self, text: &str) -> Result<Self::Value, String>;
}

/// Text that its reader checks further, if at all.
pub(crate) struct Text;

impl Kind for Text {
    type Value = String;

    fn parse(&self, text: &str) -> Result<String, String> {
        Ok(text.to_owned())
    }
}

pub(crate) struct Flag;

impl Kind for Flag {
    type Value = bool;

    fn parse(&self, text: &str) -> Result<bool, String> {
        text.to_ascii_lowercase().parse().map_err(|_| "use true or false".to_owned())
    }
}

/// A whole number. Where 0 is allowed, it turns the setting off.
pub(crate) struct Count {
    pub(super) least: usize,
    pub(super) most: usize,
}

impl Kind for Count {
    type Value = usize;

    fn parse(&self, text: &str) -> Result<usize, String> {
        let Self { least, most } = *self;
        match text.parse() {
            Ok(count) if (least..=most).contains(&count) => Ok(count),
            _ if least == 0 => Err(format!("use a whole number (0 is off) from 0 to {most}")),
            _ => Err(format!("use a whole number from {least} to {most}")),
        }
    }
}

/// When the circuit breaker opens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BreakerSetting {
    Off,
    AfterFailures(usize),
    /// After the usual number of failures, unless the states show that it would stall a Map.
    On,
}

/// A number of failures, `on` or `off`.
pub(crate) struct CountOrOn {
    pub(super) most: usize,
}

impl Kind for CountOrOn {
    type Value = BreakerSetting;

    fn parse(&self, text: &str) -> Result<BreakerSetting, String> {
        match (Count { least: 0, most: self.most }).parse(text) {
            Ok(0) => Ok(BreakerSetting::Off),
            Ok(failures) => Ok(BreakerSetting::AfterFailures(failures)),
            Err(_) if text.eq_ignore_ascii_case("on") => Ok(BreakerSetting::On),
            Err(_) if text.eq_ignore_ascii_case("off") => Ok(BreakerSetting::Off),
            Err(fix) => Err(format!("{fix}, or on or off")),
        }
    }
}

/// A limit that may be a fraction.
pub(crate) struct Amount {
    pub(super) least: f64,
    pub(super) most: f64,
}

impl Kind for Amount {
    type Value = f64;

    fn parse(&self, text: &str) -> Result<f64, String> {
        let Self { least, most } = *self;
        match text.parse() {
            Ok(amount) if (least..=most).contains(&amount) => Ok(amount),
            _ => Err(format!("leave it unset for no limit, or use a number from {least} to {most}")),
        }
    }
}

pub(crate) struct Seconds {
    pub(super) least: f64,
}

impl Kind for Seconds {
    type Value = Duration;

    fn parse(&self, text: &str) -> Result<Duration, String> {
        let least = self.least;
        match text.parse() {
            Ok(seconds) if (least..=MAX_SECONDS).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
            _ => Err(format!("use a number of seconds, like 2.5, from {least} to {MAX_SECONDS}")),
        }
    }
}

/// A span for which 0 means never.
pub(crate) struct SecondsOrOff {
    pub(super) least: f64,
}

impl Kind for SecondsOrOff {
    type Value = Option<Duration>;

    fn parse(&self, text: &str) -> Result<Option<Duration>, String> {
        if text.parse() == Ok(0.0) {
            return Ok(None);
        }
        Seconds { least: self.least }.parse(text).map(Some)
    }
}

/// A list of error names. A name may contain spaces, so only commas and line ends separate them.
pub(crate) struct ErrorNames;

impl Kind for ErrorNames {
    type Value = Vec<String>;

    const IS_LIST: bool = true;

    fn parse(&self, text: &str) -> Result<Vec<String>, String> {
        let names = text.split([',', '\n']).map(str::trim);
        Ok(names.filter(|name| !name.is_empty()).map(str::to_owned).collect())
    }
}

pub(crate) struct JsonPointer;

impl Kind for JsonPointer {
    type Value = String;

    fn parse(&self, text: &str) -> Result<String, String> {
        if !text.starts_with('/') {
            return Err("write a JSON pointer, which starts with a slash, like /order/id".to_owned());
        }
        Ok(text.to_owned())
    }
}

/// One or more, with commas.
pub(crate) struct JsonPointers;

impl Kind for JsonPointers {
    type Value = Vec<String>;

    const IS_LIST: bool = true;

    fn parse(&self, text: &str) -> Result<Vec<String>, String> {
        let mut pointers: Vec<String> = Vec::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            match pointers.last_mut() {
                // A key may have a comma in it.
                Some(last) if !part.contains('/') => *last = format!("{last},{part}"),
                _ => pointers.push(JsonPointer.parse(part.trim())?),
            }
        }
        // Nothing but commas gets the message of a bad pointer.
        if pointers.is_empty() { JsonPointer.parse(text).map(|one| vec![one]) } else { Ok(pointers) }
    }
}

pub(crate) struct EchoScope;

impl Kind for EchoScope {
    type Value = Echo;

    fn parse(&self, text: &str) -> Result<Echo, String> {
        match Flag.parse(text) {
            Ok(true) => Ok(Echo::AnyTask),
            Ok(false) => Ok(Echo::Off),
            Err(_) => Arn::parse(text, Resource::StateMachine)
                .map(Echo::TasksOf)
                .ok_or_else(|| "use true, false or the sample state machine's ARN".to_owned()),
        }
    }
}

pub(crate) struct BucketUrl;

impl Kind for BucketUrl {
    type Value = Bucket;

    fn parse(&self, text: &str) -> Result<Bucket, String> {
        Bucket::parse(text).ok_or_else(|| Bucket::FORM.to_owned())
    }
}

pub(crate) struct Mode;

impl Kind for Mode {
    type Value = PollMode;

    fn parse(&self, text: &str) -> Result<PollMode, String> {
        match text.to_lowercase().replace(['-', '_', ' '], "").as_str() {
            "release" => Ok(PollMode::Release),
            "wait" => Ok(PollMode::Wait),
            "hangup" => Ok(PollMode::HangUp),
            _ => Err("use release, wait or hang-up".to_owned()),
        }
    }
}

/// A DynamoDB table's name or ARN, or `off` for none.
pub(crate) struct TableName;

impl Kind for TableName {
    type Value = Option<String>;

    fn parse(&self, text: &str) -> Result<Option<String>, String> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        let name = match text.split_once(":table/") {
            Some((start, name)) if start.starts_with("arn:") => name,
            _ => text,
        };
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if !(3..=255).contains(&name.len()) || !name.chars().all(is_allowed) {
            return Err("give a DynamoDB table's name (3 to 255 letters, digits and _.-) or its ARN, or off".to_owned());
        }
        Ok(Some(text.to_owned()))
    }
}

/// A CloudWatch namespace, or `off` for none.
pub(crate) struct Namespace;

impl Kind for Namespace {
    type Value = Option<String>;

    fn parse(&self, text: &str) -> Result<Option<String>, String> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-_/#: ".contains(c);
        if text.len() > 255 || text.starts_with("AWS/") || !text.chars().all(is_allowed) {
            let fix = "use off, or up to 255 letters, digits, spaces and .-_/#: that don't start with AWS/";
            return Err(fix.to_owned());
        }
        Ok(Some(text.to_owned()))
    }
}

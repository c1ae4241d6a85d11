//! Estimates when an activity's backlog will be done, and says which limit slows it most.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::output::one_line;
use crate::config::ActivitySpec;
use crate::lease::{Millis, NOT_HELD, Recent, time_of};
use crate::service::backlog::Backlog;

/// Programs read this as JSON, so the field names must not change. A value that is not known is null.
#[derive(Serialize)]
pub(super) struct Forecast {
    waiting: Option<Waiting>,
    /// The recent rate, measured while there was a backlog.
    tasks_per_second: Option<f64>,
    seconds_left: Option<u64>,
    limited_by: Option<LimitedBy>,
    failures: BTreeMap<String, u64>,
    failures_since: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
struct Waiting {
    tasks: u64,
    longest_seconds: u64,
    at_least: bool,
    estimate: bool,
}

#[derive(Serialize)]
struct LimitedBy {
    reason: String,
    /// The fraction of the time for which this was the limit, from 0 to 1.
    share: f64,
}

impl Forecast {
    pub(super) fn new(
        spec: &ActivitySpec,
        backlog: Option<&Backlog>,
        recent: &Recent,
        is_paused: bool,
        now: Millis,
    ) -> Self {
        let waiting = backlog.map(|backlog| {
            let count = backlog.waiting.get(spec.arn.as_str()).copied().unwrap_or_default();
            Waiting {
                tasks: count.tasks.round() as u64,
                longest_seconds: count.since.map_or(0, |since| (now as f64 / 1_000.0 - since) as u64),
                at_least: backlog.is_partial,
                estimate: backlog.is_estimate,
            }
        });
        let tasks_per_second = recent.rate(now);
        let seconds_left = match (waiting, tasks_per_second) {
            (Some(Waiting { tasks: 0, at_least, estimate, .. }), _) => (!at_least && !estimate).then_some(0),
            (Some(Waiting { tasks, .. }), Some(rate)) if !is_paused => Some((tasks as f64 / rate).ceil() as u64),
            _ => None,
        };
        let holdup = recent.main_blocked_reason().filter(|_| tasks_per_second.is_some());
        let (failures, since) = recent.failures();
        Self {
            waiting,
            tasks_per_second,
            seconds_left,
            limited_by: holdup.map(|(reason, share)| LimitedBy { reason: reason.to_owned(), share }),
            failures: failures.into_iter().map(|(name, count)| (name.to_owned(), count)).collect(),
            failures_since: since.map(time_of),
        }
    }

    /// The forecast as text. `unknown` is shown if the waiting tasks could not be counted.
    pub(super) fn lines(&self, unknown: &str) -> Vec<String> {
        let mut lines = vec![format!("waiting: {}", self.waiting.map_or(unknown.to_owned(), Waiting::in_words))];
        if let Some(rate) = self.tasks_per_second {
            let (count, unit) = if rate < 0.1 { (rate * 3_600.0, "an hour") } else { (rate, "a second") };
            lines.push(format!("rate:    {count:.1} tasks {unit}"));
        }
        if let Some(waiting) = self.waiting.filter(|waiting| waiting.tasks > 0) {
            let left = match (self.seconds_left, self.tasks_per_second) {
                (Some(seconds), _) => {
                    format!("{} {}", if waiting.at_least { "at least" } else { "about" }, rounded(seconds))
                }
                (None, Some(_)) => "not known during a pause".to_owned(),
                (None, None) => {
                    "not known until a worker with a DynamoDB table has been running tasks for 20 seconds".to_owned()
                }
            };
            lines.push(format!("done in: {left}"));
        }
        lines.extend(self.limited_by.iter().map(|LimitedBy { reason, share }| match reason.as_str() {
            NOT_HELD => format!("limited: no limit held this queue back for {:.0}% of the time", share * 100.0),
            reason => format!("limited: by {}, {:.0}% of the time", one_line(reason), share * 100.0),
        }));
        if let Some(since) = self.failures_since.as_ref().filter(|_| !self.failures.is_empty()) {
            let mut failures = Vec::from_iter(&self.failures);
            failures.sort_by_key(|(_, count)| Reverse(**count));
            let each = Vec::from_iter(failures.iter().map(|(name, count)| format!("{count} with {}", one_line(name))));
            lines.push(format!("failed:  {}, since {since}", each.join(", ")));
        }
        lines
    }
}

impl Waiting {
    fn in_words(self) -> String {
        let Self { tasks, longest_seconds, at_least, estimate } = self;
        let how = match (at_least, estimate) {
            (true, _) if tasks == 0 => return "not known".to_owned(),
            (_, true) if tasks == 0 => return "no task in a sample of the running executions".to_owned(),
            _ if tasks == 0 => return "no task".to_owned(),
            (true, true) => "at least about ",
            (true, false) => "at least ",
            (false, true) => "about ",
            (false, false) => "",
        };
        let oldest = if at_least || estimate { "at least " } else { "" };
        format!("{how}{tasks} task(s), the oldest for {oldest}{longest_seconds} s")
    }
}

/// Formats a duration, rounded to the minute if it is five minutes or more.
fn rounded(seconds: u64) -> impl std::fmt::Display {
    humantime::format_duration(Duration::from_secs(if seconds < 300 { seconds } else { (seconds + 30) / 60 * 60 }))
}

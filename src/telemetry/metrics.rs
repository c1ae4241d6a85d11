//! One activity's metrics, as lines in CloudWatch's embedded format.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::json;
use tokio::time::Instant;

use super::{CustomMetric, Unit, logs};
use crate::model::{Arn, Stopped, Summary, TaskOutcome, timestamp};

/// The format's limit on one array.
const MAX_VALUES: usize = 100;
/// A line may declare 100, and the worker has at most ten of its own in one.
const MAX_CUSTOM_METRICS: usize = 90;
/// CloudWatch's resolution, and so the longest that a count is held back.
const PERIOD: Duration = Duration::from_secs(60);

/// Takes each finished line.
pub(crate) type MetricsSink = Arc<dyn Fn(&str) + Send + Sync>;

pub(crate) struct Metrics {
    /// The namespace, and where lines go. Without it nothing is kept.
    output: Option<(String, MetricsSink)>,
    activity: Arn,
    counts: Summary,
    milliseconds: Vec<f64>,
    custom: BTreeMap<String, (Unit, Vec<f64>)>,
    pauses: u64,
    unwatched: u64,
    /// Of the latest pause that was counted.
    pause_cause: Option<String>,
    pace: Option<f64>,
    /// Until then releases are held back, so that an idle worker pays for no metric.
    has_had_task: bool,
    due: Option<Instant>,
}

impl Metrics {
    pub(crate) fn new(output: Option<(String, MetricsSink)>, activity: Arn) -> Self {
        Self {
            output,
            activity,
            counts: Summary::empty(Stopped::Idle),
            milliseconds: Vec::new(),
            custom: BTreeMap::new(),
            pauses: 0,
            unwatched: 0,
            pause_cause: None,
            pace: None,
            has_had_task: false,
            due: None,
        }
    }

    pub(crate) fn task_ended(&mut self, outcome: TaskOutcome, is_requeued: bool, duration: Duration, now: Instant) {
        self.has_had_task = true;
        self.counts.count(outcome);
        self.counts.requeued += u64::from(is_requeued);
        self.milliseconds.push(duration.as_micros() as f64 / 1_000.0);
        self.due.get_or_insert(now + PERIOD);
        if self.milliseconds.len() == MAX_VALUES {
            self.flush();
        }
    }

    pub(crate) fn record(&mut self, CustomMetric { name, value, unit }: CustomMetric, now: Instant) {
        self.due.get_or_insert(now + PERIOD);
        let (_, values) = self.custom.entry(name).or_insert((unit, Vec::new()));
        values.push(value);
        if values.len() == MAX_VALUES || self.custom.len() == MAX_CUSTOM_METRICS {
            self.flush();
        }
    }

    pub(crate) fn released(&mut self, now: Instant) {
        self.counts.releases += 1;
        if self.has_had_task {
            self.due.get_or_insert(now + PERIOD);
        }
    }

    pub(crate) fn paused(&mut self, cause: &str, now: Instant) {
        self.pause_cause = Some(cause.to_owned());
        self.pauses += 1;
        self.due = Some(now);
    }

    /// A machine that is not watched uses the activity.
    pub(crate) fn unwatched(&mut self, now: Instant) {
        self.unwatched += 1;
        self.due = Some(now);
    }

    /// The vendor's pace as a task ends.
    pub(crate) fn pace(&mut self, per_second: f64) {
        self.pace = Some(per_second);
    }

    /// Writes what has been held back for long enough, and says when to look again.
    pub(crate) fn flush_if_due(&mut self, now: Instant) -> Option<Instant> {
        if self.due? <= now {
            self.flush();
        }
        self.due
    }

    pub(crate) fn flush(&mut self) {
        if let (Some(_), Some((namespace, sink))) = (self.due.take(), &self.output) {
            sink(&self.line(namespace, SystemTime::now()));
        }
        let releases = if self.has_had_task { 0 } else { self.counts.releases };
        self.counts = Summary { releases, ..Summary::empty(Stopped::Idle) };
        self.pauses = 0;
        self.unwatched = 0;
        self.pause_cause = None;
        self.pace = None;
        self.milliseconds.clear();
        self.custom.clear();
    }

    fn line(&self, namespace: &str, now: SystemTime) -> String {
        let mut line = always_kept(now);
        line["Activity"] = json!(self.activity.name());
        let Summary { succeeded, failed, revoked, unreported, deferred, releases, requeued, .. } = self.counts;
        let counts = [
            ("Succeeded", succeeded),
            ("Failed", failed - requeued),
            ("Requeued", requeued),
            ("Revoked", revoked),
            ("Unreported", unreported),
            ("Deferred", deferred),
            ("Releases", if self.has_had_task { releases } else { 0 }),
            ("Paused", self.pauses),
            ("Unwatched", self.unwatched),
        ];
        // CloudWatch bills a metric for each hour in which it gets a value, even a zero.
        let counts =
            counts.into_iter().filter(|(_, count)| *count > 0).map(|(name, count)| (name, "Count", json!(count)));
        let durations =
            (!self.milliseconds.is_empty()).then(|| ("TaskDuration", "Milliseconds", json!(self.milliseconds)));
        let pace = self.pace.map(|pace| ("VendorPace", "Count/Second", json!(pace)));
        if let Some(cause) = &self.pause_cause {
            line["PauseCause"] = json!(cause);
        }
        let mut declared = Vec::new();
        // A handler may have had a metric of the same name before the worker did.
        let own = counts.chain(durations).chain(pace).filter(|(name, ..)| !self.custom.contains_key(*name));
        for (name, unit, value) in own {
            declared.push(json!({"Name": name, "Unit": unit}));
            line[name] = value;
        }
        for (name, (unit, values)) in &self.custom {
            declared.push(json!({"Name": name, "Unit": format!("{unit:?}")}));
            line[name] = json!(values);
        }
        line["_aws"] = json!({
            "Timestamp": now.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
            "CloudWatchMetrics": [{"Namespace": namespace, "Dimensions": [["Activity"]], "Metrics": declared}],
        });
        line.to_string()
    }
}

/// Lambda filters JSON lines by these two, and takes a line without them for INFO.
fn always_kept(now: SystemTime) -> serde_json::Value {
    json!({"level": logs::least_level_kept(), "timestamp": timestamp::format(now)})
}

/// Writes a handler's own line of embedded metrics, whatever the log's level and format.
#[cfg(feature = "runtimes")]
pub(crate) fn write_metrics(fields: serde_json::Map<String, serde_json::Value>) {
    let mut line = always_kept(SystemTime::now());
    fields.into_iter().for_each(|(name, value)| line[name] = value);
    super::write_line(&line.to_string());
}

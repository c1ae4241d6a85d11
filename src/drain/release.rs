//! Ending polls by sending each a no-op task, the marker.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use crate::model::{Arn, Error, TaskToken};
use crate::service::{Fault, Report, ServiceError, retry};
use crate::task::TaskRunner;
use crate::task::report::{Recipient, undelivered};

/// Workers of different releases may share an activity, so the marker never changes.
const MARKER_KEY: &str = "sfn-activity-worker:release";

const ROUNDS: u32 = 3;
/// How long markers get to arrive before they count as lost or taken by another worker.
const ARRIVAL_TIME: Duration = Duration::from_secs(2);
/// An unanswered marker only makes its own execution time out, so it gets little time.
const ANSWER_TIME: Duration = Duration::from_secs(4);

pub(crate) fn marker(activity: &Arn) -> Value {
    json!({ MARKER_KEY: activity.as_str() })
}

pub(super) fn is_marker(input: &str, activity: &Arn) -> bool {
    input.contains(MARKER_KEY) && serde_json::from_str::<Value>(input).is_ok_and(|input| input == marker(activity))
}

/// Answers a marker. It is an error only if the answers to real tasks would be refused too.
pub(super) async fn answer(runner: &TaskRunner, token: &TaskToken) -> Result<(), Error> {
    let to = Recipient { service: &*runner.service, region: runner.activity.region(), token };
    let now = Instant::now();
    let end = runner.deadlines.io_end(now).into_iter().chain([now + ANSWER_TIME]).min();
    let report = Report::Success { output: "{}".to_owned() };
    match retry(report.action(), || end, || to.service.report(to.region, to.token, &report)).await {
        Err(gave_up) if matches!(gave_up.error.fault, Fault::Permanent | Fault::KeyUnusable) => {
            Err(undelivered(report.action(), &gave_up.error))
        }
        _ => Ok(()),
    }
}

/// Paces one activity's rounds of markers. Pure: the caller brings the time.
#[derive(Default)]
pub(super) struct Rounds {
    sent: u32,
    being_started: usize,
    last_started: Option<Instant>,
    refused: bool,
}

impl Rounds {
    /// When the next round is due, if there is to be one.
    pub(super) fn due(&self, now: Instant) -> Option<Instant> {
        let possible = !self.refused && self.sent < ROUNDS && self.being_started == 0;
        possible.then(|| self.last_started.filter(|_| self.sent > 0).map_or(now, |at| at + ARRIVAL_TIME))
    }

    pub(super) fn begin(&mut self, markers: usize) {
        self.sent += 1;
        self.being_started = markers;
    }

    pub(super) fn started(&mut self, now: Instant, error: Option<&ServiceError>) {
        self.being_started -= 1;
        self.last_started = Some(now);
        self.refused |= error.is_some_and(|error| !error.is_transient());
    }

    /// The drain is at work again, and its next stop gets all the rounds.
    pub(super) fn reset(&mut self) {
        self.sent = 0;
    }
}

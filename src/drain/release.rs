//! Ending polls by sending each a no-op task, the marker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::warn;

use crate::config::{ActivitySpec, Config};
use crate::model::{Arn, Error, ErrorKind, TaskToken};
use crate::service::{CALL_TIMEOUT, Report, ServiceError, ServiceFault, retry, within};
use crate::task::TaskRunner;
use crate::task::report::{ReportError, undelivered};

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

/// The activity that this input names, if the input as a whole is a marker.
pub(super) fn marked_activity(input: &str) -> Option<String> {
    if !input.contains(MARKER_KEY) {
        return None;
    }
    let mut fields: BTreeMap<String, String> = serde_json::from_str(input).ok()?;
    let named = fields.remove(MARKER_KEY)?;
    fields.is_empty().then_some(named)
}

/// A marker names the activity whose poll it was meant to end. It is an error if that is another of this worker's.
pub(super) fn check_address(config: &Config, spec: &ActivitySpec, named: &str) -> Result<(), Error> {
    if named == spec.arn.as_str() {
        return Ok(());
    }
    let fix = "Give each activity the release state machine whose Task state names that activity. In \
               WORKER_RELEASE_ARN, list them in the same order as the activities";
    if !config.activities.iter().any(|other| other.arn.as_str() == named) {
        warn!(activity = spec.name, "a worker of another activity is sending its no-op tasks to this activity. {fix}");
        return Ok(());
    }
    let message = format!("the release state machine of {named} sends its no-op tasks to {}. {fix}", spec.arn);
    warn!(activity = spec.name, "{message}");
    Err(Error::new(ErrorKind::InvalidSettings, message))
}

pub(super) async fn start(runner: Arc<TaskRunner>, machine: Arn, now: Instant) -> Result<(), ServiceError> {
    let timeout = runner.scope.deadlines.io_end(now).map_or(CALL_TIMEOUT, |end| CALL_TIMEOUT.min(end - now));
    let input = marker(&runner.scope.spec.arn).to_string();
    within(timeout, runner.service.start_execution(&machine, None, &input)).await
}

/// Answers a marker. Only a refusal that will not pass is a problem.
pub(super) async fn answer(runner: Arc<TaskRunner>, token: TaskToken) -> Option<ReportError> {
    let to = runner.recipient(&token);
    let now = Instant::now();
    let end = runner.scope.deadlines.io_end(now).into_iter().chain([now + ANSWER_TIME]).min();
    let report = Report::Success { output: "{}".to_owned() };
    let error = retry(report.action(), to.lifetime, || end, || to.service.report(to.region, to.token, &report))
        .await
        .err()?
        .error;
    match error.fault {
        ServiceFault::Permanent if !error.is_credentials => {
            Some(ReportError::Everyone(undelivered(report.action(), &error)))
        }
        ServiceFault::KeyUnusable => Some(ReportError::ThisTask(undelivered(report.action(), &error))),
        _ => None,
    }
}

/// Paces one activity's rounds of markers. Pure: the caller brings the time.
#[derive(Default)]
pub(super) struct Rounds {
    begun: u32,
    being_started: usize,
    last_started: Option<Instant>,
    refused: bool,
}

impl Rounds {
    /// When the open polls are next due a round, or are to be given up on.
    pub(super) fn due(&self, now: Instant) -> Option<Instant> {
        let possible = !self.refused && self.begun <= ROUNDS && self.being_started == 0;
        possible.then(|| self.last_started.filter(|_| self.begun > 0).map_or(now, |at| at + ARRIVAL_TIME))
    }

    /// False, once, when there have been enough rounds.
    pub(super) fn begin(&mut self, markers: usize) -> bool {
        self.begun += 1;
        self.being_started = if self.begun <= ROUNDS { markers } else { 0 };
        self.begun <= ROUNDS
    }

    pub(super) fn started(&mut self, now: Instant, error: Option<&ServiceError>) {
        self.being_started -= 1;
        self.last_started = Some(now);
        self.refused |= error.is_some_and(|error| !error.is_transient() && !error.is_credentials);
    }

    /// The drain is at work again, and its next stop gets all the rounds.
    pub(super) fn reset(&mut self) {
        self.begun = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_rounds_each_wait_for_the_last_and_a_reset_gives_three_more() {
        let (mut rounds, mut now) = (Rounds::default(), Instant::now());
        for _ in 0..ROUNDS {
            assert!(rounds.due(now) == Some(now) && rounds.begin(1) && rounds.due(now).is_none());
            rounds.started(now, None);
            now += ARRIVAL_TIME;
        }
        assert!(!rounds.begin(1) && rounds.due(now).is_none());
        rounds.reset();
        assert!(rounds.due(now) == Some(now) && rounds.begin(1));
        rounds.started(now, Some(&ServiceError::refused(400, "AccessDeniedException", "")));
        assert!(rounds.due(now).is_none());
    }
}

//! Running invocations until executions have ended.

use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Execution, Outcome, TestKit};
use crate::model::{Error, ErrorKind};
use crate::stand_in::execution::Stage;

/// A vendor's longest wait, and an hour more.
const PATIENCE: Duration = Duration::from_secs(26 * 3_600);
/// Where no time can be skipped.
const PATIENCE_IN_REAL_TIME: Duration = Duration::from_secs(120);
const SHORTEST_WAIT: Duration = Duration::from_millis(250);
/// The next invocation comes after this part of the time since an execution last ended. So short waits are met
/// closely, and a day takes a few hundred invocations.
const PART_TO_WAIT: u32 = 20;

impl TestKit {
    /// Starts an execution with this input, runs an invocation, and returns how the execution ended.
    ///
    /// If a `Retry` rule schedules another attempt, the kit runs further invocations until none is left. Each
    /// invocation has a timeout of 300 seconds, as in the SAM template, or longer if
    /// [`task_time`](crate::Builder::task_time) needs that.
    ///
    /// # Errors
    ///
    /// The same as for [`finish_all`](Self::finish_all).
    ///
    /// # Panics
    ///
    /// In the same cases as [`start`](Self::start).
    pub async fn run(&self, input: impl Serialize) -> Result<Outcome, Error> {
        self.finish(&self.start(input)).await
    }

    /// Like [`run`](Self::run), for an execution that you have already started. Use this when you want to look at its
    /// [attempts](Execution::attempts) afterwards.
    ///
    /// # Errors
    ///
    /// The same as for [`finish_all`](Self::finish_all).
    pub async fn finish(&self, execution: &Execution) -> Result<Outcome, Error> {
        let _skipping = self.fast_forward.begin();
        self.invoke(json!({}), self.timeout()).await?;
        if !execution.attempts().is_empty() {
            self.finish_all(std::slice::from_ref(execution)).await?;
        }
        Ok(execution.outcome())
    }

    /// Runs one invocation after another, until none of these executions has a task in the queue or a retry to come.
    /// Unlike [`finish`](Self::finish), this also waits for a task whose first attempt is held back by a pause.
    ///
    /// # Errors
    ///
    /// Returns any error that would fail an invocation. It gives up with [`NotFinished`](ErrorKind::NotFinished) if 26
    /// hours pass on the test's clock without any of the executions ending. On a runtime with several threads, where
    /// the kit can't skip time, it gives up after two minutes.
    pub async fn finish_all(&self, executions: &[Execution]) -> Result<(), Error> {
        let skipping = self.fast_forward.begin();
        let patience = if skipping.is_in_real_time() { PATIENCE_IN_REAL_TIME } else { PATIENCE };
        let mut waiting = Vec::from_iter(executions.iter().filter(|execution| self.is_waiting(execution)));
        let mut last_end = Instant::now();
        while !waiting.is_empty() {
            self.invoke(json!({}), self.timeout()).await?;
            let waited = waiting.len();
            waiting.retain(|execution| self.is_waiting(execution));
            if waiting.len() < waited {
                last_end = Instant::now();
            } else if last_end.elapsed() > patience {
                return Err(not_finished(&waiting, patience));
            } else {
                sleep(SHORTEST_WAIT.max(last_end.elapsed() / PART_TO_WAIT)).await;
            }
        }
        Ok(())
    }

    fn is_waiting(&self, execution: &Execution) -> bool {
        self.stand_in
            .with(|model, _| matches!(model.executions[execution.id].stage, Stage::Queued | Stage::AwaitingRetry))
    }
}

fn not_finished(waiting: &[&Execution], patience: Duration) -> Error {
    let attempts = waiting[0].attempts();
    let why = match attempts.last() {
        Some(last) => format!(
            "The first has been tried {} time(s), and its last attempt failed as {}: {}",
            attempts.len(),
            last.error.as_deref().unwrap_or_default(),
            last.cause.as_deref().unwrap_or_default()
        ),
        None => "The first was never tried, perhaps because the queue is paused or jobs hold every slot".to_owned(),
    };
    let (count, time) = (waiting.len(), humantime::format_duration(patience));
    let fix = "To test an execution that never ends, call `invoke` and look at its attempts";
    Error::new(ErrorKind::NotFinished, format!("{count} execution(s) still waiting after {time}. {why}. {fix}"))
}

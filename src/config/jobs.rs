//! What an activity's settings must be for its jobs to be counted.

use super::reader::Reader;
use super::settings::{BATCH_SIZE, CONCURRENCY, COUNT_DEFERRED, STATE_MACHINE, TABLE, TASK_TIMEOUT_SECONDS, UNITS_KEY};
use super::{ActivitySpec, Config};

/// Of one activity. Their index then has about 45 KB, and each tick makes two calls for each.
const MAX_OPEN_JOBS: usize = 1_000;

pub(super) fn check_activity(reader: &mut Reader, spec: &ActivitySpec) {
    let name = &spec.name;
    if spec.has_jobs() && reader.optional(&TABLE).flatten().is_none() {
        let fix = format!("open jobs are kept in the DynamoDB table; set {TABLE} to its name");
        match spec.job_machine {
            Some(_) => reader.reject(&STATE_MACHINE, fix),
            None => reader.reject(&COUNT_DEFERRED, fix),
        }
    }
    if spec.job_machine.is_none() {
        return;
    }
    let fix = |why: &str| format!("{name} has a state machine as its handler, and {why}; unset this for that activity");
    if spec.batch.is_some() {
        reader.reject(&BATCH_SIZE, fix("each task starts an execution of its own"));
    }
    if spec.task_timeout.is_some() {
        reader.reject(&TASK_TIMEOUT_SECONDS, fix("a state machine has a TimeoutSeconds of its own"));
    }
    if spec.units_key.is_some() {
        reader.reject(&UNITS_KEY, fix("a job's units are not counted"));
    }
}

impl Config {
    /// Refuses a concurrency that would not hold over an activity's open jobs.
    pub(crate) fn require_countable_jobs(&self) -> Result<(), String> {
        for spec in self.activities.iter().filter(|spec| spec.has_jobs()) {
            let ActivitySpec { name, concurrency, .. } = spec;
            if *concurrency > MAX_OPEN_JOBS {
                return Err(format!(
                    "{CONCURRENCY} of {name} is {concurrency}, but an activity can have at most {MAX_OPEN_JOBS} open \
                     jobs: lower it to that or less"
                ));
            }
            if let Some(shared) = self.limits.iter().find(|it| it.covers(spec) && it.limits.concurrency.is_some()) {
                return Err(format!(
                    "the concurrency of the limit {} would not count the open jobs of {name}: give {name} a \
                     {CONCURRENCY} of its own, and share only a rate",
                    shared.name
                ));
            }
        }
        Ok(())
    }
}

//! What a drain knows of an activity's open jobs.
//!
//! The holder of the lease reads their index after each of its calls for the lease. In that order it misses no job,
//! since an earlier holder gives a task's slot up only when the task's job is in the index.

use std::sync::Arc;

use crate::admission::Admission;
use crate::jobs::OpenJobs;

pub(super) struct JobCount {
    pub(super) jobs: Arc<OpenJobs>,
    /// Not before the lease is held, and not after a wake-up that came as it was freed.
    is_known: bool,
}

impl JobCount {
    pub(super) fn new(jobs: Arc<OpenJobs>) -> Self {
        Self { jobs, is_known: false }
    }

    pub(super) fn lease_replied(&mut self, is_holder: bool, was_woken: bool) {
        self.is_known = is_holder || (self.is_known && !was_woken);
    }

    /// Whether the queue has to wait for a job's end.
    pub(super) fn holds_queue(&self, admission: &Admission) -> bool {
        self.is_known && admission.is_held_by_jobs(self.jobs.count())
    }
}

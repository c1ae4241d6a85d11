//! What the pacer is told about a call.

use std::time::Duration;

use tokio::time::Instant;

use crate::lease::Millis;

/// Most APIs count by the second, so a change of pace needs that long to show.
pub(in crate::admission) const ROUND: Duration = Duration::from_secs(1);

/// A call, as far as the pace goes.
#[derive(Clone, Copy)]
pub(in crate::admission) struct Attempt {
    pub(in crate::admission) started: Instant,
    pub(in crate::admission) tasks: usize,
    /// It was the pace that kept it from starting sooner. Only such a call tests the pace.
    pub(in crate::admission) is_pace_limited: bool,
    pub(in crate::admission) history: History,
    /// The pacer fills these in as the call starts: its number from 1, the calls that are running, and those that have
    /// succeeded.
    pub(super) number: u64,
    pub(super) beside: usize,
    pub(super) successes_before: u64,
}

/// What has become of a call's inputs before. A batch is as its least suspicious input.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(in crate::admission) enum History {
    Clean,
    /// It has failed while others succeeded, but most such inputs succeed in the end.
    Retry,
    /// It may well be to blame for its rejections, so it tests nothing.
    Blamed,
}

impl Attempt {
    pub(in crate::admission) fn new(started: Instant, tasks: usize, is_pace_limited: bool, history: History) -> Self {
        Self { started, tasks, is_pace_limited, history, number: 0, beside: 0, successes_before: 0 }
    }
}

/// How the API turned one task of a call away.
#[derive(Clone, Copy)]
pub(in crate::admission) struct Rejection {
    pub(in crate::admission) call: Attempt,
    /// How long the API asked the worker to wait.
    pub(in crate::admission) wait: Millis,
    /// It was not a known throttle, so the call may have timed out in the API's queue.
    pub(in crate::admission) may_be_timeout: bool,
    /// If its input or its group may be to blame, it is no reason to cut the pace.
    pub(in crate::admission) tests_pace: bool,
    /// The scope's tasks come from many groups.
    pub(in crate::admission) has_groups: bool,
    /// It came while the scope was backing off from an API that rejects every call.
    pub(in crate::admission) is_in_backoff: bool,
}

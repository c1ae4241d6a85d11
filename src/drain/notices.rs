//! What the log and the metrics are told while an activity claims no task.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{error, info, warn};

use crate::admission::too_many_groups;
use crate::config::Limits;
use crate::lease::{Millis, Now, Pause, PauseKind};
use crate::model::Error;
use crate::telemetry::Metrics;

/// A pause that lasts is counted this often, so that its alarm stays on. An error is repeated as often.
const REPEAT_INTERVAL: Duration = Duration::from_secs(60);

/// An API's wait that is shorter than this is part of ordinary work.
const SHORTEST_ALARMING_WAIT: Millis = 120_000;

pub(super) struct Notices {
    activity: String,
    pause: Option<LoggedPause>,
    next_reminder: Instant,
    groups_held_back: Option<&'static str>,
    has_warned_of_too_many_groups: bool,
}

struct LoggedPause {
    cause: String,
    /// None for a pause that is too short for an alarm.
    next_count: Option<Instant>,
}

impl Notices {
    pub(super) fn new(activity: &str, now: Instant) -> Self {
        Self {
            activity: activity.to_owned(),
            pause: None,
            next_reminder: now,
            groups_held_back: None,
            has_warned_of_too_many_groups: false,
        }
    }

    /// Logs a pause with its cause and counts it, and says when to look again.
    pub(super) fn pause(&mut self, pause: Option<Pause>, metrics: &mut Metrics, now: Now) -> Option<Instant> {
        let activity = &self.activity;
        let Some(pause) = pause else {
            if self.pause.take().is_some() {
                info!(activity, "the pause is over");
            }
            return None;
        };
        let left = pause.end().saturating_sub(now.wall);
        let is_alarming =
            matches!(pause.kind, PauseKind::Operator | PauseKind::Breaker) || left >= SHORTEST_ALARMING_WAIT;
        if self.pause.as_ref().is_none_or(|logged| logged.cause != pause.cause) {
            let seconds = pause.until.map(|_| (left as f64 / 1_000.0).round());
            warn!(activity, seconds, cause = pause.cause, "paused: the worker is not taking tasks");
            self.pause = Some(LoggedPause { cause: pause.cause, next_count: None });
        }
        let logged = self.pause.as_mut()?;
        if logged.next_count.map_or(is_alarming, |at| at <= now.instant) {
            metrics.paused(&logged.cause, now.instant);
            logged.next_count = Some(now.instant + REPEAT_INTERVAL);
        }
        logged.next_count
    }

    /// A short wait is part of ordinary work. A breaker may hold a tenant's tasks for days, so it raises the alarm.
    pub(super) fn group_paused(&self, group: &str, pause: &Pause, metrics: &mut Metrics, now: Now) {
        let left = pause.end().saturating_sub(now.wall);
        if pause.kind == PauseKind::Breaker {
            metrics.paused(&format!("for the group {group:?}, {}", pause.cause), now.instant);
        } else if left < SHORTEST_ALARMING_WAIT {
            return;
        }
        warn!(activity = self.activity, group, seconds = left / 1_000, cause = pause.cause, "a group is paused");
    }

    /// What the worker now takes an error to mean.
    pub(super) fn concluded(&self, conclusion: &str) {
        warn!(activity = self.activity, "{conclusion}");
    }

    /// Logs why groups get less than they could, once in a drain.
    pub(super) fn groups_held_back(&mut self, why: Option<&'static str>) {
        if std::mem::replace(&mut self.groups_held_back, why) != why {
            why.inspect(|why| warn!(activity = self.activity, "{why}"));
        }
    }

    /// Logs it once in a drain.
    pub(super) fn too_many_groups(&mut self, has_too_many: bool) {
        if has_too_many && !std::mem::replace(&mut self.has_warned_of_too_many_groups, true) {
            warn!(activity = self.activity, "{}", too_many_groups().detail);
        }
    }

    /// The drain's own error comes only at its end, which other activities may put off for ever.
    pub(super) fn remind_of(&mut self, fatal: &Error, now: Instant) -> Instant {
        if self.next_reminder <= now {
            error!(activity = self.activity, errorType = ?fatal.kind(), "the worker has stopped taking tasks: {fatal}");
            self.next_reminder = now + REPEAT_INTERVAL;
        }
        self.next_reminder
    }
}

/// What an operator has set for an activity or a named limit has changed.
pub(super) fn override_changed(name: &str, overridden: Limits, deployed: Limits) {
    let values = Vec::from_iter(overridden.each_beside(deployed).into_iter().flatten());
    if values.is_empty() {
        info!(name, "the deployed limits apply again");
    } else {
        info!(name, "an operator has set {}", values.join(", "));
    }
}

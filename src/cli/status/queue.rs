//! What the settings and the table say about one queue.

use super::in_force::{InForce, Source};
use crate::cli::fleet::Fleet;
use crate::config::{ActivitySpec, LimitSpec, Limits};
use crate::jobs::Index;
use crate::lease::{HeldTasks, Item, Millis, Pause, PauseKind, ScopeState, StoredGroup};
use crate::model::Arn;

/// An API that asks for waits shorter than this is setting a pace, and not holding the queue.
const SHORT_PAUSE: Millis = 60_000;

pub(super) struct Queue<'a> {
    /// What the table of queues and the suggested commands call it.
    pub(super) name: &'a str,
    pub(super) spec: &'a ActivitySpec,
    pub(super) fleet: &'a Fleet,
    /// Without a table, or if the table could not be read, `item` is blank.
    pub(super) has_item: bool,
    pub(super) item: Item,
    pub(super) named_limit: Option<NamedLimit<'a>>,
    pub(super) jobs: Option<Index>,
    pub(super) in_force: InForce,
    /// The state machines that use the activity but are missing from `WORKER_WATCH_ARNS`.
    pub(super) unwatched: Vec<Arn>,
    /// Whether any state machine is watched or was found. Without one, the waiting tasks can't be counted.
    pub(super) has_machines: bool,
    /// The `--stack` or `--worker` that `status` was given, for the commands that it suggests.
    pub(super) source_option: String,
    /// When the item was read.
    pub(super) now: Millis,
}

#[derive(Clone)]
pub(super) struct NamedLimit<'a> {
    pub(super) spec: &'a LimitSpec,
    pub(super) item: Item,
}

impl Queue<'_> {
    /// The next holder will close a breaker that has been turned off.
    pub(super) fn close_breaker_if_off(&mut self) {
        let failures = &self.in_force.breaker_failures;
        let is_known = failures.source != Source::Default || self.fleet.config.watched.is_empty();
        if failures.value == 0 && is_known && !self.scope().breaker.has_no_credit {
            self.item.back_pressure.scope.close_breaker();
        }
    }

    pub(super) fn scope(&self) -> &ScopeState {
        &self.item.back_pressure.scope
    }

    /// Its own item, and then that of its named limit. Each comes with the name that commands know it by.
    pub(super) fn items(&self) -> impl Iterator<Item = (&str, &Item)> {
        let shared = self.named_limit.iter().map(|limit| (limit.spec.name.as_str(), &limit.item));
        [(self.name, &self.item)].into_iter().chain(shared)
    }

    pub(super) fn pause(&self) -> Option<&Pause> {
        self.items().find_map(|(_, item)| item.back_pressure.scope.pause_at(self.now))
    }

    /// What an operator has set, and otherwise what is deployed.
    pub(super) fn limits(&self) -> Limits {
        self.scope().operator.overrides.at(self.now).or(self.spec.limits())
    }

    pub(super) fn open_jobs(&self) -> usize {
        self.jobs.as_ref().map_or(0, |index| index.jobs.len())
    }

    pub(super) fn has_holder(&self) -> bool {
        self.item.live_holder(self.now).is_some()
    }

    /// What the workers last wrote of their tasks, which may be 20 seconds ago. Open jobs count as running.
    pub(super) fn held_tasks(&self) -> HeldTasks {
        let mut held = if self.has_holder() { self.item.recent.held_tasks } else { HeldTasks::default() };
        let finishing = self.item.finishing.iter().filter(|claim| claim.expires > self.now && !claim.has_lapsed());
        held.running += finishing.filter_map(|claim| claim.slots).sum::<usize>() + self.open_jobs();
        held
    }

    /// The groups that get no turn for now, by name.
    pub(super) fn stopped_groups(&self) -> Vec<&StoredGroup> {
        let groups = self.item.back_pressure.groups.each.values().filter(|_| self.spec.groups.is_some());
        let mut stopped = Vec::from_iter(groups.filter(|it| it.kept_until > self.now && self.is_stopped(&it.state)));
        stopped.sort_by_key(|group| &group.name);
        stopped
    }

    /// Whether a scope is in a long pause, or between the pauses of its circuit breaker or another back-off.
    pub(super) fn is_stopped(&self, scope: &ScopeState) -> bool {
        let holds = |pause: &Pause| pause.kind != PauseKind::Api || pause.end() > self.now + SHORT_PAUSE;
        scope.pause_at(self.now).is_some_and(holds) || scope.backoff.cause().is_some()
    }

    /// A command to suggest, in backticks. Its `words` may be a user's text, so they are quoted for the shell.
    pub(super) fn command(&self, words: &[&str]) -> String {
        let words = shlex::try_join(words.iter().copied()).unwrap_or_default();
        format!("`{words}{}`", self.source_option)
    }
}

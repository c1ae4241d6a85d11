//! What a test can do and see as an operator would.

use std::sync::Arc;

use super::TestKit;
use crate::lease::{BackPressure, Digest, Item, Pause, ScopeState};

impl TestKit {
    /// Returns the rate, in calls a second, that the worker has learned from being throttled. It is `None` before the
    /// first throttle.
    ///
    /// Pass an activity's name or ARN, or the name of a named limit.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn pace(&self, activity: &str) -> Option<f64> {
        self.with_back_pressure(activity, |state| state.scope.learned_rate())
    }

    /// Pauses the activity or the named limit with this name until you call [`resume`](Self::resume), as the `pause`
    /// command does.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn pause(&self, activity: &str) {
        self.pause_scope(activity, None);
    }

    /// Resumes the activity or the named limit, as the `resume` command does. This ends any pause, whatever caused it,
    /// closes the circuit breaker, and forgets the learned rate.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn resume(&self, activity: &str) {
        self.with_back_pressure(activity, |state| state.resume(None, self.clock.now()));
    }

    /// Like [`pause`](Self::pause), for the [group](crate::Builder::group_key) whose key has this value.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn pause_group(&self, activity: &str, group: &str) {
        self.pause_scope(activity, Some(group));
    }

    /// Like [`resume`](Self::resume), for one group.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn resume_group(&self, activity: &str, group: &str) {
        self.with_back_pressure(activity, |state| state.resume(Some(group), self.clock.now()));
    }

    /// Like [`pace`](Self::pace), for one group.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn group_pace(&self, activity: &str, group: &str) -> Option<f64> {
        self.with_back_pressure(activity, |state| state.groups.each.get(&Digest::of(group))?.state.learned_rate())
    }

    fn pause_scope(&self, activity: &str, group: Option<&str>) {
        let pause = |state: &mut ScopeState| state.operator.pause = Some(Pause::by_operator(None));
        self.with_back_pressure(activity, |state| state.edit(group, self.clock.now(), pause));
    }

    fn with_back_pressure<T>(&self, activity: &str, edit: impl FnOnce(&mut BackPressure) -> T) -> T {
        let named = self.plan.config.limits.iter().find(|limit| limit.name.eq_ignore_ascii_case(activity));
        let named = named.filter(|limit| self.plan.served.iter().any(|served| limit.covers(&served.spec)));
        let id =
            named.map_or_else(|| self.plan.served[self.index_of(activity)].spec.arn.to_string(), |limit| limit.id());
        if self.plan.config.table.is_none() {
            let result = self.plan.memory_table.with_item(&id, |item| edit(Arc::make_mut(item)));
            self.plan.changes.announce();
            return result;
        }
        self.stand_in.with(|model, now| {
            let mut item = Item::read(model.table.get(&id)).expect("only this worker writes the kit's table");
            let before = item.back_pressure.clone();
            let result = edit(&mut item.back_pressure);
            if item.back_pressure != before {
                let written = model.table.update(now, &id, item.revision, item.next_revision());
                written.expect("the kit's table should take an operator's command");
            }
            result
        })
    }
}

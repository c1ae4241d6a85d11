//! What a test can do and see as an operator would.

use super::TestKit;
use crate::lease::{BackPressure, GroupKey, Item, Pause};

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
        self.with_back_pressure(activity, |state| Some(state.pace.as_ref()?.per_second))
    }

    /// Pauses the activity or the named limit with this name until you call [`resume`](Self::resume), as the `pause`
    /// command does.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn pause(&self, activity: &str) {
        self.with_back_pressure(activity, |state| state.operator_pause = Some(Pause::by_operator(None)));
    }

    /// Resumes the activity or the named limit, as the `resume` command does. This ends any pause, whatever caused it,
    /// closes the circuit breaker, and forgets the learned rate.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn resume(&self, activity: &str) {
        self.with_back_pressure(activity, |state| state.resume(self.clock.now()));
    }

    /// Like [`pause`](Self::pause), for the [group](crate::Builder::group_key) whose key has this value.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn pause_group(&self, activity: &str, group: &str) {
        self.with_group(activity, group, |state| state.operator_pause = Some(Pause::by_operator(None)));
    }

    /// Like [`resume`](Self::resume), for one group.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn resume_group(&self, activity: &str, group: &str) {
        self.with_group(activity, group, |state| state.resume(self.clock.now()));
        self.with_back_pressure(activity, |state| state.throttled_inputs.end_waits(self.clock.now()));
    }

    /// Like [`pace`](Self::pace), for one group.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn group_pace(&self, activity: &str, group: &str) -> Option<f64> {
        self.with_back_pressure(activity, |state| {
            Some(state.groups.state_of(GroupKey::of(group).digest).pace?.per_second)
        })
    }

    fn with_group(&self, activity: &str, group: &str, edit: impl FnOnce(&mut BackPressure)) {
        self.with_back_pressure(activity, |state| state.groups.edit(&GroupKey::of(group), self.clock.now(), edit));
    }

    /// It is in the table if there is one, and otherwise in the worker.
    fn with_back_pressure<T>(&self, activity: &str, edit: impl FnOnce(&mut BackPressure) -> T) -> T {
        let named = self.plan.config.limits.iter().find(|limit| limit.name.eq_ignore_ascii_case(activity));
        let member = named.and_then(|limit| self.plan.served.iter().find(|served| limit.covers(&served.spec)));
        let (id, in_process) = match named.zip(member) {
            Some((limit, member)) => (limit.id(), &member.shared_back_pressure),
            None => {
                let served = &self.plan.served[self.index_of(activity)];
                (served.spec.arn.to_string(), &served.back_pressure)
            }
        };
        if self.plan.config.table.is_none() {
            let result = edit(&mut in_process.lock());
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

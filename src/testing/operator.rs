//! What a test can do and see as an operator would.

use super::TestKit;
use crate::lease::{BackPressure, GroupKey, Item, Pause};

impl TestKit {
    /// The calls a second that the worker has learned from the throttles of the activity with this
    /// name or ARN, or of the named limit. There is none before the first.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn pace(&self, activity: &str) -> Option<f64> {
        self.with_back_pressure(activity, |state| Some(state.pace.as_ref()?.per_second))
    }

    /// Pauses the activity or the named limit with this name until [`resume`](Self::resume), as an operator's `pause` does.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn pause(&self, activity: &str) {
        self.with_back_pressure(activity, |state| state.operator_pause = Some(Pause::by_operator(None)));
    }

    /// Ends its pause of any cause, closes its breaker and forgets its vendor's pace, as `resume` does.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn resume(&self, activity: &str) {
        self.with_back_pressure(activity, |state| state.resume(self.clock.now()));
    }

    /// As [`pause`](Self::pause), for the [group](crate::Builder::group_key) with this value.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn pause_group(&self, activity: &str, group: &str) {
        self.with_group(activity, group, |state| state.operator_pause = Some(Pause::by_operator(None)));
    }

    /// As [`resume`](Self::resume), for one group.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity.
    pub fn resume_group(&self, activity: &str, group: &str) {
        self.with_group(activity, group, |state| state.resume(self.clock.now()));
        self.with_back_pressure(activity, |state| state.throttled_inputs.end_waits(self.clock.now()));
    }

    /// As [`pace`](Self::pace), for one group.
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

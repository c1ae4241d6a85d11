//! The event's limit on the tasks that one invocation takes.

use super::{Blocked, InUse, Reason};

pub(super) struct MaxTasks(pub(super) u64);

impl MaxTasks {
    /// Every open poll may bring a task.
    pub(super) fn check(&self, in_use: &InUse) -> Result<(), Blocked> {
        if in_use.received + in_use.polls as u64 >= self.0 {
            return Err(Blocked::by(Reason::MaxTasks));
        }
        Ok(())
    }

    pub(super) fn is_reached(&self, in_use: &InUse) -> bool {
        in_use.received >= self.0
    }
}

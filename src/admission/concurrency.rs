//! The limit on tasks in hand at once.

use super::{Blocked, InUse, Reason};
use crate::lease::{Clock, Standing, time_of};

pub(super) struct Concurrency(pub(super) usize);

impl Concurrency {
    /// The slots that this worker may use. A raised limit counts once the table knows, in case this worker dies.
    pub(super) fn available(&self, lease: Standing) -> usize {
        match lease {
            Standing::Holder(holding) => self.0.saturating_sub(holding.elsewhere.all).min(holding.renewed_slots),
            Standing::NoTable | Standing::NotHolder => self.0,
        }
    }

    pub(super) fn check(&self, in_use: &InUse, lease: Standing) -> Result<(), Blocked> {
        let elsewhere = lease.slots_elsewhere();
        if in_use.slots() < self.available(lease) {
            return Ok(());
        }
        // A task may end at any moment, but a holder that has stopped renewing won't say so.
        let until = if elsewhere.of_lapsed_holders >= self.0 { elsewhere.lapsed_until } else { None };
        Err(Blocked { reason: Reason::Concurrency, until })
    }

    pub(super) fn explain(&self, lease: Standing, clock: Clock) -> String {
        let elsewhere = lease.slots_elsewhere();
        let Some(until) = elsewhere.lapsed_until else { return format!("all {} slots are in use", self.0) };
        format!(
            "the last holder has stopped renewing its lease, and its calls may still be running, so its {} slots \
             stay taken until {}. If it is dead, `resume --force` frees them",
            elsewhere.of_lapsed_holders,
            time_of(clock.reading_at(until))
        )
    }
}

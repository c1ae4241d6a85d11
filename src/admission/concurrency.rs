//! The limit on tasks in hand at once.

use super::{Blocked, InUse, Reason};
use crate::lease::Standing;

pub(super) struct Concurrency(pub(super) usize);

impl Concurrency {
    pub(super) fn check(&self, in_use: &InUse, lease: Standing) -> Result<(), Blocked> {
        if in_use.slots() + lease.slots_elsewhere() >= self.0 {
            return Err(Blocked::by(Reason::Concurrency));
        }
        Ok(())
    }
}

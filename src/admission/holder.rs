//! With a table, only the holder of the lease polls.

use super::{Blocked, Reason};
use crate::lease::Standing;

pub(super) fn check(lease: Standing) -> Result<(), Blocked> {
    match lease {
        Standing::NoTable | Standing::Holder(_) => Ok(()),
        Standing::NotHolder => Err(Blocked::by(Reason::NotHolder)),
    }
}

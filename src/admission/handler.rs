//! No task is claimed for a handler that couldn't take it.

use super::{Blocked, Reason};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Readiness {
    NotReady,
    Ready,
}

impl Readiness {
    pub(super) fn check(self) -> Result<(), Blocked> {
        match self {
            Self::NotReady => Err(Blocked::by(Reason::HandlerStarting)),
            Self::Ready => Ok(()),
        }
    }
}

/// A handler announces a change when it may have room again.
pub(super) fn check_room(has_room: bool) -> Result<(), Blocked> {
    if has_room { Ok(()) } else { Err(Blocked::by(Reason::NoRoom)) }
}

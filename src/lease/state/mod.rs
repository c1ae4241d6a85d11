//! What holds a scope back, beyond its settings. A *scope* is an activity, a named limit or a group.
//!
//! The state is made of typed parts. Each part knows how to merge another worker's changes into it, and which of its
//! own changes can't wait for the lease's next renewal. `admission` decides when the parts change.
//!
//! All of this is stored data. An activity's or a named limit's parts are attributes at the top of its item, and a
//! group's are packed by `group_format`. An earlier release keeps an unknown attribute only at the top of an item.

mod back_pressure;
mod backoff;
mod breaker;
mod evidence;
mod group_format;
mod groups;
mod inputs;
mod merge;
mod overrides;
mod pace;
mod pause;
mod scope;
mod units;

pub(crate) use back_pressure::BackPressure;
pub(crate) use backoff::{LONGEST_PAUSE, LONGEST_ROUND, Rounds, next_wait};
pub(crate) use breaker::CallSeq;
pub(crate) use evidence::{ErrorTag, Evidence, FailedInput, Overload, OverloadSign};
pub(crate) use groups::{Failing, MOST_GROUPS, StoredGroup, StoredGroups};
pub(crate) use inputs::{Cause, ThrottledInput, ThrottledInputs};
pub(crate) use merge::take_if_unchanged;
#[cfg(feature = "main")]
pub(crate) use overrides::Overrides;
pub(crate) use pace::{Background, Cap, Cycle, Pace, Pacing, Phase, ProbeDown, Window, WindowCause};
pub(crate) use pause::{Pause, PauseKind};
pub(crate) use scope::ScopeState;
pub(crate) use units::UnitsAccount;

/// What was learned of an API says nothing once it has had no news for this long.
pub(crate) const FORGOTTEN_AFTER: super::clock::Millis = 3_600_000;

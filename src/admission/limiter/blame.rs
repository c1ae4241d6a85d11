//! Whether a throttle or a failure is its group's affair, or the vendor's and so the whole activity's.
//!
//! A group that was busy may have passed a limit of its own, and many groups may do so together. So only the throttle
//! of a group that was not busy points at the vendor. What hits three such groups is the vendor's.

use std::time::Duration;

use super::{Call, Limiter};
use crate::admission::outcome::Outcome;
use crate::lease::{Digest, GroupThrottle, Millis, Now};

pub(super) const SEVERAL_GROUPS: usize = 3;
/// Throttles this far apart have nothing to do with each other.
const TOGETHER: Millis = 60_000;
/// A longer wait is the vendor's only while no call gets through.
const SHORT_WAIT: Duration = Duration::from_secs(10);
/// Three tenants may have used up their quotas, so the others are tried again after this long.
const LONGEST_WAIT_FOR_ALL: Duration = Duration::from_secs(300);

/// What one outcome means on each side.
pub(in crate::admission) struct Heard {
    pub(in crate::admission) by_activity: Outcome,
    pub(in crate::admission) by_group: Outcome,
}

impl Limiter {
    /// `call` is the group's. `is_probing` says that the vendor has been throttling every call.
    pub(in crate::admission) fn share_blame(
        &mut self,
        (digest, group): (Digest, &mut Self),
        outcome: &Outcome,
        call: Call,
        is_probing: bool,
        now: Now,
    ) -> Heard {
        let heard = |by_activity, by_group| Heard { by_activity, by_group };
        if outcome.is_taken() {
            self.state.groups.throttled.retain(|it| !it.has_long_wait || it.at > call.place.started());
        }
        match outcome {
            Outcome::Throttled { wait } if is_probing || (!call.was_busy && self.hits_several(digest, *wait, now)) => {
                if let Some(wait) = wait.filter(|wait| *wait > LONGEST_WAIT_FOR_ALL) {
                    group.pause_as_told(wait, now);
                }
                heard(Outcome::Throttled { wait: wait.map(|it| it.min(LONGEST_WAIT_FOR_ALL)) }, Outcome::ThrottledAgain)
            }
            Outcome::Throttled { .. } => heard(Outcome::ThrottledAgain, outcome.clone()),
            Outcome::Unavailable { .. } => heard(outcome.clone(), Outcome::Nothing),
            Outcome::Failed { .. } | Outcome::Hung => match (self.is_breaker_open(), group.is_breaker_open()) {
                (true, true) => heard(Outcome::Nothing, outcome.clone()),
                (true, false) => heard(outcome.clone(), Outcome::Nothing),
                // A group that is known to fail says nothing new about the vendor.
                (false, true) => heard(outcome.clone(), outcome.clone()),
                (false, false) => {
                    let failed = &mut self.state.groups.failed;
                    if failed.len() < SEVERAL_GROUPS && !failed.contains(&digest) {
                        failed.push(digest);
                    }
                    heard(outcome.clone(), outcome.clone())
                }
            },
            _ => heard(outcome.clone(), outcome.clone()),
        }
    }

    fn hits_several(&mut self, group: Digest, wait: Option<Duration>, now: Now) -> bool {
        let has_long_wait = wait > Some(SHORT_WAIT);
        let throttled = &mut self.state.groups.throttled;
        throttled.retain(|it| it.group != group && now.wall < it.at + TOGETHER);
        let mut alike = (0..throttled.len()).filter(|index| throttled[*index].has_long_wait == has_long_wait);
        let (oldest, others) = (alike.clone().next(), alike.by_ref().count());
        let hits_several = others + 1 >= SEVERAL_GROUPS;
        if let Some(oldest) = oldest.filter(|_| others >= SEVERAL_GROUPS) {
            throttled.remove(oldest);
        }
        throttled.push(GroupThrottle { group, at: now.wall, has_long_wait });
        hits_several
    }
}

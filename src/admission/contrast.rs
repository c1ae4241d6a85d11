//! Whether the API throttles only some tenants. A limit that all share would throttle the sound groups too.

use super::lanes::Health;
use super::limiter::Call;
use super::outcome::Outcome;
use crate::lease::Millis;

/// Throttles further apart than this have nothing to do with each other. With slow work, ten take several invocations.
pub(super) const TOGETHER: Millis = 300_000;
/// Under a shared limit that rejects half of all calls, this many succeed in a row once in 1,000 times.
const CLEAR_CONTRAST: usize = 10;

#[derive(Default)]
pub(super) struct Contrast {
    /// The latest call of a group that nothing was known of was throttled.
    is_last_unknown_group_throttled: bool,
    /// The calls of sound groups that have succeeded while that was so. A throttle of a sound group resets it.
    sound_successes: usize,
    /// When the last of them did.
    latest: Millis,
}

impl Contrast {
    /// `health` is what was known of the call's group before this outcome.
    pub(super) fn record(&mut self, health: Health, outcome: &Outcome, call: Call, now: Millis) {
        let is_throttled = matches!(outcome, Outcome::Throttled { .. } | Outcome::Overloaded { .. });
        match health {
            Health::Unknown => self.is_last_unknown_group_throttled = is_throttled,
            Health::Sound if is_throttled && !call.was_busy => self.sound_successes = 0,
            Health::Sound if outcome.is_success() && self.is_last_unknown_group_throttled => {
                (self.sound_successes, self.latest) = (self.sound_successes + 1, now);
            }
            Health::Sound | Health::Failing { .. } => {}
        }
    }

    pub(super) fn is_clear(&self, now: Millis) -> bool {
        self.sound_successes >= CLEAR_CONTRAST && now < self.latest + TOGETHER
    }
}

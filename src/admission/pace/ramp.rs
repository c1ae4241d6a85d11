//! After a pause, calls start slowly and double each second. An API that has just come back may fall over again if all
//! the slots open at once.

use tokio::time::Instant;

use crate::lease::Millis;

/// Calls a second, if no faster pace has been learned. That fills 64 slots within five seconds.
const FIRST_RATE: f64 = 2.0;
/// By then the ramp is faster than a worker can take tasks.
const SECONDS: f64 = 10.0;
/// A worker that begins later than this after a pause is like any other cold start. It is two scheduled invocations.
const LATEST_BEGINNING: Millis = 120_000;

#[derive(Default)]
pub(in crate::admission) struct Ramp {
    began: Option<Instant>,
    /// The end of the last pause that has had its ramp.
    after_pause: Millis,
}

impl Ramp {
    pub(in crate::admission) fn begin(&mut self, now: Instant) {
        self.began = Some(now);
    }

    /// A call starts, at this time by both clocks. The first after the end of a pause begins a ramp.
    pub(in crate::admission) fn started(&mut self, end_of_last_pause: Millis, at: Instant, wall: Millis) {
        let is_new = end_of_last_pause > std::mem::replace(&mut self.after_pause, end_of_last_pause);
        if is_new && wall < end_of_last_pause + LATEST_BEGINNING {
            self.begin(at);
        }
    }

    /// The most calls a second after one that `started` then. It begins at half of a `learned` rate.
    pub(in crate::admission) fn rate(&self, started: Instant, learned: Option<f64>) -> Option<f64> {
        let seconds = Some((started - self.began?).as_secs_f64()).filter(|seconds| *seconds < SECONDS)?;
        Some(FIRST_RATE.max(learned.unwrap_or(0.0) / 2.0) * seconds.exp2())
    }
}

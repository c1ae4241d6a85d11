//! An activity's back-pressure during a drain: whether it is paused, and who hears of that.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;
use tracing::{info, warn};

use super::Shared;
use super::activity::ActivityState;
use crate::lease::{BackPressure, Pause};

/// An invocation sits out a pause this long. For a longer one it returns, since waiting is billed.
const MAX_SIT_OUT: Duration = Duration::from_secs(10);
/// A pause that lasts is counted this often, so that its alarm stays on.
const METRIC_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Pressure {
    state: Arc<Mutex<BackPressure>>,
    /// The pause that was last logged, and when its metric is next due.
    announced: Option<(Pause, Instant)>,
    pub(super) probes_in_hand: usize,
}

impl Pressure {
    pub(super) fn new(state: Arc<Mutex<BackPressure>>) -> Self {
        Self { state, announced: None, probes_in_hand: 0 }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, BackPressure> {
        self.state.lock()
    }
}

impl ActivityState {
    pub(super) fn pause_end(&self, shared: &Shared) -> Option<Instant> {
        let (state, clock) = (self.pressure.state(), shared.host.clock);
        // Most drains never meet a pause, and need not read the wall clock.
        state.pause.as_ref().or(state.operator_pause.as_ref())?;
        state.pause_at(clock.now()).map(|pause| clock.moment_of(pause.end()))
    }

    pub(super) fn is_paused_for_long(&self, shared: &Shared, now: Instant) -> bool {
        let is_long = |end: Instant| end - Instant::now() > MAX_SIT_OUT || !self.budget.allows_poll(end.max(now));
        shared.host.deadline.is_some() && self.pause_end(shared).is_some_and(is_long)
    }

    /// While the breaker is open, one task at a time probes.
    pub(super) fn is_probing(&self) -> bool {
        self.spec.breaker_failures.is_some() && self.pressure.state().breaker_pause.is_some()
    }

    /// Logs a pause with its cause and counts it, and says when to look again.
    pub(super) fn announce_pause(&mut self, shared: &Shared, end: Option<Instant>, now: Instant) -> Option<Instant> {
        let pause = end.and_then(|_| self.pressure.state().pause_at(shared.host.clock.now()).cloned());
        let (activity, announced) = (&self.spec.name, &mut self.pressure.announced);
        let Some(pause) = pause else {
            if announced.take().is_some() {
                info!(activity, "the pause is over");
            }
            return end;
        };
        if announced.as_ref().is_none_or(|(old, _)| old.cause != pause.cause) {
            let seconds = pause.until.and(end).map(|end| (end - now).as_secs_f64().round());
            warn!(activity, seconds, cause = pause.cause, "paused: no task is claimed");
            *announced = Some((pause, now));
        }
        let (_, next_count) = announced.as_mut()?;
        if *next_count <= now {
            self.metrics.paused(now);
            *next_count = now + METRIC_INTERVAL;
        }
        end.min(Some(*next_count))
    }
}

//! The breaker: failures in a row pause the activity, and then one task at a time probes.

use std::sync::Arc;

use super::{Blocked, InUse, Reason};
use crate::config::ActivitySpec;
use crate::handler::{Failure, names};
use crate::lease::{BackPressure, Clock, Millis, Pause};

const FIRST_PAUSE: Millis = 5_000;
const LONGEST_PAUSE: Millis = 300_000;

/// These say something about one task or about the host, and nothing about the work's health.
const NEUTRAL: [&str; 3] = [names::INVALID_INPUT, names::OUTPUT_TOO_LARGE, names::SHUTDOWN];
const OWN_PREFIXES: [&str; 3] = ["Worker.", "Command.", "Lambda."];

pub(super) struct Breaker(pub(super) Arc<ActivitySpec>);

impl Breaker {
    fn is_open(&self, state: &BackPressure) -> bool {
        self.0.breaker_failures.is_some() && state.breaker_pause.is_some()
    }

    pub(super) fn check(&self, state: &BackPressure, in_use: &InUse) -> Result<(), Blocked> {
        if self.is_open(state) && in_use.polls + in_use.probes > 0 {
            return Err(Blocked::by(Reason::Breaker));
        }
        Ok(())
    }

    pub(super) fn close_if_off(&self, state: &mut BackPressure) {
        if self.0.breaker_failures.is_none() {
            state.close_breaker();
        }
    }

    pub(super) fn wants_probe(&self, state: &BackPressure, in_use: &InUse) -> bool {
        self.is_open(state) && in_use.probes == 0
    }

    /// Takes the result of one handler call that was not revoked.
    pub(super) fn record(&self, state: &mut BackPressure, failure: Option<&Failure>, is_probe: bool, clock: Clock) {
        let Some(threshold) = self.0.breaker_failures else { return };
        // While it is open, other tasks were claimed before that, and tell nothing new.
        if state.breaker_pause.is_some() && !is_probe {
            return;
        }
        match failure {
            Some(failure) if NEUTRAL.contains(&failure.error()) => {}
            Some(failure) if counts(&self.0, failure) => count(state, threshold, failure.error(), clock.now()),
            _ => {
                state.failures = 0;
                state.breaker_pause = None;
            }
        }
    }
}

fn count(state: &mut BackPressure, threshold: usize, error: &str, now: Millis) {
    if let Some(last) = state.breaker_pause {
        let cause = format!("the breaker's probe failed as {error}");
        return open(state, (last * 2).min(LONGEST_PAUSE), cause, now);
    }
    state.failures += 1;
    if state.failures as usize >= threshold {
        let cause = format!("{threshold} failures in a row opened the breaker, the last as {error}");
        open(state, FIRST_PAUSE, cause, now);
    }
}

fn open(state: &mut BackPressure, length: Millis, cause: String, now: Millis) {
    state.failures = 0;
    state.breaker_pause = Some(length);
    state.extend_pause(Pause { until: Some(now + length), cause });
}

/// A name that a handler chose is an answer like any other. `Worker.States.` is put before such a name.
fn counts(spec: &ActivitySpec, failure: &Failure) -> bool {
    let name = failure.error();
    let is_own = OWN_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !name.starts_with("Worker.States.");
    (is_own || failure.is_thrown) && !spec.breaker_ignore.iter().any(|ignored| ignored == name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, Settings};

    /// Records each result by its error's name: empty is a success, and a leading `!` means thrown.
    fn after(results: &[&str], is_probe: bool) -> BackPressure {
        let settings = [
            ("WORKER_ACTIVITY_ARN", "arn:aws:states:us-east-1:123456789012:activity:a"),
            ("WORKER_BREAKER_FAILURES", "2"),
            ("WORKER_BREAKER_IGNORE", "Not Found ,\r\nCommand.Killed"),
        ];
        let (config, _) = Config::read(&Settings::from(settings.map(|(name, value)| (name.into(), value.into()))), &[]);
        let breaker = Breaker(Arc::new(config.activities[0].clone()));
        let mut state = BackPressure::default();
        for name in results {
            let mut failure = Failure::new(name.trim_start_matches('!'), "");
            failure.is_thrown = name.starts_with('!');
            breaker.record(&mut state, (!name.is_empty()).then_some(&failure), is_probe, Clock::System);
        }
        state
    }

    #[test]
    fn own_and_thrown_names_count_chosen_ones_reset_and_neutral_ones_do_neither() {
        for name in ["Worker.Retryable", "Command.Failed", "Lambda.Unknown", "!KeyError"] {
            assert_eq!(
                after(&[name, "Worker.InvalidInput", "Worker.Shutdown", name], false).breaker_pause,
                Some(5_000)
            );
        }
        for between in ["", "Mine", "States.Mine", "!Not Found", "Command.Killed"] {
            assert_eq!(after(&["Worker.Panicked", between, "Worker.Panicked"], false).breaker_pause, None, "{between}");
        }
    }

    #[test]
    fn only_a_probe_doubles_the_pause_up_to_five_minutes_or_closes_the_breaker() {
        let pauses = [3, 4, 8, 20].map(|failures| after(&vec!["Worker.Retryable"; failures], true).breaker_pause);
        assert_eq!(pauses, [10_000, 20_000, 300_000, 300_000].map(Some));
        assert_eq!(after(&["!A", "!A", "!A", ""], false).breaker_pause, Some(5_000));
        assert_eq!(after(&["!A", "!A", "Mine"], true).breaker_pause, None);
    }
}

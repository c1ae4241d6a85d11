//! Back-pressure: what a task's result does to the breaker and the pause. Pure: the caller brings the time.

use std::time::Duration;

use crate::config::ActivitySpec;
use crate::handler::{Failure, names};
use crate::lease::{BackPressure, Millis, Pause, millis};

const FIRST_PAUSE: Millis = 5_000;
const LONGEST_PAUSE: Millis = 300_000;

/// These say something about one task or about the host, and nothing about the work's health.
const NEUTRAL: [&str; 3] = [names::INVALID_INPUT, names::OUTPUT_TOO_LARGE, names::SHUTDOWN];
const OWN_PREFIXES: [&str; 3] = ["Worker.", "Command.", "Lambda."];

/// The handler was told to wait.
pub(super) fn wait(state: &mut BackPressure, delay: Duration, now: Millis) {
    let cause = format!("the handler was told to wait for {} s", delay.as_secs_f64());
    state.extend_pause(Pause { until: Some(now + millis(delay)), cause });
}

/// Takes the result of one handler call that was not revoked.
pub(super) fn record(
    state: &mut BackPressure,
    spec: &ActivitySpec,
    failure: Option<&Failure>,
    is_probe: bool,
    now: Millis,
) {
    let Some(threshold) = spec.breaker_failures else { return };
    // While it is open, other tasks were claimed before that, and tell nothing new.
    if failure.is_some_and(|failure| NEUTRAL.contains(&failure.error())) || (state.breaker_pause.is_some() && !is_probe)
    {
        return;
    }
    let Some(error) = failure.filter(|failure| counts(spec, failure)).map(Failure::error) else {
        (state.failures, state.breaker_pause) = (0, None);
        return;
    };
    let (length, cause) = match state.breaker_pause {
        Some(last) => ((last * 2).min(LONGEST_PAUSE), format!("the breaker's probe failed as {error}")),
        None if state.failures as usize + 1 >= threshold => {
            (FIRST_PAUSE, format!("{threshold} failures in a row opened the breaker, the last as {error}"))
        }
        None => return state.failures += 1,
    };
    (state.failures, state.breaker_pause) = (0, Some(length));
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
        let mut state = BackPressure::default();
        for name in results {
            let mut failure = Failure::new(name.trim_start_matches('!'), "");
            failure.is_thrown = name.starts_with('!');
            record(&mut state, &config.activities[0], Some(&failure).filter(|_| !name.is_empty()), is_probe, 0);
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

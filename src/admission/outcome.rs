//! What a task's result tells the limits that learn, and whether the task is requeued.

use std::time::Duration;

use tokio::time::Instant;

use super::ledger::{Books, Ledger};
use super::{trial, units};
use crate::config::ActivitySpec;
use crate::handler::{Failure, Nature, names};
use crate::lease::BackPressure;

/// These say something about one task or about the host, and nothing about the work's health.
const NEUTRAL: [&str; 3] = [names::INVALID_INPUT, names::OUTPUT_TOO_LARGE, names::SHUTDOWN];
const OWN_PREFIXES: [&str; 3] = ["Worker.", "Command.", "Lambda."];

/// What admission knows of a task in hand.
#[derive(Clone, Copy)]
pub(super) struct Claimed {
    /// In the order in which tasks arrive, which is the order in which they start.
    pub(super) number: u64,
    pub(super) is_probe: bool,
    pub(super) is_breakers_probe: bool,
}

pub(crate) struct CallResult<'a> {
    pub(crate) failure: Option<&'a Failure>,
    /// Step Functions closed the task before its handler had answered.
    pub(crate) is_revoked: bool,
    /// When its handler started, if it did.
    pub(crate) started: Option<Instant>,
    /// The time that a task is guaranteed.
    pub(crate) task_time: Duration,
    /// Of a batch's tasks, only one does.
    pub(crate) stands_for_call: bool,
    /// What its output says that it has cost.
    pub(crate) units: Option<f64>,
}

/// How a failure is reported.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    AsItIs,
    Requeue,
}

/// What a result says about the work.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Meaning<'a> {
    /// The handler has answered, if only with an error of its choice.
    Works,
    /// It counts toward the breaker, under this name.
    Fails(&'a str),
    /// It was revoked after its time, so the vendor may hang.
    Hangs,
    Throttled(Option<Duration>),
    NotCalled,
    NotStarted,
    /// Only its end will tell more.
    JobStarted,
    Nothing,
}

fn meaning<'a>(spec: &ActivitySpec, result: &CallResult<'a>, now: Instant) -> Meaning<'a> {
    if result.is_revoked {
        let is_overdue = result.started.is_some_and(|started| now - started > result.task_time);
        return if is_overdue { Meaning::Hangs } else { Meaning::Nothing };
    }
    let Some(failure) = result.failure else {
        return if spec.job_machine.is_some() { Meaning::JobStarted } else { Meaning::Works };
    };
    let name = failure.error();
    match failure.nature {
        Nature::NotStarted | Nature::Requeued => Meaning::NotStarted,
        Nature::NotCalled => Meaning::NotCalled,
        Nature::Throttled { wait } => Meaning::Throttled(wait),
        _ if spec.is_throttle(name) => Meaning::Throttled(None),
        _ if NEUTRAL.contains(&name) => Meaning::Nothing,
        _ if spec.breaker_ignore.iter().any(|ignored| ignored == name) => Meaning::Works,
        Nature::Thrown => Meaning::Fails(name),
        Nature::Chosen if is_own(name) => Meaning::Fails(name),
        Nature::Chosen => Meaning::Works,
    }
}

/// `Worker.States.` is put before a name that a handler chose.
fn is_own(name: &str) -> bool {
    OWN_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !name.starts_with("Worker.States.")
}

pub(super) fn settle(ledger: &Ledger, claimed: Claimed, result: &CallResult, now: Instant) -> Verdict {
    let meaning = meaning(&ledger.spec, result, now);
    let clock = ledger.clock;
    let books = &mut *ledger.books();
    let state = &mut *ledger.back_pressure();

    match meaning {
        Meaning::Works if result.stands_for_call => books.breaker.succeeded(state, claimed),
        Meaning::Fails(error) if result.stands_for_call => books.breaker.failed(state, claimed, error, clock, now),
        Meaning::Hangs if result.stands_for_call => books.breaker.hung(state, claimed, clock, now),
        _ => books.breaker.said_nothing(state, claimed, clock),
    }
    // A layer may answer for a task that has not started.
    let started = result.started.unwrap_or(now);
    match (meaning, result.failure) {
        (Meaning::Works | Meaning::Fails(_), _) if result.stands_for_call => {
            trial::handler_ran(state);
            ledger.with_pacer(books, state, |pacer, state| pacer.taken(state, started, clock, now));
        }
        (Meaning::Throttled(wait), _) => {
            trial::handler_ran(state);
            ledger.with_pacer(books, state, |pacer, state| pacer.throttled(state, started, wait, clock, now));
        }
        (Meaning::JobStarted, _) => trial::handler_ran(state),
        (Meaning::NotCalled, Some(failure)) => trial::handler_unavailable(state, failure, clock.now()),
        _ => {}
    }

    let vendor_did_nothing = matches!(meaning, Meaning::Throttled(_) | Meaning::NotCalled | Meaning::NotStarted);
    if ledger.spec.units_key.is_some() && result.started.is_some() && !vendor_did_nothing {
        charge_cost(ledger, books, state, result.units);
    }

    let is_blameless = match meaning {
        Meaning::Throttled(_) | Meaning::NotCalled | Meaning::NotStarted => true,
        // A probe is cancelled early, which is no fault of its own even if another has closed the breaker since.
        Meaning::Fails(names::DEADLINE_EXCEEDED) if claimed.is_breakers_probe => true,
        Meaning::Fails(_) => books.breaker.is_open(state),
        Meaning::Works | Meaning::Hangs | Meaning::JobStarted | Meaning::Nothing => false,
    };
    if is_blameless && ledger.spec.requeues { Verdict::Requeue } else { Verdict::AsItIs }
}

/// A task whose cost is not known is charged the mean.
fn charge_cost(ledger: &Ledger, books: &Books, state: &mut BackPressure, known: Option<f64>) {
    let limits = ledger.unit_limits(books).into_iter().flatten();
    let known = known.map(|cost| limits.map(|limit| limit.dearest_task()).fold(cost, f64::min));
    if let Some(cost) = known {
        units::add_to_mean(&mut state.mean_units, cost);
    }
    let cost = known.or(state.mean_units.map(|mean| mean.units));
    ledger.charge(books, state, cost.unwrap_or(0.0));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, Settings};

    #[test]
    fn own_and_thrown_names_count_and_chosen_ignored_and_neutral_ones_do_not() {
        let settings = [
            ("WORKER_ACTIVITY_ARN", "arn:aws:states:us-east-1:123456789012:activity:a"),
            ("WORKER_BREAKER_IGNORE", "Not Found ,\r\nCommand.Killed"),
            ("WORKER_THROTTLE_ERRORS", "RateLimitError, Lambda.Busy"),
        ];
        let (config, _) = Config::read(&Settings::from(settings.map(|(name, value)| (name.into(), value.into()))), &[]);
        for (name, nature, expected) in [
            ("Worker.Retryable", Nature::Chosen, Meaning::Fails("Worker.Retryable")),
            ("Command.Failed", Nature::Chosen, Meaning::Fails("Command.Failed")),
            ("Lambda.Unknown", Nature::Chosen, Meaning::Fails("Lambda.Unknown")),
            ("KeyError", Nature::Thrown, Meaning::Fails("KeyError")),
            ("Mine", Nature::Chosen, Meaning::Works),
            ("States.Mine", Nature::Chosen, Meaning::Works),
            ("Not Found", Nature::Thrown, Meaning::Works),
            ("Command.Killed", Nature::Chosen, Meaning::Works),
            ("Worker.InvalidInput", Nature::Chosen, Meaning::Nothing),
            ("Worker.Shutdown", Nature::Chosen, Meaning::Nothing),
            ("RateLimitError", Nature::Chosen, Meaning::Throttled(None)),
            ("com.vendor.RateLimitError", Nature::Thrown, Meaning::Throttled(None)),
            ("Lambda.Busy", Nature::Thrown, Meaning::Throttled(None)),
        ] {
            let failure = Failure::new(name, "").of_nature(nature);
            let result = CallResult {
                failure: Some(&failure),
                is_revoked: false,
                started: None,
                task_time: Duration::ZERO,
                stands_for_call: true,
                units: None,
            };
            assert_eq!(meaning(&config.activities[0], &result, Instant::now()), expected, "{name}");
        }
    }
}

//! What a failure means for the limits. This is the only place that tells a throttle from any other failure.

use super::clients::{self, Sign};
use super::failure::{Failure, LONGEST_WAIT, Nature};
use super::names;
use crate::admission::{Fault, Outcome, Treatment, Verdict};
use crate::config::{ActivitySpec, Policy};
use crate::model::{cut, is_same_error};

/// These say something about one task or about the host, and nothing about the work's health.
const NEUTRAL: [&str; 3] = [names::INVALID_INPUT, names::OUTPUT_TOO_LARGE, names::SHUTDOWN];
const OWN_PREFIXES: [&str; 3] = ["Worker.", "Command.", "Lambda."];
const MAX_WHY_BYTES: usize = 400;

impl Failure {
    pub(crate) fn outcome(&self, spec: &ActivitySpec, policy: &Policy) -> Outcome {
        let name = self.error();
        let sign = self.sign().filter(|_| spec.knows_clients);
        match (self.nature(), sign) {
            (Nature::NotStarted | Nature::Requeued, _) => Outcome::NotStarted,
            // This cause is Lambda's or the worker's own, and holds no payload.
            (Nature::NotCalled, _) => Outcome::Unavailable { why: cut(&self.to_string(), MAX_WHY_BYTES).to_owned() },
            (Nature::Throttled { wait }, _) => Outcome::Throttled { wait },
            (_, Some(Sign::Throttle { wait })) => Outcome::Throttled { wait: wait.map(|it| it.min(LONGEST_WAIT)) },
            (_, Some(Sign::NoCredit)) => {
                let error = format!("{name} (the account has no credit left)");
                Outcome::Failed { error, fault: Fault::NoCredit, treatment: Treatment::Counted }
            }
            (_, Some(Sign::TooLarge)) => Outcome::Nothing,
            _ if spec.is_throttle(name) => Outcome::Throttled { wait: None },
            _ if NEUTRAL.contains(&name) => Outcome::Nothing,
            _ => match self.treatment(spec, policy) {
                None => Outcome::Declined,
                Some(treatment) => {
                    let fault = match sign {
                        _ if name == names::DEADLINE_EXCEEDED => Fault::OutOfTime,
                        Some(Sign::Unavailable) => Fault::ApiUnavailable,
                        _ => Fault::Other,
                    };
                    Outcome::Failed { error: name.to_owned(), fault, treatment }
                }
            },
        }
    }

    /// For an error that is no known throttle. Nothing if it is the handler's normal answer to its input.
    fn treatment(&self, spec: &ActivitySpec, policy: &Policy) -> Option<Treatment> {
        let name = self.error();
        if policy.blames_input(name) {
            let is_ignored = spec.given.breaker_ignore.iter().any(|listed| is_same_error(listed, name));
            return (!is_ignored && policy.is_caught(name) && policy.may_judge(name)).then_some(Treatment::Caught);
        }
        if let Some(lasts) = policy.own_loop(name) {
            return Some(Treatment::OwnLoop { lasts });
        }
        if policy.may_judge(name) {
            return Some(Treatment::Judged);
        }
        if policy.is_retried(name) && policy.breaker_failures.is_some() {
            return Some(Treatment::Retried);
        }
        (self.nature() == Nature::Thrown || is_own(name) || policy.is_retried(name)).then_some(Treatment::Counted)
    }

    /// The failure as it is to be reported. States that catch a throttle by its name have a plan of their own for it,
    /// such as another model, so it goes out as it is. A name in a setting comes first.
    pub(crate) fn after(self, verdict: Verdict, spec: &ActivitySpec, policy: &Policy) -> Self {
        let name = self.error();
        let has_fallback = policy.is_caught(name) && clients::can_only_be_throttle(name) && !spec.is_throttle(name);
        // The worker chose when the task started, so that must not use up one of its retries.
        let was_unlucky = self.nature() == Nature::StartedLate && policy.may_judge(name);
        if (verdict == Verdict::Requeue || was_unlucky) && !has_fallback { self.requeued() } else { self }
    }
}

/// `Worker.States.` is put before a name that a handler chose.
fn is_own(name: &str) -> bool {
    OWN_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !name.starts_with("Worker.States.")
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
        let failed =
            |name: &str| Outcome::Failed { error: name.to_owned(), fault: Fault::Other, treatment: Treatment::Counted };
        let throttled = Outcome::Throttled { wait: None };
        for (name, nature, expected) in [
            ("Worker.Retryable", Nature::Chosen, failed("Worker.Retryable")),
            ("Command.Failed", Nature::Chosen, failed("Command.Failed")),
            ("Lambda.Unknown", Nature::Chosen, failed("Lambda.Unknown")),
            ("KeyError", Nature::Thrown, failed("KeyError")),
            ("Mine", Nature::Chosen, Outcome::Declined),
            ("States.Mine", Nature::Chosen, Outcome::Declined),
            ("Not Found", Nature::Thrown, Outcome::Declined),
            ("Command.Killed", Nature::Chosen, Outcome::Declined),
            ("Worker.InvalidInput", Nature::Chosen, Outcome::Nothing),
            ("Worker.Shutdown", Nature::Chosen, Outcome::Nothing),
            ("RateLimitError", Nature::Chosen, throttled.clone()),
            ("com.vendor.RateLimitError", Nature::Thrown, throttled.clone()),
            ("Lambda.Busy", Nature::Thrown, throttled),
        ] {
            let spec = &config.activities[0];
            let outcome = Failure::new(name, "").of_nature(nature).outcome(spec, &Policy::new(spec, None));
            assert_eq!(outcome, expected, "{name}");
        }
    }
}

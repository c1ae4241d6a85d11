//! What a failure means for the limits. This is the only place that tells a throttle from any other failure.

use super::clients::Sign;
use super::failure::{Failure, LONGEST_WAIT, Nature};
use super::names;
use crate::admission::{Fault, Outcome};
use crate::config::{ActivitySpec, Policy};
use crate::model::cut;

/// These say something about one task or about the host, and nothing about the work's health.
const NEUTRAL: [&str; 3] = [names::INVALID_INPUT, names::OUTPUT_TOO_LARGE, names::SHUTDOWN];
const OWN_PREFIXES: [&str; 3] = ["Worker.", "Command.", "Lambda."];
const MAX_WHY_BYTES: usize = 400;

impl Failure {
    pub(crate) fn outcome(&self, spec: &ActivitySpec, policy: &Policy) -> Outcome {
        let name = self.error();
        match (self.nature(), self.sign().filter(|_| spec.knows_clients)) {
            (Nature::NotStarted | Nature::Requeued, _) => Outcome::NotStarted,
            // This cause is Lambda's or the worker's own, and holds no payload.
            (Nature::NotCalled, _) => Outcome::Unavailable { why: cut(&self.to_string(), MAX_WHY_BYTES).to_owned() },
            (Nature::Throttled { wait }, _) => Outcome::Throttled { wait },
            (_, Some(Sign::Throttle { wait })) => Outcome::Throttled { wait: wait.map(|it| it.min(LONGEST_WAIT)) },
            (_, Some(Sign::NoCredit)) => {
                Outcome::Failed { error: format!("{name} (the account has no credit left)"), fault: Fault::NoCredit }
            }
            (_, Some(Sign::TooLarge)) => Outcome::Nothing,
            _ if spec.is_throttle(name) => Outcome::Throttled { wait: None },
            _ if NEUTRAL.contains(&name) => Outcome::Nothing,
            _ if policy.blames_input(name) => Outcome::Declined,
            (Nature::Chosen, _) if !is_own(name) && !policy.is_retried(name) => Outcome::Declined,
            (Nature::Chosen | Nature::Thrown, _) => {
                let fault = if name == names::DEADLINE_EXCEEDED { Fault::OutOfTime } else { Fault::Other };
                Outcome::Failed { error: name.to_owned(), fault }
            }
        }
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
        let failed = |name: &str| Outcome::Failed { error: name.to_owned(), fault: Fault::Other };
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

//! `WORKER_UNITS_KEY`: reads what a task has cost from its output, before a large one goes to S3.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use crate::config::settings::UNITS_KEY;
use crate::handler::{Answer, BoxFuture, Context, Handler, Reply};
use crate::model::json_at;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) fn wrap(inner: Arc<dyn Handler>, pointers: &[String]) -> Arc<dyn Handler> {
    Arc::new(Counting { inner, meter: Arc::new(Meter { pointers: pointers.to_vec(), warned: Mutex::default() }) })
}

struct Counting {
    inner: Arc<dyn Handler>,
    meter: Arc<Meter>,
}

struct Meter {
    pointers: Vec<String>,
    warned: Mutex<Option<Instant>>,
}

impl Handler for Counting {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let answering = self.inner.call(input, context.clone());
        let meter = self.meter.clone();
        Box::pin(async move {
            let reply = answering.await?;
            let is_reported = context.notes().units.is_some();
            if let Reply::Now(output) = &reply
                && !is_reported
            {
                let units = meter.read(output);
                context.notes().units = units;
            }
            Ok(reply)
        })
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.inner)
    }
}

impl Meter {
    /// The sum of the numbers that are there, if any is.
    fn read(&self, output: &str) -> Option<f64> {
        let mut sum = None;
        for pointer in &self.pointers {
            match number_at(output, pointer) {
                Some(units) => *sum.get_or_insert(0.0) += units,
                None => self.warn_of(pointer),
            }
        }
        sum
    }

    fn warn_of(&self, pointer: &str) {
        let mut warned = self.warned.lock();
        if warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            warn!(
                pointer,
                "the output has no number of 0 or more at a JSON pointer that {UNITS_KEY} names. A task that reports \
                 no units is charged the average"
            );
        }
    }
}

fn number_at(json: &str, pointer: &str) -> Option<f64> {
    // A header's value, passed on as it came, is a number in a string.
    let number: f64 = json_at(json, pointer)?.trim().trim_matches('"').parse().ok()?;
    (number.is_finite() && number >= 0.0).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_from_zero_up_is_a_cost() {
        let output = r#"{"usage": {"a/b": [0, 2.5e1], "text": "12", "minus": -1, "word": "inf", "none": null}}"#;
        let at = |name: &str| number_at(output, &format!("/usage/{name}"));
        assert_eq!(["a~1b/0", "a~1b/1", "text"].map(at), [Some(0.0), Some(25.0), Some(12.0)]);
        assert_eq!(["a~1b", "a~1b/2", "minus", "word", "none", "missing"].map(at), [None; 6]);
    }
}

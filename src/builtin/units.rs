//! `WORKER_UNITS_KEY`: reads what a task has cost from its output, before a large one goes to S3.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::time::Instant;
use tracing::warn;

use crate::config::settings::UNITS_KEY;
use crate::handler::{Answer, BoxFuture, Context, Handler, Reply};
use crate::model::Fields;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) fn wrap(inner: Arc<dyn Handler>, pointer: &str) -> Arc<dyn Handler> {
    Arc::new(Counting { inner, meter: Arc::new(Meter { pointer: pointer.to_owned(), warned: Mutex::default() }) })
}

struct Counting {
    inner: Arc<dyn Handler>,
    meter: Arc<Meter>,
}

struct Meter {
    pointer: String,
    warned: Mutex<Option<Instant>>,
}

impl Handler for Counting {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let answering = self.inner.call(input, context.clone());
        let meter = self.meter.clone();
        Box::pin(async move {
            let reply = answering.await?;
            if let Reply::Now(output) = &reply {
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
    fn read(&self, output: &str) -> Option<f64> {
        let units = number_at(output, &self.pointer);
        let mut warned = self.warned.lock();
        if units.is_none() && warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            warn!(
                pointer = self.pointer,
                "the output has no number from 0 up at {UNITS_KEY}, so the task is charged the mean"
            );
        }
        units
    }
}

/// It reads a level at a time, so that a large output is never held as a tree.
fn number_at(mut json: &str, pointer: &str) -> Option<f64> {
    for step in pointer.split('/').skip(1) {
        json = match serde_json::from_str::<Vec<&RawValue>>(json) {
            Ok(items) => items.get(step.parse::<usize>().ok()?)?.get(),
            Err(_) => Fields::of(json).get(&step.replace("~1", "/").replace("~0", "~"))?,
        };
    }
    // A header's value, passed on as it came, is a number in a string.
    let number: f64 = json.trim().trim_matches('"').parse().ok()?;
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

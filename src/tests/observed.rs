//! A queue in the simulation that `status` looks at.

use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, interval, sleep};
use tokio_util::task::TaskTracker;

use super::backlog::{Backlog, STARTER, numbered};
use super::in_process;
use super::rig::{assert_mentions, secs};
use crate::handler::Failure;
use crate::worker::Builder;

/// A queue whose handler fails each input that has an `error`.
pub(super) struct Observed {
    pub(super) backlog: Backlog,
    pub(super) worker: Builder,
    running: TaskTracker,
}

/// One run of `status`, with the tasks that were really waiting.
pub(super) struct Look {
    pub(super) at: Duration,
    pub(super) status: Value,
    pub(super) text: String,
    pub(super) waiting: usize,
}

impl Observed {
    pub(super) fn new(
        inputs: impl IntoIterator<Item = Value>,
        seconds_each: u32,
        limit: impl FnOnce(Builder) -> Builder,
    ) -> Self {
        Self::behind(inputs, seconds_each, limit, f64::MAX)
    }

    /// With an API that throttles the calls beyond this many a second, after a burst of one second's worth.
    pub(super) fn behind(
        inputs: impl IntoIterator<Item = Value>,
        seconds_each: u32,
        limit: impl FnOnce(Builder) -> Builder,
        api_rate: f64,
    ) -> Self {
        let (backlog, running) = (Backlog::on(STARTER, inputs), TaskTracker::new());
        backlog.rig.stack.stand_in.with(|model, _| {
            model.clock = backlog.rig.host(None).clock;
            // The rig's own state machine would show up as one that is not watched.
            model.machines.retain(|arn, _| arn.name() != "sample");
        });
        let (counter, used_until) = (running.clone(), Mutex::new(Instant::now()));
        let is_throttled = move || {
            let (mut used_until, now) = (used_until.lock().unwrap(), Instant::now());
            let is_throttled = *used_until > now + secs(1);
            if !is_throttled {
                *used_until = now.max(*used_until) + secs(1.0 / api_rate);
            }
            is_throttled
        };
        let worker = limit(backlog.worker()).handler(move |input: Value, _| {
            let (running, is_throttled) = (counter.clone(), is_throttled());
            async move {
                if is_throttled {
                    return Err(Failure::new("RateLimitError", ""));
                }
                let _running = running.token();
                sleep(secs(seconds_each).mul_f64(input["slowness"].as_f64().unwrap_or(1.0))).await;
                input["error"].as_str().map_or(Ok(()), |error| Err(Failure::new(error, "")))
            }
        });
        Self { backlog, worker, running }
    }

    pub(super) fn waiting(&self) -> usize {
        let stack = &self.backlog.rig.stack;
        let unfinished = stack.stand_in.with(|model, _| {
            model.executions.iter().filter(|it| it.machine.arn == stack.machine && it.ending().is_none()).count()
        });
        unfinished.saturating_sub(self.running.len())
    }

    /// Each look also checks the count.
    pub(super) async fn look(&self) -> Look {
        let rig = &self.backlog.rig;
        let worker = self.worker.clone().sdk_config(in_process::sdk_config(&rig.stack.stand_in));
        let (mut json, text) = crate::cli::status::printed(worker, rig.host(None).clock).await;
        let look = Look { at: rig.elapsed(), waiting: self.waiting(), status: json["activities"][0].take(), text };
        let (counted, truth) = (look.status["waiting"]["tasks"].as_f64().unwrap(), look.waiting as f64);
        // One task may be on its way to AWS. An estimate may be further off, but it must still be of use.
        let allowed = if look.status["waiting"]["estimate"] == true { 3.0 + 0.15 * truth } else { 1.0 + 0.05 * truth };
        println!("{:>6.0} s: counted {counted} of {truth}, {}", look.at.as_secs_f64(), look.status["state"]["text"]);
        assert!((counted - truth).abs() <= allowed, "{truth} tasks wait, and not {}", look.status["waiting"]);
        look
    }

    /// Runs the worker while it looks at these seconds, and then until `is_over`. An execution with the next of the
    /// `arrivals` starts at each `period`.
    pub(super) async fn observe(
        &self,
        (period, arrivals): (f64, impl Iterator<Item = Value>),
        seconds: impl IntoIterator<Item = u32>,
        is_over: impl Fn() -> bool,
    ) -> (Vec<Look>, Duration) {
        let rig = &self.backlog.rig;
        let arrive = async {
            let mut interval = interval(secs(period));
            for input in arrivals {
                interval.tick().await;
                rig.start(input);
            }
            std::future::pending().await
        };
        let look = async {
            let mut looks = Vec::new();
            for second in seconds {
                sleep(secs(second) - rig.elapsed()).await;
                looks.push(self.look().await);
            }
            while !is_over() {
                sleep(secs(1)).await;
            }
            (looks, rig.elapsed())
        };
        tokio::select! {
            result = look => result,
            never = arrive => never,
            () = self.backlog.tick_until(&self.worker, || false) => unreachable!("the ticks never stop"),
        }
    }

    /// Looks at these seconds, with no further arrivals.
    pub(super) async fn looks(&self, seconds: impl IntoIterator<Item = u32>) -> Vec<Look> {
        self.observe((1.0, std::iter::empty()), seconds, || true).await.0
    }
}

impl Look {
    #[track_caller]
    pub(super) fn assert_state(&self, code: &str, words: &[&str]) {
        assert_eq!(self.status["state"]["code"], code, "at {:?}: {}", self.at, self.status);
        assert_mentions(&self.status["state"], words);
        if code != "draining" && self.status["waiting"]["tasks"] != 0 {
            assert_eq!(self.status["seconds_left"], json!(null), "at {:?}", self.at);
        }
    }

    #[track_caller]
    pub(super) fn assert_ends_at_about(&self, end: Duration) {
        let error = self.error_of_time_left(end).unwrap();
        assert!(error < 0.25, "at {:?} it says {}, and the end is at {end:?}", self.at, self.status["state"]);
    }

    /// As a share of the true time left, if it gives a time.
    pub(super) fn error_of_time_left(&self, end: Duration) -> Option<f64> {
        let (said, truth) = (self.status["seconds_left"].as_f64()?, (end - self.at).as_secs_f64());
        println!("{:>6.0} s: {said} s left, and in truth {truth:.0} s", self.at.as_secs_f64());
        Some((said / truth - 1.0).abs())
    }
}

pub(super) fn more_inputs() -> impl Iterator<Item = Value> {
    numbered(1_000_000..usize::MAX)
}

pub(super) fn of_tenant(tenant: &str, inputs: impl Iterator<Item = Value>) -> impl Iterator<Item = Value> {
    inputs.map(move |input| json!({"tenant": tenant, "number": input["number"]}))
}

//! Ten minutes' backlog against one vendor, with no limit set, and the figures of docs/reference/measurements.md.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, STARTER, numbered};
use super::remote::{Call, Habits, Remote};
use super::rig::secs;
use crate::stand_in::execution::Ending;

/// What came before the backlog.
#[derive(Clone, Copy, Debug)]
pub(super) enum Start {
    Cold,
    /// Half a minute's work in a burst, a task every 20 s for a while, and then ticks that find nothing.
    AfterQuiet,
}

#[derive(Clone, Copy)]
pub(super) struct Trial {
    /// The calls a second that the vendor takes, or that the slots allow.
    pub(super) rate: usize,
    pub(super) habits: Habits,
    pub(super) start: Start,
    pub(super) slots: usize,
    pub(super) input: fn(usize) -> Value,
    pub(super) seed: u64,
}

pub(super) struct Record {
    pub(super) began: Instant,
    pub(super) calls: Vec<Call>,
}

/// Over the time from `from` until all but the last twentieth of the good inputs had been accepted. Those wait for
/// their `Retry`, and not for the vendor.
pub(super) struct Figures {
    pub(super) accepted: f64,
    pub(super) seconds: f64,
    pub(super) rejected_share: f64,
}

fn numbers(variable: &str, default: &str) -> Vec<usize> {
    let text = std::env::var(variable).unwrap_or(default.to_owned());
    let number = |text: &str| text.trim().parse().unwrap_or_else(|_| panic!("{variable} should be like {default}"));
    text.split(',').map(number).collect()
}

impl Trial {
    /// Ten minutes at 50 calls a second take long to simulate, so `SIMULATION_RATES=1,5,50` asks for that.
    /// `SIMULATION_DRAWS` lists the seeds of the vendor's luck.
    pub(super) fn all(habits: impl Fn(usize) -> Habits) -> Vec<Self> {
        let mut trials = Vec::new();
        for rate in numbers("SIMULATION_RATES", "1,5") {
            for seed in numbers("SIMULATION_DRAWS", "1") {
                let input = |number| json!({"number": number});
                let trial = |start| Self { rate, habits: habits(rate), start, slots: 64, input, seed: seed as u64 };
                trials.extend([Start::Cold, Start::AfterQuiet].map(trial));
            }
        }
        trials
    }

    pub(super) async fn run(self) -> Record {
        self.run_beside(async |_| {}).await
    }

    /// `beside` begins with the backlog. Every execution with a good input must succeed.
    pub(super) async fn run_beside(self, beside: impl AsyncFnOnce(Arc<Remote>)) -> Record {
        let backlog = Backlog::on(STARTER, []);
        let (rig, remote) = (&backlog.rig, Remote::new(self.habits, self.seed));
        let worker = remote.serve(backlog.worker().concurrency(self.slots));
        if let Start::AfterQuiet = self.start {
            let earlier = async {
                let mut inputs = numbered(1_000_000..2_000_000);
                inputs.by_ref().take(30 * self.rate).for_each(|input| _ = rig.start(input));
                for input in inputs.take(9) {
                    rig.start_after(20, input).await;
                }
                sleep(secs(420)).await;
            };
            tokio::join!(backlog.tick_until(&worker, || rig.elapsed() >= secs(600)), earlier);
        }
        let began = Instant::now();
        let inputs = (0..(self.rate * 600).max(1_000)).map(self.input);
        let started = Vec::from_iter(inputs.map(|input| (rig.start(&input), input["too_large"].is_null())));
        let mut good = started.into_iter().filter_map(|(execution, is_good)| is_good.then_some(execution));
        let has_ended = || good.clone().all(|execution| rig.ending(execution).is_some());
        let is_enough = || has_ended() || began.elapsed() > secs(7_200);
        tokio::join!(backlog.tick_until(&worker, is_enough), beside(remote.clone()));
        let lost = good.find(|execution| !matches!(rig.ending(*execution), Some(Ending::Succeeded { .. })));
        if let Some(execution) = lost {
            let history = rig.stack.stand_in.with(|model, _| model.executions[execution].history.clone());
            let steps = Vec::from_iter(history.iter().map(|(at, step)| (*at - began, step)));
            panic!("a good execution did not succeed: {steps:?}");
        }
        Record { began, calls: remote.since(began) }
    }

    /// Prints the figures, and returns that row.
    pub(super) fn row(&self, name: &str, used: f64, rejected: f64) -> String {
        let Self { rate, habits: Habits { signal, .. }, start, seed, .. } = self;
        let [used, rejected] = [used, rejected].map(|share| share * 100.0);
        let row = format!(
            "{name}, {rate} a second, {signal:?}, {start:?}, draw {seed}: {used:.1}% used, {rejected:.1}% rejected"
        );
        println!("{row}");
        row
    }
}

impl Record {
    pub(super) fn figures(&self, from: Duration) -> Figures {
        let accepted = Vec::from_iter(self.calls.iter().filter(|call| call.is_accepted));
        let span = self.began + from..accepted[accepted.len() * 19 / 20].at;
        let calls = Vec::from_iter(self.calls.iter().filter(|call| span.contains(&call.at)));
        let accepted = calls.iter().filter(|call| call.is_accepted).count() as f64;
        let seconds = (span.end - span.start).as_secs_f64();
        Figures { accepted, seconds, rejected_share: 1.0 - accepted / calls.len() as f64 }
    }

    /// The highest rate of accepted calls in any four seconds of the 15 after the first throttle.
    pub(super) fn rate_after_first_throttle(&self) -> f64 {
        let first = self.calls.iter().find(|call| !call.is_accepted).expect("a call should have been throttled").at;
        let within = |from: u32| {
            let span = first + secs(from)..first + secs(from + 4);
            self.calls.iter().filter(|call| call.is_accepted && span.contains(&call.at)).count()
        };
        (1..=11).map(within).max().unwrap() as f64 / 4.0
    }
}

impl Figures {
    pub(super) fn per_second(&self) -> f64 {
        self.accepted / self.seconds
    }
}

//! Whatever a vendor, an input or a release does: no limit is passed, and every good input succeeds in the end.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::checks::{Checked, ROUNDING, most_at_once, require};
use super::scenario::{pick, up_to};
use crate::config::PollMode;
use crate::handler::{Context, Failure, Nature};
use crate::stand_in::execution::Step;
use crate::stand_in::vendor::Limit;
use crate::tests::backlog::{Backlog, SAMPLE, STARTER};
use crate::tests::network::OnDrop;
use crate::tests::rig::secs;
use crate::tests::vendors::{Remote, Signal};

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Throws,
    Hangs,
    /// As a function that is waking.
    CannotBeCalled,
    ThrottlesEveryCall,
}

#[derive(Debug)]
struct Scenario {
    slots: usize,
    rate: Option<f64>,
    batch_size: usize,
    mode: PollMode,
    limit: Limit,
    signal: Signal,
    call_time: Duration,
    trouble: Trouble,
    during: Range<Duration>,
    /// Whether each input is bad.
    inputs: Vec<bool>,
}

impl Scenario {
    fn new(random: &mut Rng) -> Self {
        let calls = pick(random, [1, 5, 50]);
        let window = secs(1);
        let slots = pick(random, [1, 3, 3, 64]);
        let latest_start = pick(random, [0, 10]);
        let start = up_to(random, secs(latest_start));
        let longest = pick(random, [0, 60, 600, 1_200]);
        // Fewer executions can use up their retries before the breaker opens, and then look like bad inputs.
        let executions = random.usize(40..100);
        let bad = pick(random, [0..0, 0..0, 0..15, 10..25]);
        let bad_share = pick(random, [0.0, 0.0, 0.25]);
        let counts_rejected = random.bool();
        Self {
            slots,
            rate: pick(random, [None, None, Some(2.0), Some(7.0)]),
            batch_size: pick(random, [0, 0, 0, 2]).min(slots),
            mode: pick(random, [PollMode::Release, PollMode::Release, PollMode::Wait]),
            limit: pick(
                random,
                [
                    Limit::TokenBucket { per_second: calls as f64 },
                    Limit::FixedWindow { calls, window },
                    Limit::FixedWindow { calls: 30, window: secs(60) },
                    Limit::SlidingWindow { calls, window, counts_rejected },
                    Limit::Concurrency { calls },
                ],
            ),
            signal: pick(random, [Signal::RetryAfter, Signal::ErrorName]),
            call_time: secs(pick(random, [0.02, 0.5, 3.0])),
            trouble: pick(
                random,
                [Trouble::Throws, Trouble::Hangs, Trouble::CannotBeCalled, Trouble::ThrottlesEveryCall],
            ),
            during: start..start + up_to(random, secs(longest)),
            inputs: (0..executions).map(|index| bad.contains(&index) || random.f64() < bad_share).collect(),
        }
    }
}

/// When each call began and ended, and how many tasks it had.
type Calls = Arc<Mutex<Vec<(Instant, Instant, usize)>>>;

#[derive(Clone)]
struct Handler {
    scenario: Arc<Scenario>,
    remote: Arc<Remote>,
    calls: Calls,
    began: Instant,
}

impl Handler {
    async fn call(self, tasks: Vec<(Value, Context)>) -> Result<Vec<Result<(), Failure>>, Failure> {
        let began = Instant::now();
        let _record = OnDrop(|| self.calls.lock().unwrap().push((began, Instant::now(), tasks.len())));
        if self.scenario.during.contains(&self.began.elapsed()) {
            sleep(secs(0.02)).await;
            return Err(match self.scenario.trouble {
                Trouble::Throws => Failure::thrown("KeyError", "", ""),
                Trouble::Hangs => std::future::pending().await,
                Trouble::CannotBeCalled => Failure::new("Lambda.ENINotReadyException", "").of_nature(Nature::NotCalled),
                Trouble::ThrottlesEveryCall => Failure::thrown("RateLimitError", "", ""),
            });
        }
        self.remote.clone().call().await?;
        let answer =
            |input: &Value| if input["bad"] == true { Err(Failure::thrown("ValueError", "", "")) } else { Ok(()) };
        Ok(tasks.iter().map(|(input, _)| answer(input)).collect())
    }
}

/// Returns how many executions there were, and how many requeues.
pub(super) async fn run(seed: u64, requeues: bool) -> Result<[usize; 2], String> {
    let mut random = Rng::with_seed(seed);
    let scenario = Arc::new(Scenario::new(&mut random));
    let backlog =
        Backlog::on(pick(&mut random, [SAMPLE, STARTER]), scenario.inputs.iter().map(|bad| json!({"bad": bad})));
    let remote = Remote::new(scenario.limit, scenario.signal, scenario.call_time);
    let calls = Calls::default();
    let handler = Handler { scenario: scenario.clone(), remote, calls: calls.clone(), began: Instant::now() };

    let mut worker = backlog.worker().requeue(requeues).throttle_errors("RateLimitError");
    worker = worker.concurrency(scenario.slots).poll_mode(scenario.mode).batch_size(scenario.batch_size);
    if let Some(rate) = scenario.rate {
        worker = worker.tasks_per_second(rate);
    }
    worker = match scenario.batch_size {
        0 => worker.handler(move |input, context| {
            let call = handler.clone().call(vec![(input, context)]);
            async { call.await?.remove(0) }
        }),
        _ => worker.batch_handler(move |tasks| handler.clone().call(tasks)),
    };

    let good = Vec::from_iter((0..scenario.inputs.len()).filter(|index| !scenario.inputs[*index]));
    let have_ended = || good.iter().all(|execution| backlog.rig.ending(*execution).is_some());
    backlog.drain_until(&worker, || have_ended() || backlog.rig.elapsed() > scenario.during.end + secs(7_200)).await;

    let check = || -> Checked {
        limits_hold(&scenario, &calls.lock().unwrap())?;
        if is_left_alone(&scenario, &backlog) {
            return Ok(());
        }
        for execution in &good {
            let history = || backlog.rig.stack.stand_in.with(|model, _| model.executions[*execution].history.clone());
            let steps = || Vec::from_iter(history().into_iter().map(|(at, step)| (at - backlog.rig.began, step)));
            require!(backlog.has_succeeded(*execution), "a good input did not succeed: {:?}", steps());
        }
        Ok(())
    };
    check().map_err(|broken| format!("{broken}\n{scenario:?}"))?;
    Ok([scenario.inputs.len(), backlog.requeues().1])
}

/// Whether a bad release met so few executions that their retries can run out before the breaker opens. Those look
/// like bad inputs, as the docs say. Each has two retries, and the breaker needs ten failed calls.
fn is_left_alone(scenario: &Scenario, backlog: &Backlog) -> bool {
    let rolled_back = backlog.rig.began + scenario.during.end;
    let had_succeeded = |execution: &&usize| {
        let is_early_success = |(at, step): &(Instant, Step)| *step == Step::Succeeded && *at <= rolled_back;
        backlog.rig.stack.stand_in.with(|model, _| model.executions[**execution].history.iter().any(is_early_success))
    };
    let left = backlog.executions.len() - backlog.executions.iter().filter(had_succeeded).count();
    matches!(scenario.trouble, Trouble::Throws | Trouble::Hangs)
        && (1..5).contains(&left.div_ceil(scenario.batch_size.max(1)))
}

fn limits_hold(scenario: &Scenario, calls: &[(Instant, Instant, usize)]) -> Checked {
    let tasks = calls.iter().flat_map(|(began, ended, tasks)| vec![(*began, *ended); *tasks]);
    require!(most_at_once(tasks) <= scenario.slots, "the fleet passed its concurrency");
    let mut starts = Vec::from_iter(calls.iter().map(|(began, ..)| *began));
    starts.sort();
    let interval = secs(scenario.rate.map_or(0.0, f64::recip));
    require!(starts.windows(2).all(|pair| pair[1] - pair[0] + ROUNDING >= interval), "the fleet passed its rate");
    Ok(())
}

//! What a seed stands for: the settings, and the faults.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::config::PollMode;
use crate::tests::network::{DENY, ERROR_500, Effect, Op, THROTTLE};
use crate::tests::rig::secs;
use crate::worker::{Builder, Worker};

/// Faults end here. Arrivals go on, so that each seed also shows a healthy worker.
pub(super) const FAULTS_END: Duration = Duration::from_secs(3_600);
pub(super) const ARRIVALS_END: Duration = Duration::from_secs(7_200);

pub(super) fn pick<T, const N: usize>(random: &mut Rng, options: [T; N]) -> T {
    random.choice(options).unwrap()
}

pub(super) fn up_to(random: &mut Rng, most: Duration) -> Duration {
    Duration::from_millis(random.u64(..=most.as_millis() as u64))
}

#[derive(Debug)]
pub(super) struct Scenario {
    pub(super) random: Rng,
    pub(super) mode: PollMode,
    pub(super) activities: usize,
    pub(super) concurrency: usize,
    min_pollers: usize,
    pub(super) max_pollers: usize,
    poll_time: Duration,
    pub(super) task_time: Duration,
    pub(super) reserve: Duration,
    pub(super) heartbeat: Duration,
    pub(super) rate: Option<f64>,
    pub(super) timeout: Duration,
    pub(super) watches: bool,
    pub(super) round_trip: Duration,
    /// The chance that a call is spoiled, that an invocation is killed, and so on.
    pub(super) mishaps: f64,
    /// While one lasts, every call of a kind meets the same fault.
    storms: Vec<(Range<Duration>, Op, Effect)>,
}

impl Scenario {
    pub(super) fn new(seed: u64) -> Self {
        let mut own = Rng::with_seed(seed);
        let random = &mut own;
        let mode = pick(random, [PollMode::Release, PollMode::Release, PollMode::Wait, PollMode::HangUp]);
        let [poll_time, task_time, reserve] = [[0.2, 5.0, 20.0, 70.0], [0.5, 10.0, 30.0, 120.0], [1.0, 1.5, 5.0, 12.0]]
            .map(|options| secs(pick(random, options)));
        let longest_poll = if mode == PollMode::HangUp { poll_time } else { secs(65) };
        let (min_pollers, mishaps) = (pick(random, [1, 1, 2, 5]), pick(random, [0.0, 0.01, 0.05, 0.3]));
        let storm = |_| {
            let (start, op) = (
                up_to(random, FAULTS_END),
                pick(random, [Op::Poll, Op::Heartbeat, Op::Success, Op::Failure, Op::Start, Op::List]),
            );
            let refusal = pick(random, [DENY, Effect::Refuse("KmsAccessDeniedException")]);
            let effect = if random.u8(..5) == 0 { refusal } else { transient_fault(random, op) };
            (start..start + up_to(random, secs(400)), op, effect)
        };
        let storms = (0..if mishaps > 0.0 { 6 } else { 0 }).map(storm).collect();
        Self {
            mode,
            activities: pick(random, [1, 1, 2]),
            concurrency: pick(random, [1, 2, 5, 64]),
            min_pollers,
            max_pollers: min_pollers + pick(random, [0, 2, 15]),
            poll_time,
            task_time,
            reserve,
            heartbeat: secs(pick(random, [0, 3, 10, 10])),
            rate: pick(random, [None, None, None, Some(0.03), Some(1.5), Some(7.0)]),
            timeout: longest_poll + task_time + reserve + secs(pick(random, [2, 20, 200, 700])),
            watches: random.bool(),
            // The shortest reserve leaves 0.5 s, which must hold a rejected output and its failure.
            round_trip: secs(pick(random, [0.0, 0.02, 0.2])),
            mishaps,
            storms,
            random: own,
        }
    }

    pub(super) fn worker(&self) -> Builder {
        let worker = Worker::builder().poll_mode(self.mode).concurrency(self.concurrency);
        let worker = worker.min_pollers(self.min_pollers).max_pollers(self.max_pollers).poll_time(self.poll_time);
        let worker = worker.task_time(self.task_time).reserve_time(self.reserve).heartbeat_interval(self.heartbeat);
        self.rate.into_iter().fold(worker, Builder::tasks_per_second)
    }

    pub(super) fn has_mishap(&self, random: &mut Rng, elapsed: Duration) -> bool {
        elapsed < FAULTS_END && random.f64() < self.mishaps
    }

    pub(super) fn effect(&self, random: &mut Rng, elapsed: Duration, op: Op) -> Effect {
        match self.storms.iter().find(|(span, kind, _)| *kind == op && span.contains(&elapsed)) {
            Some((_, _, effect)) if elapsed < FAULTS_END => *effect,
            _ if self.has_mishap(random, elapsed) => transient_fault(random, op),
            _ => Effect::Pass,
        }
    }
}

fn transient_fault(random: &mut Rng, op: Op) -> Effect {
    // The service asks clients to allow a poll 5 s more than it holds one.
    let slow = Effect::Slow(up_to(random, secs(if op == Op::Poll { 4 } else { 12 })));
    let particular = match op {
        Op::Poll => Effect::Empty,
        Op::Start => Effect::Late(up_to(random, secs(20))),
        Op::Heartbeat => Effect::Refuse("KmsThrottlingException"),
        _ => slow,
    };
    pick(random, [THROTTLE, ERROR_500, Effect::LoseRequest, Effect::LoseReply, Effect::Break, slow, particular])
}

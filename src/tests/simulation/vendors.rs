//! Vendors that are put together from parts, so that they are not the ones that the pace was tuned on.

use std::time::Duration;

use fastrand::Rng;

use super::random::{between, one_in, pick};
use crate::stand_in::vendor::Limit;
use crate::tests::remote::{Habits, NO_LIMIT, Outages, Signal};
use crate::tests::rig::secs;

/// `rate` is its limit in calls a second, if it has one.
pub(in crate::tests) fn generate(random: &mut Rng, rate: Option<f64>, longest_call: Duration) -> Habits {
    let limit = rate.map_or(NO_LIMIT, |rate| limit(random, rate));
    let retry_after = Signal::RetryAfter(pick(random, [1, 1, 3, 30]));
    let signal = pick(random, [retry_after, retry_after, Signal::ErrorName, Signal::ErrorName, Signal::Unknown]);
    let call_time = secs(between(random, 0.005, longest_call.as_secs_f64()));
    let mut habits = Habits { call_time, ..Habits::new(limit, signal) };
    if one_in(random, 4) {
        habits.cap = Some(between(random, 1.0, 50.0) as usize);
    }
    if one_in(random, 10) {
        habits.threads = Some(random.usize(1..=8));
    }
    if rate.is_some() && one_in(random, 5) {
        habits.second_client = rate.unwrap_or_default() * random.f64() / 2.0;
    }
    if one_in(random, 3) {
        habits.random_share = pick(random, [0.02, 0.1, 0.3]);
    }
    if one_in(random, 10) {
        habits.hanging_share = 0.01;
    }
    if one_in(random, 4) {
        let period = secs(pick(random, [20, 50, 60, 170, 300]));
        habits.outages = Some(Outages { length: period.mul_f64(between(random, 0.05, 0.3)), period });
    }
    habits
}

pub(in crate::tests) fn limit(random: &mut Rng, per_second: f64) -> Limit {
    let window = secs(pick(random, [1, 1, 10, 60]));
    let calls = (per_second * window.as_secs_f64()).ceil() as usize;
    let counts_rejected = random.bool();
    pick(
        random,
        [
            Limit::TokenBucket { per_second },
            Limit::FixedWindow { calls, window },
            Limit::SlidingWindow { calls, window, counts_rejected },
        ],
    )
}

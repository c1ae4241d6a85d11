//! Choices from a seed.

use std::time::Duration;

use fastrand::Rng;

pub(in crate::tests) fn pick<T, const N: usize>(random: &mut Rng, options: [T; N]) -> T {
    random.choice(options).unwrap()
}

pub(in crate::tests) fn one_in(random: &mut Rng, count: u8) -> bool {
    random.u8(..count) == 0
}

pub(in crate::tests) fn up_to(random: &mut Rng, most: Duration) -> Duration {
    Duration::from_millis(random.u64(..=most.as_millis() as u64))
}

/// Each order of magnitude is as likely as any other.
pub(in crate::tests) fn between(random: &mut Rng, least: f64, most: f64) -> f64 {
    least * (most / least).powf(random.f64())
}

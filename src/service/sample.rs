//! Chooses the executions whose histories are read, when there are too many to read them all.

use aws_sdk_sfn::types::ExecutionListItem;

use super::histories::latest_change;

/// `status` names ten stuck executions, and some of the oldest may be waiting for something else.
const MOST_OF_THE_OLDEST: usize = 20;

/// Executions that are sampled together, so that each chosen one stands for equally many.
pub(super) struct Stratum<'a> {
    pub(super) size: usize,
    pub(super) chosen: Vec<&'a ExecutionListItem>,
}

impl<'a> Stratum<'a> {
    pub(super) fn of(executions: &'a [ExecutionListItem], histories: usize) -> Self {
        Self { size: executions.len(), chosen: evenly(executions, histories).collect() }
    }
}

/// The part of `histories` for `own` executions out of `all`. It is at least one, if there is any execution.
pub(super) fn share(histories: usize, own: usize, all: usize) -> usize {
    (histories * own).div_ceil(all.max(1))
}

/// `running` are newest first. An even sample would miss most of the oldest, which may be stuck, and would have too few
/// of those that started `since` this time to give a rate of arrivals. So those two get strata of their own.
pub(super) fn of_running(running: &[ExecutionListItem], histories: usize, since: u64) -> Vec<Stratum<'_>> {
    if running.len() <= histories || histories < 10 {
        return vec![Stratum::of(running, histories)];
    }
    let (later, oldest) = running.split_at(running.len() - MOST_OF_THE_OLDEST.min(histories / 5));
    let (newest, others) = later.split_at(later.partition_point(|execution| latest_change(execution) >= since));
    let left = histories - oldest.len();
    let for_newest = share(left, newest.len(), later.len()).clamp(left / 8, left - 1).min(newest.len());
    vec![Stratum::of(oldest, oldest.len()), Stratum::of(newest, for_newest), Stratum::of(others, left - for_newest)]
}

/// At most this many, one from each of as many equal parts. Where in its part each lies varies, because at a fixed
/// step the sample could fall in with a pattern, such as ten tenants who start executions in turn.
pub(super) fn evenly<T>(items: &[T], most: usize) -> impl Iterator<Item = &T> {
    let count = most.min(items.len());
    let start_of = move |part: usize| part * items.len() / count;
    let mut random = fastrand::Rng::with_seed(0);
    (0..count).map(move |part| &items[random.usize(start_of(part)..start_of(part + 1))])
}

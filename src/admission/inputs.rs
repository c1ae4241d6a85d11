//! An input is evidence once. Its first throttle may be the vendor's limit, and slows or pauses the queue. A further
//! one is its own affair: it waits by itself, for longer each time, and is requeued without a call meanwhile.

use std::collections::VecDeque;
use std::sync::Arc;

use super::backoff::next_wait;
use crate::lease::{Digest, Excuse, Millis, ThrottledInput, ThrottledInputs};

/// With these the item has about 50 KB.
const MOST_INPUTS: usize = 1_000;
/// Of these only the throttle itself is remembered, in 35 KB. If they came back as news, the queue would pause for them.
const MOST_MORE_INPUTS: usize = 5_000;
const FIRST_OWN_WAIT: Millis = 5_000;
/// An input is forgotten this long after its wait. A requeued task is back much sooner, unless it is behind a backlog.
const FORGOTTEN_AFTER: Millis = 3_600_000;
const SWEEP_INTERVAL: Millis = 60_000;
const MOST_TAKEN: usize = 32;

#[derive(Default)]
pub(super) struct Inputs {
    /// The last that the vendor has taken. Many executions may have the same, and that must not hide a real limit.
    taken: VecDeque<Digest>,
    next_sweep: Millis,
}

/// A throttle of one task.
pub(super) struct Throttle {
    pub(super) input: Digest,
    /// When its call started, and now.
    pub(super) started: Millis,
    pub(super) at: Millis,
    pub(super) wait: Millis,
    pub(super) is_in_crowd: bool,
}

impl Inputs {
    /// The earlier throttle that this input is blamed for, if there is one.
    pub(super) fn blame(&self, known: &ThrottledInputs, input: Digest) -> Option<ThrottledInput> {
        let without_details = || known.more.contains(&input.short()).then(ThrottledInput::default);
        known.each.get(&input).copied().or_else(without_details).filter(|_| !self.is_shared(known, input))
    }

    /// What was stored counts until this drain has seen a call taken.
    fn is_shared(&self, known: &ThrottledInputs, input: Digest) -> bool {
        let was_shared = || known.each.get(&input).is_some_and(|it| it.excuse == Some(Excuse::Shared));
        if self.taken.is_empty() { was_shared() } else { self.taken.contains(&input) }
    }

    /// Says whether the throttle is evidence about the vendor.
    pub(super) fn throttled(&self, known: &mut ThrottledInputs, throttle: Throttle) -> bool {
        let Throttle { input, started, at, wait, is_in_crowd } = throttle;
        let first = ThrottledInput { at, wait, repeats: 0, excuse: is_in_crowd.then_some(Excuse::Crowd) };
        let (entry, is_evidence) = match self.blame(known, input) {
            None if self.is_shared(known, input) => (ThrottledInput { excuse: Some(Excuse::Shared), ..first }, true),
            None => (first, true),
            // It was under way at the last throttle, and is part of that one.
            Some(last) if started < last.at => (last, last.repeats == 0),
            Some(last) => {
                let wait = wait.max(next_wait(last.wait).max(FIRST_OWN_WAIT));
                let excuse = last.excuse.filter(|excuse| *excuse == Excuse::Crowd);
                (ThrottledInput { at, wait, repeats: last.repeats + 1, excuse }, false)
            }
        };
        if known.each.len() >= MOST_INPUTS && !known.each.contains_key(&input) {
            make_room(known);
        }
        forget_short(known, input);
        known.edit().insert(input, entry);
        is_evidence
    }

    /// The vendor has taken a call with this input.
    pub(super) fn taken(&mut self, known: &mut ThrottledInputs, input: Digest) {
        if !self.taken.contains(&input) {
            self.taken.truncate(MOST_TAKEN - 1);
            self.taken.push_front(input);
        }
        match known.each.get(&input).map(|it| it.excuse) {
            None => forget_short(known, input),
            // So the crowd was not to blame, and its next throttles are evidence again.
            Some(Some(Excuse::Crowd)) => known.edit().retain(|_, it| it.excuse != Some(Excuse::Crowd)),
            Some(_) => drop(known.edit().remove(&input)),
        }
    }

    pub(super) fn forget_old(&mut self, known: &mut ThrottledInputs, now: Millis) {
        if now < self.next_sweep || (known.each.is_empty() && known.more.is_empty()) {
            return;
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        let is_recent = |input: &ThrottledInput| now < input.until().saturating_add(FORGOTTEN_AFTER);
        if known.each.is_empty() || !known.each.values().all(is_recent) {
            known.edit().retain(|_, input| is_recent(input));
            // These have no times. Those that still come back keep `each` full, so the rest are gone.
            if 2 * known.each.len() < MOST_INPUTS {
                known.more = Arc::default();
            }
        }
    }
}

/// Drops the details of the input that is least blamed.
fn make_room(known: &mut ThrottledInputs) {
    let least_blamed = known.each.iter().min_by_key(|(_, it)| (it.repeats > 0, it.until()));
    let Some((digest, input)) = least_blamed.map(|(digest, input)| (*digest, *input)) else { return };
    known.edit().remove(&digest);
    if input.excuse.is_none() && known.more.len() < MOST_MORE_INPUTS {
        Arc::make_mut(&mut known.more).insert(digest.short());
    }
}

fn forget_short(known: &mut ThrottledInputs, input: Digest) {
    if known.more.contains(&input.short()) {
        Arc::make_mut(&mut known.more).remove(&input.short());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_without_details_are_forgotten_with_the_rest_and_not_with_the_first() {
        let (mut inputs, mut known) = (Inputs::default(), ThrottledInputs::default());
        let digest = |number: u64| Digest::of(&number.to_string());
        for number in 0..1_500 {
            let at = number * 1_000;
            inputs.throttled(
                &mut known,
                Throttle { input: digest(number), started: at, at, wait: 0, is_in_crowd: false },
            );
        }
        inputs.forget_old(&mut known, FORGOTTEN_AFTER + 600_000);
        assert!(inputs.blame(&known, digest(550)).is_none() && inputs.blame(&known, digest(0)).is_some());
        inputs.forget_old(&mut known, FORGOTTEN_AFTER + 1_500_000);
        assert_eq!(known, ThrottledInputs::default());
    }
}

//! The narrowest scope of all: one input. It can be blamed for two things, and then it is kept from harming others.
//!
//! **A throttle.** An input is evidence once. Its first throttle may be the API's limit, and slows or pauses the queue.
//! A further one is its own affair: it waits by itself, for longer each time, and is requeued without a call meanwhile.
//!
//! **A crash.** An input that was running when a worker died is a *suspect*, and runs alone (see `isolation`). It is
//! cleared once it has run and the worker still lives. `lease::crashes` says how inputs become suspects.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::outcome::Outcome;
use crate::lease::{
    Cause, Crashes, Digest, FORGOTTEN_AFTER, Millis, ThrottledInput, ThrottledInputs, millis, next_wait,
};

/// With these the item has about 50 KB.
const MOST_INPUTS: usize = 1_000;
/// Of these only the throttle itself is remembered, in 35 KB. If they came back as news, the queue would pause for them.
const MOST_MORE_INPUTS: usize = 5_000;
const FIRST_OWN_WAIT: Millis = 5_000;
const SWEEP_INTERVAL: Millis = 60_000;
const MOST_ACCEPTED: usize = 32;

#[derive(Default)]
pub(super) struct Inputs {
    pub(super) throttled: ThrottledInputs,
    /// The last that the API has accepted. Many executions may have the same, and that must not hide a real limit.
    accepted: VecDeque<Digest>,
    next_sweep: Millis,
    pub(super) is_watching_for_crashes: bool,
    pub(super) suspects: BTreeSet<Digest>,
    /// Kept until the table no longer lists them as suspects.
    pub(super) cleared: BTreeSet<Digest>,
}

/// A throttle of one task.
struct Throttle {
    input: Digest,
    /// When its call started, and now.
    started: Millis,
    at: Millis,
    wait: Millis,
    is_widespread: bool,
}

impl Inputs {
    /// Learns from a call that `started` then, and returns what its outcome means for the wider scopes.
    /// `is_widespread` says that the API is throttling other calls too.
    pub(super) fn record(
        &mut self,
        input: Digest,
        outcome: &Outcome,
        started: Millis,
        is_widespread: bool,
        now: Millis,
    ) -> Outcome {
        match outcome {
            Outcome::Throttled { wait } => {
                let throttle = Throttle { input, started, at: now, wait: wait.map_or(0, millis), is_widespread };
                if !self.record_throttle(throttle) {
                    return Outcome::ThrottledAgain;
                }
            }
            Outcome::JobStarted => {}
            _ if outcome.is_accepted() => self.record_accepted(input),
            _ => {}
        }
        outcome.clone()
    }

    /// A handler has returned for this input. After a refusal it never got to the work that may kill the worker.
    pub(super) fn record_survival(&mut self, input: Digest, outcome: &Outcome) {
        if !outcome.is_refusal() && self.suspects.remove(&input) {
            self.cleared.insert(input);
        }
    }

    /// Takes what the table says of crashes, or nothing if no crash watch is on.
    pub(super) fn apply_crashes(&mut self, crashes: Option<&Crashes>) {
        self.is_watching_for_crashes = crashes.is_some();
        let none = BTreeSet::new();
        let listed = crashes.map_or(&none, |crashes| &crashes.suspects);
        self.cleared.retain(|input| listed.contains(input));
        self.suspects = listed - &self.cleared;
    }

    /// Whether this input's own wait is still on.
    pub(super) fn is_waiting(&self, input: Digest, now: Millis) -> bool {
        self.blame(input).is_some_and(|throttle| throttle.until() > now)
    }

    /// The earlier throttle that this input is blamed for, if there is one.
    pub(super) fn blame(&self, input: Digest) -> Option<ThrottledInput> {
        let known = &self.throttled;
        let without_details = || known.more.contains(&input.short()).then(ThrottledInput::default);
        known.each.get(&input).copied().or_else(without_details).filter(|_| !self.is_common(input))
    }

    /// What was stored counts until this drain has seen a call accepted.
    fn is_common(&self, input: Digest) -> bool {
        let was_common =
            || self.throttled.each.get(&input).is_some_and(|it| it.other_cause == Some(Cause::CommonInput));
        if self.accepted.is_empty() { was_common() } else { self.accepted.contains(&input) }
    }

    /// Says whether the throttle is evidence about the API.
    fn record_throttle(&mut self, throttle: Throttle) -> bool {
        let Throttle { input, started, at, wait, is_widespread } = throttle;
        let first = ThrottledInput { at, wait, repeats: 0, other_cause: is_widespread.then_some(Cause::Widespread) };
        let (entry, is_evidence) = match self.blame(input) {
            None if self.is_common(input) => (ThrottledInput { other_cause: Some(Cause::CommonInput), ..first }, true),
            None => (first, true),
            // It was under way at the first throttle, so several executions have this input.
            Some(last) if started < last.at && last.repeats == 0 => {
                (ThrottledInput { other_cause: Some(Cause::CommonInput), ..last }, true)
            }
            Some(last) if started < last.at => (last, false),
            Some(last) => {
                let wait = wait.max(next_wait(last.wait).max(FIRST_OWN_WAIT));
                let other_cause = last.other_cause.filter(|other_cause| *other_cause == Cause::Widespread);
                (ThrottledInput { at, wait, repeats: last.repeats + 1, other_cause }, false)
            }
        };
        let known = &mut self.throttled;
        if known.each.len() >= MOST_INPUTS && !known.each.contains_key(&input) {
            make_room(known);
        }
        forget_short(known, input);
        known.edit().insert(input, entry);
        is_evidence
    }

    /// The API has accepted a call with this input.
    fn record_accepted(&mut self, input: Digest) {
        if !self.accepted.contains(&input) {
            self.accepted.truncate(MOST_ACCEPTED - 1);
            self.accepted.push_front(input);
        }
        let known = &mut self.throttled;
        match known.each.get(&input).map(|it| it.other_cause) {
            None => forget_short(known, input),
            // So those throttles were the API's doing, and the next ones of the same inputs are evidence again.
            Some(Some(Cause::Widespread)) => known.edit().retain(|_, it| it.other_cause != Some(Cause::Widespread)),
            Some(_) => drop(known.edit().remove(&input)),
        }
    }

    pub(super) fn forget_old(&mut self, now: Millis) {
        let known = &mut self.throttled;
        if now < self.next_sweep || (known.each.is_empty() && known.more.is_empty()) {
            return;
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        // A requeued task is back much sooner, unless it is behind a backlog.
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

/// Drops the details of the input that is least blamed. One that may not be to blame goes last, since nothing would be
/// left of it, and its next throttle would be news again.
fn make_room(known: &mut ThrottledInputs) {
    let least_blamed = known.each.iter().min_by_key(|(_, it)| (it.other_cause.is_some(), it.repeats > 0, it.until()));
    let Some((digest, input)) = least_blamed.map(|(digest, input)| (*digest, *input)) else { return };
    known.edit().remove(&digest);
    if input.other_cause.is_none() && known.more.len() < MOST_MORE_INPUTS {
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
        let mut inputs = Inputs::default();
        let digest = |number: u64| Digest::of(&number.to_string());
        for number in 0..1_500 {
            let at = number * 1_000;
            inputs.record_throttle(Throttle { input: digest(number), started: at, at, wait: 0, is_widespread: false });
        }
        inputs.forget_old(FORGOTTEN_AFTER + 600_000);
        assert!(inputs.blame(digest(550)).is_none() && inputs.blame(digest(0)).is_some());
        inputs.forget_old(FORGOTTEN_AFTER + 1_500_000);
        assert_eq!(inputs.throttled, ThrottledInputs::default());
    }
}

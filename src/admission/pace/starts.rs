//! The recent starts, and how many of them were throttled.
//!
//! A call counts as accepted until it is throttled, because a refusal comes quickly and an answer may take minutes.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const SLOT: Duration = Duration::from_millis(100);
const MOST_SLOTS: usize = 300;
const FEW_SLOTS: usize = 6;
const FEW_SECONDS: Duration = Duration::from_secs(3);
/// Most APIs let a caller be a second's worth of calls ahead of their rate.
const HEAD_START: f64 = 1.0;

/// A call, as far as the pace goes.
#[derive(Clone, Copy)]
pub(in crate::admission) struct Attempt {
    pub(in crate::admission) started: Instant,
    pub(in crate::admission) tasks: usize,
    /// It was the pace that kept it from starting sooner. Only such a call tests the pace.
    pub(in crate::admission) is_pace_limited: bool,
    /// Its inputs have all been throttled before, so a throttle of it will not be counted.
    pub(in crate::admission) is_repeat: bool,
}

impl Attempt {
    pub(in crate::admission) fn of_one(started: Instant) -> Self {
        Self { started, tasks: 1, is_pace_limited: false, is_repeat: false }
    }
}

#[derive(Default)]
pub(super) struct Starts(VecDeque<Slot>);

/// The calls that started within a tenth of a second. A batch may be throttled in part.
struct Slot {
    began: Instant,
    calls: f64,
    throttled: f64,
}

impl Starts {
    pub(super) fn add(&mut self, at: Instant) {
        match self.0.back_mut() {
            Some(slot) if at < slot.began + SLOT => slot.calls += 1.0,
            _ => self.0.push_back(Slot { began: at, calls: 1.0, throttled: 0.0 }),
        }
        if self.0.len() > MOST_SLOTS {
            self.0.pop_front();
        }
    }

    /// This `share` of the call that `started` then was throttled.
    pub(super) fn throttle(&mut self, started: Instant, share: f64) {
        if let Some(slot) = self.0.iter_mut().rev().find(|slot| slot.began <= started) {
            slot.throttled = slot.calls.min(slot.throttled + share);
        }
    }

    /// The highest rate that the API has surely accepted in any spell that ended `at` then. So a quiet spell before a
    /// burst doesn't lower it.
    pub(super) fn rate_accepted(&self, at: Instant, background: f64) -> f64 {
        let (mut accepted, mut highest) = (0.0, 0.0_f64);
        for slot in self.back_from(at) {
            accepted += slot.calls - slot.throttled;
            // The best of many spells was a lucky one, so one standard error comes off.
            let surely_accepted = accepted - (background * accepted).sqrt();
            highest = highest.max(surely_accepted / ((at - slot.began).as_secs_f64() + HEAD_START));
        }
        highest / (1.0 - background)
    }

    /// The rate over the last few seconds and calls only, in case the limit has fallen.
    pub(super) fn rate_accepted_lately(&self, at: Instant) -> f64 {
        let lately = self
            .back_from(at)
            .enumerate()
            .take_while(|(index, slot)| *index < FEW_SLOTS || at - slot.began < FEW_SECONDS);
        let (accepted, span) = lately.fold((0.0, Duration::ZERO), |(accepted, _), (_, slot)| {
            (accepted + slot.calls - slot.throttled, at - slot.began)
        });
        accepted / (span.as_secs_f64() + HEAD_START)
    }

    /// The calls that were throttled in a row up to the one that `started` then, and the time that they span.
    pub(super) fn throttled_in_a_row(&self, started: Instant) -> (f64, Duration) {
        let streak = self.back_from(started).take_while(|slot| slot.calls - slot.throttled < 1e-6);
        streak.fold((0.0, Duration::ZERO), |(calls, _), slot| (calls + slot.calls, started - slot.began))
    }

    fn back_from(&self, at: Instant) -> impl Iterator<Item = &Slot> {
        self.0.iter().rev().skip_while(move |slot| slot.began > at)
    }
}

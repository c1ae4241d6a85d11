//! What a rate promises, as docs/reference/limits.md states it. This uses none of the worker's own code.

use std::time::Duration;

use tokio::time::Instant;

use super::history::{Invoked, ROUNDING};
use crate::tests::rig::secs;

const CAUGHT_UP: Duration = Duration::from_millis(50);

/// Takes the starts under one limit in their order.
#[derive(Default)]
pub(super) struct Meter {
    /// When the last start would have been if none were closer than their gap, and that gap.
    evenly: Option<(Instant, Duration)>,
    /// The starts since the rate last changed.
    starts: Vec<Instant>,
    may_catch_up: bool,
}

impl Meter {
    /// Counts a start, and says whether it keeps to the rate.
    pub(super) fn allows(&mut self, at: Instant, rate: Option<f64>, by: &Invoked) -> bool {
        let Some(rate) = rate else {
            *self = Self::default();
            return true;
        };
        let gap = secs(rate.recip());
        if self.evenly.is_some_and(|(_, last_gap)| last_gap != gap) {
            self.starts.clear();
        }
        self.may_catch_up |= by.is_ever_late();
        let slack = if self.may_catch_up { CAUGHT_UP + ROUNDING } else { ROUNDING };
        let earliest = self.evenly.map_or(at, |(last, last_gap)| last + gap.min(last_gap));
        let in_a_second = rate.ceil() as usize;
        let first_of_second = self.starts.len().checked_sub(in_a_second).map(|index| self.starts[index]);
        self.evenly = Some((at.max(earliest), gap));
        self.starts.push(at);
        at + slack >= earliest && first_of_second.is_none_or(|first| at - first + ROUNDING >= gap * in_a_second as u32)
    }

    pub(super) fn last_start(&self) -> Option<Instant> {
        self.starts.last().copied()
    }
}

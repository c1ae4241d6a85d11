//! Finding the vendor's pace from its throttles.
//!
//! The first throttle sets the pace from the rate of the calls that the vendor has recently taken. Each
//! later round of throttles cuts it by a fifth, and each call that is taken raises it a little. It climbs
//! quickly, except near the ceiling: the pace at which it was last throttled. There it lingers, since
//! that is probably the vendor's limit and each throttle costs a call and often a wait.
//!
//! A vendor that counts in long windows takes a burst, and then nothing for a while. Its rate shows only
//! when it takes calls again: those of the burst, over the time from the burst's start until then.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::{Blocked, InUse, Rate, trial};
use crate::config::Batch;
use crate::lease::{BackPressure, Burst, Clock, Millis, Pace, Pause, millis};

const CUT: f64 = 0.8;
/// What a call that is taken adds to the calls a second. So these are also the shares by which the pace grows
/// in a second. A long window hides for a long time that the pace is too fast, so there it grows more slowly.
const QUICK_STEP: f64 = 0.03;
const LONG_WINDOW_STEP: f64 = 0.006;
const SLOW_STEP: f64 = 0.0007;
/// Where it lingers, as shares of the ceiling.
const NEAR_CEILING: Range<f64> = 0.94..1.01;
const SLOWEST: f64 = 0.02;
const FASTEST: f64 = 100_000.0;
/// Calls count as recent for this long, and the last few for longer, so that a slow pace can be measured too.
const RECENT: Duration = Duration::from_secs(10);
const FEW: usize = 10;
/// A vendor that takes no call for this long has reached the end of a window. Any longer is a quota or an outage.
const REST_OF_LONG_WINDOW: Range<Duration> = Duration::from_secs(3)..Duration::from_secs(120);
const FIRST_WAIT: Millis = 1_000;
/// A pace that has met no throttle for this long says nothing any more.
const FORGOTTEN_AFTER: Millis = 3_600_000;

pub(super) struct Pacer {
    batch: Option<Batch>,
    /// The configured rate.
    fastest: f64,
    next_start: Instant,
    /// The calls that were taken recently: how many in each tenth of a second, oldest first.
    recent: VecDeque<(Instant, usize)>,
    /// The calls that were taken since the last throttle.
    burst: Option<Burst>,
    has_taken_a_call: bool,
    /// When it last answered a throttle. Calls that started before that are of the same round.
    last_cut: Option<Instant>,
}

impl Pacer {
    pub(super) fn new(rate: Option<f64>, batch: Option<Batch>, now: Instant) -> Self {
        Self {
            batch,
            fastest: rate.unwrap_or(FASTEST),
            next_start: now,
            recent: VecDeque::new(),
            burst: None,
            has_taken_a_call: false,
            last_cut: None,
        }
    }

    fn as_rate(&self, state: &BackPressure) -> Option<Rate> {
        Some(Rate::new(Some(state.pace.as_ref()?.per_second), self.batch, self.next_start))
    }

    pub(super) fn check(&self, state: &BackPressure, in_use: &InUse, now: Instant) -> Result<(), Blocked> {
        self.as_rate(state).map_or(Ok(()), |rate| rate.check(in_use, now))
    }

    pub(super) fn check_start(&self, state: &BackPressure, now: Instant) -> Result<(), Blocked> {
        self.as_rate(state).map_or(Ok(()), |rate| rate.check_start(now))
    }

    pub(super) fn keep_below(&mut self, rate: Option<f64>) {
        self.fastest = rate.unwrap_or(FASTEST);
    }

    /// Books a start at the vendor's pace.
    pub(super) fn book(&mut self, state: &BackPressure, now: Instant) -> Instant {
        let Some(mut rate) = self.as_rate(state) else { return now };
        let start = rate.book(now);
        self.next_start = rate.next_start;
        start
    }

    pub(super) fn interval(&self, state: &BackPressure) -> Duration {
        self.as_rate(state).map_or(Duration::ZERO, |rate| rate.interval)
    }

    pub(super) fn next_start(&self) -> Instant {
        self.next_start
    }

    pub(super) fn last_cut(&self) -> Option<Instant> {
        self.last_cut
    }

    /// The vendor did not throttle the call that `started` then, whatever else became of it.
    pub(super) fn taken(&mut self, state: &mut BackPressure, started: Instant, clock: Clock, now: Instant) {
        self.count_recent(now);
        // A call from before the last cut says nothing about the new pace.
        let is_news = self.last_cut.is_none_or(|cut| started >= cut);
        if is_news || state.pace.is_none() {
            self.has_taken_a_call = true;
            state.throttle_wait = None;
        }
        let began = clock.now().saturating_sub(millis(now - started));
        if let Some(burst) = state.burst.take_if(|burst| burst.ended < began) {
            self.learn_from_window(state, &burst, began, clock);
        }
        // A call that started before a burst's throttle is part of that burst.
        let burst = match &mut state.burst {
            Some(burst) => burst,
            None => self.burst.get_or_insert(Burst { began, ended: began, calls: 0 }),
        };
        burst.calls += 1;

        let Some(pace) = &mut state.pace else { return };
        if clock.now() > pace.throttled_at + FORGOTTEN_AFTER {
            state.pace = None;
        } else if is_news {
            pace.per_second = (pace.per_second + step(pace)).min(self.fastest);
        }
    }

    /// The vendor has taken calls again, from `resumed` on.
    fn learn_from_window(&mut self, state: &mut BackPressure, burst: &Burst, resumed: Millis, clock: Clock) {
        let time_since = |reading: Millis| Duration::from_millis(resumed.saturating_sub(reading));
        // At a slow pace, a gap of a few calls is no sign of anything.
        let shortest = REST_OF_LONG_WINDOW.start.max(self.interval(state) * 3);
        if burst.calls == 0 || !(shortest..REST_OF_LONG_WINDOW.end).contains(&time_since(burst.ended)) {
            return;
        }
        let rate = burst.calls as f64 / time_since(burst.began).as_secs_f64();
        state.pace = Some(Pace {
            per_second: self.bounded(rate),
            // The window opened again somewhat before this call.
            ceiling: Some(rate * 1.03),
            has_long_window: true,
            throttled_at: clock.now(),
        });
    }

    pub(super) fn throttled(
        &mut self,
        state: &mut BackPressure,
        started: Instant,
        wait: Option<Duration>,
        clock: Clock,
        now: Instant,
    ) {
        let reading = clock.now();
        if let Some(wait) = wait {
            let cause = format!("the handler was told to wait for {} s", wait.as_secs_f64());
            state.extend_pause(Pause { until: Some(reading + millis(wait)), cause });
        }
        if self.last_cut.is_some_and(|cut| started <= cut) {
            return;
        }
        self.last_cut = Some(now);
        // The calls of a first burst may all be running still.
        let empty = Burst { began: reading, ended: reading, calls: 0 };
        let burst = self.burst.take().unwrap_or(empty);
        state.burst.get_or_insert(Burst { ended: reading, ..burst });
        if std::mem::take(&mut self.has_taken_a_call) {
            let pace = self.cut(state.pace.as_ref(), wait, reading, now);
            self.next_start = now + Duration::from_secs_f64(pace.per_second.recip());
            state.pace = Some(pace);
        } else {
            // There is no rate to go by, and a slower pace may not help at all.
            let wait = trial::doubled(state.throttle_wait, FIRST_WAIT);
            state.throttle_wait = Some(wait);
            self.next_start = now;
            let cause = "the vendor throttles every call".to_owned();
            state.extend_pause(Pause { until: Some(reading + wait), cause });
        }
    }

    fn cut(&self, last: Option<&Pace>, wait: Option<Duration>, reading: Millis, now: Instant) -> Pace {
        let measured = self.measure(now).min(self.fastest);
        // If far fewer calls were made than the pace allows, it was not the pace that met the limit.
        let ceiling = last.map(|pace| pace.per_second).filter(|pace| measured >= 0.6 * pace);
        Pace {
            per_second: self.bounded(CUT * ceiling.unwrap_or(measured)),
            ceiling,
            has_long_window: last.is_some_and(|pace| pace.has_long_window),
            // A long wait is part of the throttle, so the pace must not be forgotten during it.
            throttled_at: reading + wait.map_or(0, millis),
        }
    }

    fn bounded(&self, per_second: f64) -> f64 {
        per_second.max(SLOWEST).min(self.fastest)
    }

    /// The calls a second that were taken recently. A quiet spell before them must not lower that.
    fn measure(&self, now: Instant) -> f64 {
        let rate_within = |age: Duration| {
            let mut counted = self.recent.iter().filter(|(at, _)| now - *at <= age).peekable();
            let span = counted.peek().map_or(0.0, |(first, _)| (now - *first).as_secs_f64());
            counted.map(|(_, calls)| calls).sum::<usize>() as f64 / span.max(1.0)
        };
        rate_within(RECENT).max(rate_within(Duration::MAX))
    }

    fn count_recent(&mut self, now: Instant) {
        match self.recent.back_mut() {
            Some((at, calls)) if now - *at < Duration::from_millis(100) => *calls += 1,
            _ => self.recent.push_back((now, 1)),
        }
        while self.recent.len() > FEW && self.recent.front().is_some_and(|(at, _)| now - *at > RECENT) {
            self.recent.pop_front();
        }
    }
}

fn step(pace: &Pace) -> f64 {
    match pace.ceiling.map(|ceiling| pace.per_second / ceiling) {
        Some(share) if NEAR_CEILING.contains(&share) => SLOW_STEP,
        Some(share) if share > 1.0 && pace.has_long_window => LONG_WINDOW_STEP,
        _ => QUICK_STEP,
    }
}

pub(super) fn explain(state: &BackPressure) -> String {
    match &state.pace {
        Some(pace) => format!("the vendor's pace is {:.2} calls a second", pace.per_second),
        None => "the rate allows no further start yet".to_owned(),
    }
}

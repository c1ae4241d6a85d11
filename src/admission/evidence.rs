//! Whose fault an error is that the worker doesn't know. It is judged by what happens next.
//!
//! - **The API is overloaded** if most recent calls fail with that error, or if inputs that failed with it succeed on a
//!   later try. The task is requeued, and the worker slows down as it would for a throttle.
//! - **Otherwise the input is at fault.** The task fails under its error's own name, and slows nobody.
//!
//! Overload and bad inputs can share a name. So an input is requeued in this way only so many times, and one that has
//! failed while later calls succeeded is *singled out*. Its further failures don't count toward the circuit breaker, and
//! count against the pace only while most failed inputs recover.

use std::collections::VecDeque;

use super::lanes::LaneId;
use super::pace::History;
use crate::lease::{CallSeq, Digest, ErrorTag, Evidence, FailedInput, Millis, Overload, OverloadSign};

/// With the recommended `Retry` rule that takes 25 minutes in the mean, and at most 51.
const MOST_REQUEUES: u8 = 10;
/// "Most calls fail" goes by this many, in the order of their starts.
const RECENT_CALLS: usize = 30;
/// A long queue gives luck many chances, so there the failures must be this many more than half: 9 of 10 calls, or 19 of
/// 30. With a quarter of the inputs bad, luck gets there in under one of 10,000 calls.
const CLEAR_MAJORITY: usize = 4;
const FEWEST_CALLS: usize = 10;
/// An overloaded API may fail in several ways. An error that makes less than one in this many of the failures may just be
/// a bad input's.
const MOST_FAILURES_PER_ERROR: usize = 3;
/// One recovery may follow a stray fault, which is worth a requeue. It takes this many to slow the queue down.
const RECOVERIES_TO_SLOW_DOWN: i32 = 3;
/// An error stops being taken for overload once this many inputs have failed with it again, and none has recovered.
/// A bad input never recovers, so one that does is much stronger evidence than many failures are.
const DOUBTS_AFTER_MOST_FAIL: u32 = 10;
const DOUBTS_AFTER_RECOVERY: u32 = 50;
/// Whether most failed inputs recover goes by about this many of the latest.
const LONGEST_LEAD: i32 = 20;
/// A handler may make up a new name for each failure.
const MOST_ERRORS: usize = 8;
/// Failures are judged when they end, and by then this many later calls may have started.
const REMEMBERED_CALLS: usize = 512;

#[derive(Default)]
pub(super) struct Judge {
    pub(super) evidence: Evidence,
    /// Oldest first.
    calls: VecDeque<RecentCall>,
    /// The failures that no later call of their lane has succeeded after, oldest first.
    unexplained: VecDeque<(CallSeq, LaneId, Digest)>,
    latest_success: Option<(CallSeq, LaneId)>,
    /// What it has concluded since the drain last asked, in words.
    pub(super) news: Vec<String>,
}

struct RecentCall {
    call: CallSeq,
    /// The error for which its input is singled out. Such a call says nothing about the API, unless it fails with another.
    expected: Option<ErrorTag>,
    failed: Option<ErrorTag>,
}

/// One task's call.
#[derive(Clone, Copy)]
pub(super) struct Try {
    pub(super) call: CallSeq,
    pub(super) lane: LaneId,
    pub(super) input: Digest,
}

/// What else was going on as a call failed.
#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    /// A call that started earlier is still running, and may be using all that the API has.
    pub(super) is_beside_earlier_call: bool,
    /// Another task in the worker has the same input, so the failures of that input are not all this task's.
    pub(super) is_input_shared: bool,
    /// Most tasks of the call have failed. A bad item in a batch says nothing about the API.
    pub(super) has_call_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Judgement {
    /// Why the worker is to slow down, if it is.
    pub(super) slows_down_for: Option<OverloadSign>,
    pub(super) is_singled_out: bool,
    pub(super) deserves_requeue: bool,
}

impl Judge {
    /// Leave out the calls of a group that is failing, since those are likely to fail whatever the API's load.
    pub(super) fn started(&mut self, call: CallSeq, input: Digest) {
        if self.calls.len() == REMEMBERED_CALLS {
            self.calls.pop_front();
        }
        self.calls.push_back(RecentCall { call, expected: self.singled_out_for(input), failed: None });
    }

    fn singled_out_for(&self, input: Digest) -> Option<ErrorTag> {
        self.evidence.failed_inputs.get(input).filter(|failed| failed.is_singled_out).map(|failed| failed.error)
    }

    /// Unless its error is taken for overload, a failure of the input leaves the pace alone in any case.
    pub(super) fn history(&self, input: Digest) -> History {
        match self.singled_out_for(input).and_then(|error| self.evidence.overload_by(error)) {
            None => History::Clean,
            Some(overload) if overload.lead_of_recoveries >= RECOVERIES_TO_SLOW_DOWN => History::Retry,
            Some(_) => History::Blamed,
        }
    }

    pub(super) fn succeeded(&mut self, this: Try, now: Millis) {
        self.latest_success = self.latest_success.max(Some((this.call, this.lane)));
        if let Some(failed) = self.evidence.failed_inputs.remove(this.input) {
            self.conclude(failed.error, OverloadSign::RetriesSucceed, now);
        }
        let inputs = &mut self.evidence.failed_inputs;
        self.unexplained.retain(|(call, lane, input)| {
            let is_passed = *lane == this.lane && *call <= this.call;
            if is_passed {
                inputs.update(*input, |failed| failed.is_singled_out = true);
            }
            !is_passed
        });
    }

    pub(super) fn failed(&mut self, this: Try, error: &str, around: Circumstances, now: Millis) -> Judgement {
        let tag = self.remember_error(error, now);
        let mut earlier = self.evidence.failed_inputs.get(this.input).unwrap_or_default();
        earlier.is_singled_out &= earlier.error == tag;
        if earlier.is_singled_out && earlier.failures == 1 {
            self.doubt(error);
        }
        if around.has_call_failed && self.do_most_calls_fail(this.call, tag) {
            self.conclude(tag, OverloadSign::MostCallsFail, now);
        }

        let is_passed = self.latest_success.is_some_and(|(call, lane)| lane == this.lane && call >= this.call);
        // While most failed inputs recover, one that fails right after another call has probably met the same trouble.
        let is_part_of_run = self.history(this.input) == History::Retry && self.follows_fresh_failure(this.call);
        let failures = earlier.failures.saturating_add(u8::from(!around.is_input_shared && !is_part_of_run));
        let failed = FailedInput { error: tag, failures, is_singled_out: earlier.is_singled_out || is_passed };
        self.evidence.failed_inputs.insert(this.input, failed);
        if !failed.is_singled_out {
            if self.unexplained.len() == REMEMBERED_CALLS {
                self.unexplained.pop_front();
            }
            self.unexplained.push_back((this.call, this.lane, this.input));
        }

        let overload = self.evidence.overload_by(tag);
        let slows_down_for = overload.filter(|overload| overload.slows_down).map(|overload| overload.sign);
        // A few executions give too few calls for a majority. Their last retry is kept until the earlier call has ended.
        let is_too_early_to_tell = around.is_beside_earlier_call && !failed.is_singled_out && earlier.failures > 0;
        let deserves_requeue = (overload.is_some() || is_too_early_to_tell) && failures <= MOST_REQUEUES;
        Judgement { slows_down_for, is_singled_out: earlier.is_singled_out, deserves_requeue }
    }

    /// An outage explains the latest failures, so the success that ends it singles out none of their inputs.
    pub(super) fn breaker_opened(&mut self) {
        self.unexplained.clear();
    }

    /// Whether a state's own loop, which `lasts` this long, has seen no success for half of that time.
    pub(super) fn is_loop_overdue(&mut self, lasts: Millis, now: Millis) -> bool {
        // A loop that stopped long ago belonged to other executions.
        let going_on = self.evidence.looping.filter(|[_, latest]| now < latest.saturating_add(lasts));
        let since = going_on.map_or(now, |[since, _]| since);
        self.evidence.looping = Some([since, now]);
        now.saturating_sub(since) >= lasts / 2
    }

    fn remember_error(&mut self, error: &str, now: Millis) -> ErrorTag {
        let errors = &mut self.evidence.errors;
        errors.entry(error.to_owned()).or_default().failed_at = now;
        if errors.len() > MOST_ERRORS {
            let others = errors.iter().filter(|(name, _)| *name != error);
            let least_needed = others.min_by_key(|(_, it)| (it.overload.is_some(), it.failed_at));
            least_needed.map(|(name, _)| name.clone()).and_then(|name| errors.remove(&name));
        }
        ErrorTag::of(error)
    }

    /// Failures are often quicker than successes, so a call that is still running counts as a success.
    fn do_most_calls_fail(&mut self, call: CallSeq, error: ErrorTag) -> bool {
        let Ok(position) = self.calls.binary_search_by_key(&call, |it| it.call) else { return false };
        self.calls[position].failed = Some(error);
        if self.calls[position].expected == Some(error) {
            return false;
        }
        let telling = self.calls.iter().rev().filter(|it| it.expected != Some(error));
        let is_majority = |calls: &[&RecentCall], margin: usize| {
            let failures = calls.iter().filter_map(|it| it.failed);
            let with_error = failures.clone().filter(|failed| *failed == error).count();
            let failures = failures.count();
            calls.len() >= FEWEST_CALLS
                && MOST_FAILURES_PER_ERROR * with_error >= failures
                && failures >= calls.len() / 2 + margin
        };
        let all = Vec::from_iter(telling.clone().take(RECENT_CALLS));
        // Results come out of order, so this looks back from the latest failure.
        let recent = Vec::from_iter(telling.skip_while(|it| it.failed != Some(error)).take(RECENT_CALLS));
        (all.len() < RECENT_CALLS && is_majority(&all, 1))
            || (FEWEST_CALLS..=recent.len()).any(|calls| is_majority(&recent[..calls], CLEAR_MAJORITY + calls % 2))
    }

    fn follows_fresh_failure(&self, call: CallSeq) -> bool {
        let before = self.calls.iter().rfind(|it| it.call < call);
        before.is_some_and(|it| it.failed.is_some() && it.expected.is_none())
    }

    fn conclude(&mut self, tag: ErrorTag, sign: OverloadSign, now: Millis) {
        let Some((name, error)) = self.evidence.errors.iter_mut().find(|(name, _)| ErrorTag::of(name) == tag) else {
            return;
        };
        let overload = error.overload.get_or_insert_with(|| {
            self.news.push(sign.conclusion(name));
            Overload { sign, at: now, doubts_left: DOUBTS_AFTER_MOST_FAIL, lead_of_recoveries: 0, slows_down: false }
        });
        overload.at = now;
        if sign == OverloadSign::RetriesSucceed {
            overload.sign = sign;
            overload.doubts_left = DOUBTS_AFTER_RECOVERY;
            overload.lead_of_recoveries = LONGEST_LEAD.min(overload.lead_of_recoveries + 1);
        }
        overload.slows_down |=
            sign == OverloadSign::MostCallsFail || overload.lead_of_recoveries >= RECOVERIES_TO_SLOW_DOWN;
    }

    /// An input has failed a second time, although others succeeded in between.
    fn doubt(&mut self, name: &str) {
        let Some(error) = self.evidence.errors.get_mut(name) else { return };
        if let Some(overload) = &mut error.overload {
            overload.doubts_left = overload.doubts_left.saturating_sub(1);
            overload.lead_of_recoveries = (overload.lead_of_recoveries - 1).max(-LONGEST_LEAD);
        }
        if error.overload.take_if(|overload| overload.doubts_left == 0).is_some() {
            self.news.push(format!("inputs that fail with {name} fail again, so it is treated as a bad input"));
        }
    }
}

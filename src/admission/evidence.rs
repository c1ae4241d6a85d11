//! Whose fault an error is that the worker doesn't know. It is judged by what happens next.
//!
//! - **The API is overloaded** if most recent calls fail with that error, or if inputs that failed with it succeed on a
//!   later try. The task is requeued, and the worker slows down as it would for a throttle.
//! - **Otherwise the input is at fault.** The task fails under its error's own name, and slows nobody.
//!
//! While the evidence is unclear, the worker delays a task rather than spend its last retry, because a delay loses nothing.
//!
//! Overload and bad inputs can share a name. So an input is requeued in this way only so many times, and one that has
//! failed while later calls succeeded is *singled out*. Its further failures don't count toward the circuit breaker, and
//! count against the pace only while many retries succeed.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::lanes::LaneId;
use super::pace::History;
use super::recent_calls::{Majority, REMEMBERED_CALLS, RecentCalls};
use crate::lease::{CallSeq, Digest, ErrorTag, Evidence, FailedInput, Millis, Overload, OverloadSign};

/// With the recommended `Retry` rule that takes 25 minutes in the mean, and at most 51.
const MOST_REQUEUES: u8 = 10;
/// Once few retries succeed, the input is probably bad. The two longest waits are left out, so that it ends within an hour.
const MOST_REQUEUES_IF_BLAMED: u8 = 8;
/// While the evidence is unclear, an input gets as many calls again as the recommended `Retry` rule gives it.
const MOST_REQUEUES_IN_DOUBT: u8 = 3;
/// In `Overload::lead_of_recoveries`, a retry that succeeds outweighs this many that fail. So the lead grows as long as
/// one in seven succeeds, as it does even well above an API's limit. Bad inputs never do.
const WORTH_OF_RECOVERY: i32 = 6;
/// One recovery may follow a stray fault, which is worth a requeue. It takes three to slow the queue down.
const RECOVERIES_TO_SLOW_DOWN: i32 = 3;
/// The lead stays within these, so that a change soon shows.
const LEADS: RangeInclusive<i32> = -20..=80;
/// An error stops being taken for overload once this many retries have failed with it, and none has succeeded.
/// A bad input never recovers, so one that does is much stronger evidence than many failures are.
const DOUBTS_AFTER_MOST_FAIL: u32 = 10;
const DOUBTS_AFTER_RECOVERY: u32 = 100;
/// This many failures in a row are more than a lone bad execution makes.
const LONG_RUN_OF_FAILURES: usize = 4;
/// An API that counts by the minute takes calls again within this time.
const LONGEST_REFUSAL: Millis = 120_000;
/// A handler may make up a new name for each failure.
const MOST_ERRORS: usize = 8;

#[derive(Default)]
pub(super) struct Judge {
    pub(super) evidence: Evidence,
    calls: RecentCalls,
    /// The failures that no later call of their lane has succeeded after, oldest first.
    unexplained: VecDeque<(CallSeq, LaneId, Digest)>,
    latest_success: Option<(CallSeq, LaneId)>,
    /// What it has concluded since the drain last asked, in words.
    pub(super) news: Vec<String>,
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
    /// The error itself says that the input is not at fault, so even a lone task is worth a requeue.
    pub(super) has_api_taken_blame: bool,
    /// It took longer to fail than calls take to succeed.
    pub(super) looks_like_timeout: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Judgement {
    /// Why the worker is to slow down, if it is.
    pub(super) slows_down_for: Option<OverloadSign>,
    /// Its input has failed before in such a way that this failure is no sign of an outage.
    pub(super) was_expected: bool,
    /// Few retries succeed, so this one is no reason to cut the pace.
    pub(super) may_be_its_input: bool,
    pub(super) deserves_requeue: bool,
}

impl Judge {
    /// Leave out the calls of a group that is failing, since those are likely to fail whatever the API's load.
    pub(super) fn started(&mut self, call: CallSeq, input: Digest) {
        self.calls.begin_with(&self.evidence.latest_calls);
        let expected = self.evidence.failed_inputs.get(input).filter(|earlier| self.is_failure_expected(*earlier));
        self.calls.started(call, input, expected.map(|failed| failed.error));
    }

    /// No success can single out the last inputs of a backlog, and two of them could fail often enough to pass for an
    /// outage. So where an error is known to come from bad inputs, only an input's first two failures are news.
    fn is_failure_expected(&self, earlier: FailedInput) -> bool {
        let is_bad = |other: FailedInput| other.error == earlier.error && other.is_singled_out && other.failures > 1;
        earlier.is_singled_out
            || (earlier.failures > 1
                && self.evidence.overload_by(earlier.error).is_none()
                && self.evidence.failed_inputs.all().any(is_bad))
    }

    fn singled_out_for(&self, input: Digest) -> Option<ErrorTag> {
        self.evidence.failed_inputs.get(input).filter(|failed| failed.is_singled_out).map(|failed| failed.error)
    }

    /// Unless its error is taken for overload, a failure of the input leaves the pace alone in any case.
    pub(super) fn history(&self, input: Digest) -> History {
        match self.singled_out_for(input).and_then(|error| self.evidence.overload_by(error)) {
            None => History::Clean,
            Some(overload) if do_retries_succeed(&overload) => History::Retry,
            Some(_) => History::Blamed,
        }
    }

    pub(super) fn succeeded(&mut self, this: Try, now: Millis) {
        self.calls.succeeded(this.call, this.input);
        if !self.evidence.latest_calls.is_empty() {
            self.evidence.latest_calls = self.calls.to_store();
        }
        self.latest_success = self.latest_success.max(Some((this.call, this.lane)));
        if let Some(failed) = self.evidence.failed_inputs.remove(this.input) {
            self.count_recovery(failed.error, now);
        }
        let Evidence { failed_inputs, waits, .. } = &mut self.evidence;
        waits.remove(&this.input);
        self.unexplained.retain(|(call, lane, input)| {
            let is_passed = *lane == this.lane && *call <= this.call;
            if is_passed {
                failed_inputs.update(*input, |failed| failed.is_singled_out = true);
                waits.remove(input);
            }
            !is_passed
        });
    }

    pub(super) fn failed(&mut self, this: Try, error: &str, around: Circumstances, now: Millis) -> Judgement {
        // If the call is of a failing group, `started` has not done this.
        self.calls.begin_with(&self.evidence.latest_calls);
        let tag = self.remember_error(error, now);
        let majority =
            if around.has_call_failed { self.count_failed_call(this.call, tag, now) } else { Majority::None };

        let earlier = self.earlier_failures(this.input, tag);
        let history = if earlier.is_singled_out { self.history(this.input) } else { History::Clean };
        if earlier.is_singled_out && !around.is_input_shared {
            self.doubt(error, self.calls.is_api_answering(this.call), now);
        }

        // While many retries succeed, one that fails right after another call has probably met the same trouble.
        let is_part_of_run = history == History::Retry && self.calls.follows_unexpected_failure(this.call);
        let failures = earlier.failures.saturating_add(u8::from(!around.is_input_shared && !is_part_of_run));
        let is_singled_out = self.remember_failure(this, FailedInput { failures, ..earlier });

        let overload = self.evidence.overload_by(tag);
        // A few executions give too few calls for a majority. Their last retry is kept until the earlier call has ended.
        let is_too_early_to_tell = around.is_beside_earlier_call && !is_singled_out && earlier.failures > 0;
        let was_expected = self.is_failure_expected(earlier);
        let is_api_at_fault = overload.is_some() || around.has_api_taken_blame;
        let deserves_requeue = if is_api_at_fault || (is_too_early_to_tell && !was_expected) {
            failures <= if history == History::Blamed { MOST_REQUEUES_IF_BLAMED } else { MOST_REQUEUES }
        } else {
            // An API that turns calls away under one name may well let others time out under another.
            let may_be_same_overload = around.looks_like_timeout && self.knows_of_overload();
            let has_waited = self.evidence.waits.contains_key(&this.input);
            let begins_wait = earlier.failures > 0 && self.wait_for_quota(this, failures, is_singled_out, now);
            let may_be_quota = begins_wait || (self.is_all_failing() && !has_waited);
            let is_in_doubt =
                majority != Majority::None || is_too_early_to_tell || may_be_quota || may_be_same_overload;
            is_in_doubt && failures <= MOST_REQUEUES_IN_DOUBT
        };
        Judgement {
            slows_down_for: overload.filter(|overload| overload.slows_down).map(|overload| overload.sign),
            was_expected,
            may_be_its_input: history == History::Blamed,
            deserves_requeue,
        }
    }

    /// Nothing is concluded about an error whose tasks can't be requeued. Says whether the input was singled out before.
    pub(super) fn failed_without_requeue(&mut self, this: Try, error: &str) -> bool {
        let earlier = self.earlier_failures(this.input, ErrorTag::of(error));
        self.remember_failure(this, earlier);
        earlier.is_singled_out
    }

    /// As they bear on a new failure with this error.
    fn earlier_failures(&self, input: Digest, error: ErrorTag) -> FailedInput {
        let earlier = self.evidence.failed_inputs.get(input).unwrap_or_default();
        let is_singled_out = earlier.is_singled_out && earlier.error == error && !self.calls.has_succeeded_with(input);
        FailedInput { error, is_singled_out, ..earlier }
    }

    /// Says whether the input is singled out now. If not, the success of a later call may yet do that.
    fn remember_failure(&mut self, this: Try, mut failed: FailedInput) -> bool {
        let is_known_good = self.calls.has_succeeded_with(this.input);
        let is_passed = self.latest_success.is_some_and(|(call, lane)| lane == this.lane && call >= this.call);
        failed.is_singled_out |= is_passed && !is_known_good;
        self.evidence.failed_inputs.insert(this.input, failed);
        if !is_passed && !is_known_good {
            if self.unexplained.len() == REMEMBERED_CALLS {
                self.unexplained.pop_front();
            }
            self.unexplained.push_back((this.call, this.lane, this.input));
        }
        failed.is_singled_out
    }

    /// Says how many of the latest calls have failed in the same way, and concludes from that what it can.
    fn count_failed_call(&mut self, call: CallSeq, tag: ErrorTag, now: Millis) -> Majority {
        let is_news = self.calls.failed(call, tag);
        self.evidence.latest_calls = self.calls.to_store();
        let majority = self.calls.majority(tag);
        if is_news
            && majority == Majority::Clear
            && let Some(overload) = self.conclude(tag, OverloadSign::MostCallsFail, now)
        {
            overload.slows_down = true;
        }
        majority
    }

    /// A retry has failed. If nothing succeeds beside it, either its input is bad or a quota has run out. Only time can
    /// tell, so it waits once, for as long as a quota takes or until a later call of its lane succeeds. That costs a bad
    /// input no further call. Says whether its wait begins now.
    fn wait_for_quota(&mut self, this: Try, failures: u8, is_singled_out: bool, now: Millis) -> bool {
        let in_lane = self.unexplained.iter().filter(|(_, lane, _)| *lane == this.lane);
        let mut failing = Vec::from_iter(in_lane.map(|(_, _, input)| *input));
        if !failing.contains(&this.input) {
            return false;
        }
        let fails_with_others = self.is_all_failing() || failing.iter().any(|input| *input != this.input);
        let is_lone_execution =
            self.calls.are_only_failures_since(now.saturating_sub(LONGEST_REFUSAL), failures.into());
        // Calls can reach the API out of order, so the one that is over a quota may have been singled out too.
        let is_bad_among_good = is_singled_out && self.calls.has_unfailed_call_beside(this.call);
        if !fails_with_others && (is_bad_among_good || is_lone_execution) {
            return false;
        }
        let begins_wait = self.evidence.wait_once(this.input, now + LONGEST_REFUSAL, now);
        // The retries that failed just before this one may have only one try left.
        failing.retain(|input| self.evidence.failed_inputs.get(*input).is_some_and(|failed| failed.failures > 1));
        for input in failing {
            self.evidence.wait_once(input, now + LONGEST_REFUSAL, now);
        }
        begins_wait
    }

    /// Once its error is taken for overload, the task is requeued whenever it fails, so it need not wait any longer.
    pub(super) fn must_wait(&self, input: Digest, now: Millis) -> bool {
        let is_overload = |failed: FailedInput| self.evidence.overload_by(failed.error).is_some();
        self.evidence.waits.get(&input).is_some_and(|until| now < *until)
            && !self.evidence.failed_inputs.get(input).is_some_and(is_overload)
    }

    fn is_all_failing(&self) -> bool {
        self.calls.failures_in_a_row() >= LONG_RUN_OF_FAILURES
    }

    fn knows_of_overload(&self) -> bool {
        self.evidence.errors.values().any(|error| error.overload.is_some())
    }

    /// Whether the input has failed so often that its next try should have every chance.
    pub(super) fn keeps_failing(&self, input: Digest) -> bool {
        self.evidence.failed_inputs.get(input).is_some_and(|failed| failed.failures > MOST_REQUEUES_IN_DOUBT)
    }

    /// An outage explains the latest failures, so the success that ends it singles out none of their inputs.
    ///
    /// A quota that has run out opens the breaker too, and will run out again soon after it closes. So tasks that fail
    /// with that error are requeued from now on. The pace stays, because an outage says nothing about it.
    pub(super) fn breaker_opened(&mut self, now: Millis) {
        if let Some(tag) = self.calls.latest_error() {
            self.conclude(tag, OverloadSign::MostCallsFail, now);
        }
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

    /// Takes the error for overload, unless it is no longer remembered. That alone requeues its tasks, and slows nobody.
    fn conclude(&mut self, tag: ErrorTag, sign: OverloadSign, now: Millis) -> Option<&mut Overload> {
        let (name, error) = self.evidence.errors.iter_mut().find(|(name, _)| ErrorTag::of(name) == tag)?;
        let overload = error.overload.get_or_insert_with(|| {
            self.news.push(sign.conclusion(name));
            Overload { sign, at: now, doubts_left: DOUBTS_AFTER_MOST_FAIL, lead_of_recoveries: 0, slows_down: false }
        });
        overload.at = now;
        Some(overload)
    }

    /// An input that failed with this error has succeeded.
    fn count_recovery(&mut self, tag: ErrorTag, now: Millis) {
        let Some(overload) = self.conclude(tag, OverloadSign::RetriesSucceed, now) else { return };
        overload.sign = OverloadSign::RetriesSucceed;
        overload.doubts_left = DOUBTS_AFTER_RECOVERY;
        overload.lead_of_recoveries = (overload.lead_of_recoveries + WORTH_OF_RECOVERY).min(*LEADS.end());
        overload.slows_down |= do_retries_succeed(overload);
    }

    /// An input that is singled out has failed again. That says little unless the API is answering other calls.
    fn doubt(&mut self, name: &str, is_api_answering: bool, now: Millis) {
        let Some(error) = self.evidence.errors.get_mut(name) else { return };
        let Some(overload) = &mut error.overload else { return };
        overload.lead_of_recoveries = (overload.lead_of_recoveries - 1).max(*LEADS.start());
        // If nothing has ever recovered, the majority may have been a run of bad inputs, and only they are left.
        let is_unconfirmed = overload.sign == OverloadSign::MostCallsFail && now >= overload.at + LONGEST_REFUSAL;
        if is_api_answering || is_unconfirmed {
            overload.doubts_left = overload.doubts_left.saturating_sub(1);
        }
        if error.overload.take_if(|overload| overload.doubts_left == 0).is_some() {
            self.news.push(format!("inputs that fail with {name} fail again, so it is treated as a bad input"));
        }
    }
}

fn do_retries_succeed(overload: &Overload) -> bool {
    overload.lead_of_recoveries > (RECOVERIES_TO_SLOW_DOWN - 1) * WORTH_OF_RECOVERY
}

//! What has become of the latest calls, in the order of their starts. `evidence` judges a failure beside these.
//!
//! Failures are often quicker than successes, so a call that is still running counts as one that has not failed.

use std::collections::VecDeque;

use crate::lease::{CallSeq, Digest, ErrorTag, Millis};

/// Failures are judged when they end, and by then this many later calls may have started.
pub(super) const REMEMBERED_CALLS: usize = 512;
/// A majority is of at least the first of these, and of at most the second.
const FEWEST_CALLS: usize = 10;
const MOST_CALLS: usize = 30;
/// A long queue gives luck many chances, so a clear majority is this many more than half: 9 of 10 calls, or 19 of 30.
/// With a quarter of the inputs bad, luck gets there in under one of 10,000 calls.
const CLEAR_MARGIN: usize = 4;
/// An overloaded API may fail in several ways. An error that makes less than one in this many of the failures may just be
/// a bad input's.
const MOST_FAILURES_PER_ERROR: usize = 3;
/// Half of the recommended rule's first wait, so that the calls beside an input's first try are not beside its second.
const JUST_BEFORE: Millis = 5_000;

/// Oldest first.
#[derive(Default)]
pub(super) struct RecentCalls(VecDeque<RecentCall>);

struct RecentCall {
    call: CallSeq,
    /// Nothing for a call of an earlier invocation.
    input: Option<Digest>,
    /// The error that its input is expected to fail with. Such a call says nothing about the API, unless it fails with another.
    expected: Option<ErrorTag>,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Running,
    Succeeded,
    Failed(ErrorTag),
}

/// How many of the latest calls fail with an error, among those that were not expected to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Majority {
    None,
    /// Over half of them. A run of bad inputs does that now and then.
    Slight,
    Clear,
}

impl RecentCall {
    fn error(&self) -> Option<ErrorTag> {
        if let Progress::Failed(error) = self.progress { Some(error) } else { None }
    }
}

impl RecentCalls {
    /// Goes on from where an earlier invocation left off, unless this one has made a call already.
    pub(super) fn begin_with(&mut self, stored: &[Option<ErrorTag>]) {
        if self.0.is_empty() {
            let progress = stored.iter().map(|error| error.map_or(Progress::Succeeded, Progress::Failed));
            let call = |progress| RecentCall { call: CallSeq::default(), input: None, expected: None, progress };
            self.0.extend(progress.map(call));
        }
    }

    /// For `Evidence::latest_calls`.
    pub(super) fn to_store(&self) -> Vec<Option<ErrorTag>> {
        let unexpected = self.0.iter().rev().filter(|it| it.expected.is_none() || it.expected != it.error());
        let mut errors = Vec::from_iter(unexpected.take(MOST_CALLS).map(RecentCall::error));
        errors.reverse();
        if errors.iter().any(Option::is_some) { errors } else { Vec::new() }
    }

    pub(super) fn latest_error(&self) -> Option<ErrorTag> {
        self.0.iter().rev().find_map(RecentCall::error)
    }

    pub(super) fn started(&mut self, call: CallSeq, input: Digest, expected: Option<ErrorTag>) {
        if self.0.len() == REMEMBERED_CALLS {
            self.0.pop_front();
        }
        self.0.push_back(RecentCall { call, input: Some(input), expected, progress: Progress::Running });
    }

    /// A batch is known by its first input.
    pub(super) fn succeeded(&mut self, call: CallSeq, input: Digest) {
        if let Some(recent) = self.find(call).filter(|it| it.input == Some(input) && it.progress == Progress::Running) {
            recent.progress = Progress::Succeeded;
        }
    }

    /// Says whether the failure is news about the API.
    pub(super) fn failed(&mut self, call: CallSeq, error: ErrorTag) -> bool {
        let Some(recent) = self.find(call) else { return false };
        recent.progress = Progress::Failed(error);
        recent.expected != Some(error)
    }

    fn find(&mut self, call: CallSeq) -> Option<&mut RecentCall> {
        let position = self.0.binary_search_by_key(&call, |it| it.call).ok()?;
        self.0.get_mut(position)
    }

    /// Many executions may have the same input. One that has just succeeded is not a bad one.
    pub(super) fn has_succeeded_with(&self, input: Digest) -> bool {
        self.0.iter().any(|it| it.input == Some(input) && it.progress == Progress::Succeeded)
    }

    pub(super) fn majority(&self, error: ErrorTag) -> Majority {
        let unexpected = self.0.iter().rev().filter(|it| it.expected != Some(error));
        // Results come out of order, so this looks back from the latest failure.
        let recent = unexpected.skip_while(|it| it.error() != Some(error)).take(MOST_CALLS);
        let (mut failures, mut with_error, mut majority) = (0, 0, Majority::None);
        for (calls, call) in (1..).zip(recent) {
            failures += usize::from(call.error().is_some());
            with_error += usize::from(call.error() == Some(error));
            if calls < FEWEST_CALLS || MOST_FAILURES_PER_ERROR * with_error < failures {
                continue;
            }
            if failures >= calls.div_ceil(2) + CLEAR_MARGIN {
                return Majority::Clear;
            }
            if 2 * failures > calls {
                majority = Majority::Slight;
            }
        }
        majority
    }

    /// Whether one of the last few calls up to this one has not failed, which shows that the API takes calls.
    pub(super) fn is_api_answering(&self, call: CallSeq) -> bool {
        self.0.iter().rev().skip_while(|it| it.call > call).take(FEWEST_CALLS).any(|it| it.error().is_none())
    }

    /// Whether a call that started just before this one, or later, has succeeded or may yet do so.
    pub(super) fn has_unfailed_call_beside(&self, call: CallSeq) -> bool {
        let mut beside = self.0.iter().rev().take_while(|it| it.call.started() + JUST_BEFORE >= call.started());
        beside.any(|it| it.error().is_none())
    }

    /// Whether there has been no call but this many failures, or fewer. The calls of earlier invocations count too, since
    /// their times are not known.
    pub(super) fn are_only_failures_since(&self, since: Millis, failures: usize) -> bool {
        let calls = || self.0.iter().filter(|it| it.input.is_none() || it.call.started() >= since);
        calls().count() <= failures && calls().all(|it| it.error().is_some())
    }

    pub(super) fn failures_in_a_row(&self) -> usize {
        self.0.iter().rev().take_while(|it| it.error().is_some()).count()
    }

    pub(super) fn follows_unexpected_failure(&self, call: CallSeq) -> bool {
        let before = self.0.iter().rfind(|it| it.call < call);
        before.is_some_and(|it| it.error().is_some() && it.expected.is_none())
    }
}

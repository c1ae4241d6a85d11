//! An activity's calls to the table: when to make one, and what to do while they fail.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::work::{Event, TableReply};
use super::{Drain, earliest};
use crate::admission::{Admission, Budget, POLL_TIMEOUT, Rate};
use crate::config::ActivitySpec;
use crate::lease::{
    Clock, Holdup, Lease, Needs, Outcome, Request, SlotsElsewhere, Standing, Step, Table, Tenure, Terms, millis,
};
use crate::model::{Error, ErrorKind, Lifetime, REPLY_MARGIN, before};
use crate::service::{Outage, ServiceError, within};

const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_CALL_TIME: Duration = Duration::from_secs(1);
/// A holder that can't read the item can't see a pause, so it opens no poll this long after its last read.
const MAX_BLIND_TIME: Duration = Duration::from_secs(6);
/// How long the table is tried by an invocation that has no claim, and by a worker that is told to stop.
const SHORT_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct LeaseKeeper {
    index: usize,
    spec: Arc<ActivitySpec>,
    table: Arc<dyn Table>,
    clock: Clock,
    pub(super) lease: Lease,
    calls: Calls,
    last_reply: Instant,
    outage: Option<Outage>,
    failed_action: &'static str,
    /// Since when it has had nothing left to do but free the lease.
    leaving_since: Option<Instant>,
}

/// One call is open at a time.
#[derive(Clone, Copy, PartialEq)]
enum Calls {
    None,
    Open,
    BackingOff { until: Instant },
}

impl LeaseKeeper {
    /// Without a table there is no lease to keep.
    pub(super) fn new(index: usize, spec: &Arc<ActivitySpec>, drain: &Drain, budget: Budget) -> Option<Self> {
        let table = drain.host.table.clone()?;
        let terms = Terms {
            // Lambda repeats a request id when it retries an event, and one process may invoke twice at once.
            owner: format!("{}#{:08x}", drain.host.id, RandomState::new().hash_one(()) as u32),
            tenure: tenure(drain, budget),
            slots: spec.concurrency,
            start_interval: millis(Rate::of(spec).interval),
            after_receipt: millis(budget.after_receipt()),
        };
        Some(Self {
            index,
            spec: spec.clone(),
            table,
            clock: drain.host.clock,
            lease: Lease::new(terms),
            calls: Calls::None,
            last_reply: drain.began,
            outage: None,
            failed_action: "",
            leaving_since: None,
        })
    }

    /// The handler has said how long a task needs.
    pub(super) fn follow_budget(&mut self, drain: &Drain, budget: Budget) {
        self.lease.terms.tenure = tenure(drain, budget);
        self.lease.terms.after_receipt = millis(budget.after_receipt());
    }

    pub(super) fn standing(&self, now: Instant) -> Standing {
        let reading = self.clock.now();
        let is_blind = self.outage.is_some() && now - self.last_reply >= MAX_BLIND_TIME;
        if is_blind || !self.lease.covers_poll(reading, millis(POLL_TIMEOUT)) {
            return Standing::NotHolder;
        }
        let mut elsewhere = SlotsElsewhere::default();
        for claim in self.lease.others_finishing(reading) {
            let slots = claim.slots.unwrap_or(0);
            elsewhere.all += slots;
            if claim.has_lapsed() {
                elsewhere.of_lapsed_holders += slots;
                elsewhere.lapsed_until = earliest([elsewhere.lapsed_until, Some(self.clock.moment_of(claim.expires))]);
            }
        }
        Standing::Holder(elsewhere)
    }

    /// Why it may not poll, in words.
    pub(super) fn why_not_holder(&self) -> String {
        match (&self.outage, self.lease.other_holder()) {
            (Some(outage), _) => format!("{} fails: {}", self.failed_action, outage.error),
            (None, Some(holder)) => format!("{holder} holds the lease"),
            (None, None) => "this worker doesn't hold the lease".to_owned(),
        }
    }

    /// Whether it has told the table all that it has to.
    pub(super) fn has_settled(&self) -> bool {
        self.calls == Calls::None
    }

    /// Makes the next call to the table if one is due, and says when to look again.
    pub(super) fn advance(
        &mut self,
        drain: &mut Drain,
        admission: &Admission,
        wants_polls: bool,
        holdup: Option<&Holdup>,
        now: Instant,
    ) -> Option<Instant> {
        let in_use = admission.in_use();
        if wants_polls || in_use.slots() > 0 {
            self.leaving_since = None;
        } else {
            self.leaving_since.get_or_insert(now);
        }
        if self.calls == Calls::Open {
            return None;
        }
        let timeout = match drain.host.lifetime {
            Lifetime::Invocation { deadline } => CALL_TIMEOUT.min(before(deadline, REPLY_MARGIN) - now),
            Lifetime::LongRunning => CALL_TIMEOUT,
        };
        // That close to the deadline, the lease is about to expire anyway.
        if timeout < MIN_CALL_TIME || self.gives_up_freeing(drain, now) {
            self.calls = Calls::None;
            return None;
        }
        if let Calls::BackingOff { until } = self.calls
            && until > now
        {
            return Some(until.min(now + timeout));
        }
        self.calls = Calls::None;
        let next_start = admission.next_start();
        let needs = Needs {
            wants_polls,
            is_claiming: in_use.polls > 0 || in_use.waiting > 0,
            slots: in_use.slots(),
            next_start: (in_use.received > 0 && next_start > now).then(|| self.clock.reading_at(next_start)),
            holdup: holdup.cloned(),
        };
        let has_read = self.lease.has_current_item();
        let step = self.lease.next(self.clock.now(), &needs, &mut admission.back_pressure());
        // A read ends an outage only if it leaves nothing to write, since writes may be what fails.
        if has_read && !matches!(step, Step::Call(Request::Write(_))) {
            self.outage = None;
        }
        match step {
            Step::Call(request) => self.call(drain, request, timeout),
            Step::WaitUntil(reading) => return Some(self.clock.moment_of(reading)),
            Step::Rest => {}
        }
        None
    }

    fn call(&mut self, drain: &mut Drain, request: Request, timeout: Duration) {
        self.calls = Calls::Open;
        let table = self.table.clone();
        let id = self.spec.arn.clone();
        drain.work.spawn(self.index, async move {
            let item = within(timeout, request.send(&*table, id.as_str())).await;
            Event::TableReplied(Box::new(TableReply { request, item }))
        });
    }

    /// A claim that is left behind holds up the queue until it expires, so freeing it is tried that long.
    fn gives_up_freeing(&self, drain: &Drain, now: Instant) -> bool {
        let (Some(leaving_since), Some(outage)) = (self.leaving_since, &self.outage) else { return false };
        // Right after a read that succeeded, the write still gets its try.
        if self.lease.has_current_item() {
            return false;
        }
        let has_tried_briefly = now - outage.since.min(leaving_since) >= SHORT_PATIENCE;
        let is_worth_more = self.lease.may_have_claim(self.clock.now()) && !drain.host.stop.is_signalled();
        !outage.error.is_transient() || (has_tried_briefly && !is_worth_more)
    }

    /// The error says why there is no use in claiming.
    pub(super) fn replied(
        &mut self,
        drain: &Drain,
        admission: &Admission,
        TableReply { request, item }: TableReply,
        now: Instant,
    ) -> Result<Outcome, Error> {
        self.calls = Calls::None;
        let mut outcome = Outcome::default();
        match item {
            Ok(Some(item)) => {
                self.last_reply = now;
                if request != Request::Read {
                    self.outage = None;
                }
                outcome = self.lease.received(self.clock.now(), &request, item, &mut admission.back_pressure());
            }
            // A write came second, so the next call is a read.
            Ok(None) => {}
            Err(error) => self.failed(drain, request.action(), error, now)?,
        }
        self.require_hope(drain, now)?;
        Ok(outcome)
    }

    fn failed(&mut self, drain: &Drain, action: &'static str, error: ServiceError, now: Instant) -> Result<(), Error> {
        let outage = Outage::note(&mut self.outage, error.clone(), now);
        self.calls = Calls::BackingOff { until: now + outage.pause() };
        self.failed_action = action;
        if outage.credentials_stay_refused(now) || !error.is_worth_a_retry(drain.host.lifetime) {
            return Err(lease_error(drain, action, &error));
        }
        if outage.is_due_a_warning(now) {
            warn!(activity = self.spec.name, %error, "{action} failed, and is retried. Nothing is polled while that lasts");
        }
        Ok(())
    }

    /// An invocation outlasts an outage while it has a claim. Without one it soon leaves the queue to the next tick.
    fn require_hope(&self, drain: &Drain, now: Instant) -> Result<(), Error> {
        let Some(outage) = &self.outage else { return Ok(()) };
        if drain.host.lifetime == Lifetime::LongRunning
            || now - outage.since < SHORT_PATIENCE
            || self.lease.may_have_claim(self.clock.now())
        {
            return Ok(());
        }
        Err(lease_error(drain, self.failed_action, &outage.error))
    }

    /// When this worker's tasks must have ended, if it has a claim.
    pub(super) fn work_ends(&self) -> Option<Instant> {
        self.lease.work_ends().map(|reading| self.clock.moment_of(reading))
    }

    /// The error of a lease that could not be taken or freed before the end.
    pub(super) fn unsettled(&self, drain: &Drain) -> Option<Error> {
        self.outage.as_ref().map(|outage| lease_error(drain, self.failed_action, &outage.error))
    }
}

fn tenure(drain: &Drain, budget: Budget) -> Tenure {
    let clock = drain.host.clock;
    match drain.host.lifetime.deadline().zip(budget.last_poll()) {
        Some((deadline, last_poll)) => Tenure::Invocation {
            last_poll: clock.reading_at(last_poll),
            deadline: clock.reading_at(deadline),
            is_wake_up: drain.options.is_wake_up,
        },
        None => Tenure::LongRunning,
    }
}

fn lease_error(drain: &Drain, action: &str, error: &ServiceError) -> Error {
    let table = drain.config.table.as_deref().unwrap_or_default();
    Error::new(ErrorKind::LeaseFailed, format!("{action} on table {table} failed: {error}. {}", error.advice(action)))
}

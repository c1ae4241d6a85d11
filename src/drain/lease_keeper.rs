//! The calls to the table for one lease, an activity's or a named limit's: when to make one, and what to do while they fail.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::work::{Event, TableReply};
use super::{Drain, earliest};
use crate::admission::{Budget, Holdings, POLL_TIMEOUT};
use crate::jobs::OpenJobs;
use crate::lease::{
    BackPressure, Clock, Holding, Holdup, Lease, Needs, Outcome, Request, SlotsElsewhere, Standing, Step, Table,
    Tenure, Terms, millis,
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
    /// For the log.
    name: String,
    id: Arc<str>,
    table: Arc<dyn Table>,
    /// Their index is read along with the lease.
    jobs: Option<Arc<OpenJobs>>,
    clock: Clock,
    pub(super) lease: Lease,
    calls: Calls,
    last_reply: Instant,
    outage: Option<Outage>,
    failed_action: &'static str,
    /// Since when it has had nothing left to do but free the lease.
    leaving_since: Option<Instant>,
}

/// What the lease is needed for just now.
pub(super) struct Demand<'a> {
    /// It would poll, now or later.
    pub(super) wants_polls: bool,
    /// A start may still come, so the lease can't be handed over.
    pub(super) is_claiming: bool,
    pub(super) holdings: Holdings,
    pub(super) holdup: Option<&'a Holdup>,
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
    pub(super) fn new(index: usize, name: &str, id: &str, drain: &Drain, budget: Budget) -> Option<Self> {
        let table = drain.host.table.clone()?;
        let terms = Terms {
            // Lambda repeats a request id when it retries an event, and one process may invoke twice at once.
            owner: format!("{}#{:08x}", drain.host.id, RandomState::new().hash_one(()) as u32),
            tenure: tenure(drain, budget),
            // These two follow the limits in force, before each call.
            slots: 0,
            start_interval: 0,
            after_receipt: millis(budget.after_receipt()),
        };
        Some(Self {
            index,
            name: name.to_owned(),
            id: id.into(),
            table,
            jobs: drain.options.jobs.iter().find(|jobs| jobs.spec.arn.as_str() == id).cloned(),
            clock: drain.host.clock,
            lease: Lease::new(terms),
            calls: Calls::None,
            last_reply: drain.began,
            outage: None,
            failed_action: "",
            leaving_since: None,
        })
    }

    /// A handler has said how long a task needs, or a named limit when polls end.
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
        let Some((until, renewed_slots)) = self.lease.holding() else { return Standing::NotHolder };
        let mut elsewhere = SlotsElsewhere::default();
        for claim in self.lease.others_finishing(reading) {
            let slots = claim.slots.unwrap_or(0);
            elsewhere.all += slots;
            if claim.has_lapsed() {
                elsewhere.of_lapsed_holders += slots;
                elsewhere.lapsed_until = earliest([elsewhere.lapsed_until, Some(self.clock.moment_of(claim.expires))]);
            }
        }
        Standing::Holder(Holding { elsewhere, renewed_slots, until: self.clock.moment_of(until) })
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
        Demand { wants_polls, is_claiming, holdings, holdup }: Demand,
        back_pressure: &mut BackPressure,
        now: Instant,
    ) -> Option<Instant> {
        if wants_polls || holdings.slots > 0 {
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
        self.lease.terms.slots = holdings.most_slots.max(holdings.slots);
        self.lease.terms.start_interval = millis(holdings.start_interval);
        let needs = Needs {
            wants_polls,
            is_claiming,
            slots: holdings.slots,
            next_start: holdings.next_start.filter(|at| *at > now).map(|at| self.clock.reading_at(at)),
            holdup: holdup.cloned(),
        };
        let has_read = self.lease.has_current_item();
        let step = self.lease.next(self.clock.now(), &needs, back_pressure);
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
        let id = self.id.clone();
        let jobs = self.jobs.clone().map(|jobs| (jobs, self.lease.terms.owner.clone()));
        drain.work.spawn(self.index, async move {
            let calls = async {
                let item = request.send(&*table, &id).await?;
                let holder = item.as_ref().and_then(|item| item.holder.as_ref());
                if let Some(((jobs, owner), holder)) = jobs.as_ref().zip(holder)
                    && holder.owner == *owner
                {
                    jobs.refresh().await?;
                }
                Ok(item)
            };
            let item = within(timeout, Box::pin(calls)).await;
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
        back_pressure: &mut BackPressure,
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
                outcome = self.lease.received(self.clock.now(), &request, item, back_pressure);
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
            warn!(activity = self.name, %error, "{action} failed, and is retried. Nothing is polled while that lasts");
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

    /// If it is the holder: until when it surely stays so.
    pub(super) fn holds_until(&self) -> Option<Instant> {
        self.lease.holding().map(|(until, _)| self.clock.moment_of(until))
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

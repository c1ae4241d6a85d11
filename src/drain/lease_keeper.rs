//! An activity's calls to the table: when to make one, and what to do while they fail.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::Drain;
use super::work::{Event, TableReply};
use crate::admission::{Admission, Budget, Rate};
use crate::config::ActivitySpec;
use crate::lease::{Applicant, Clock, Lease, Needs, News, Request, Standing, Table, Term, millis};
use crate::model::{Error, ErrorKind, Lifetime, REPLY_MARGIN, before};
use crate::service::{Outage, ServiceError, within};

const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_CALL_TIME: Duration = Duration::from_secs(1);
/// A holder that can't read the item can't see a pause, so it opens no more polls after this long.
const MAX_BLIND_TIME: Duration = Duration::from_secs(2);
/// After this long an invocation fails, and a worker that is leaving lets its lease expire instead.
const MAX_OUTAGE: Duration = Duration::from_secs(10);
/// A long-running worker's lease lasts this much longer than one poll and its task need.
const RENEWAL_SLACK: Duration = Duration::from_secs(60);

pub(super) struct LeaseKeeper {
    index: usize,
    spec: Arc<ActivitySpec>,
    table: Arc<dyn Table>,
    clock: Clock,
    pub(super) lease: Lease,
    calls: Calls,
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
        let applicant = Applicant {
            // Lambda repeats a request id when it retries an event, and one process may invoke twice at once.
            owner: format!("{}#{:08x}", drain.host.id, RandomState::new().hash_one(()) as u32),
            term: term(drain, budget),
            is_wake_up: drain.options.is_wake_up,
            start_interval: millis(Rate::of(spec).interval),
        };
        Some(Self {
            index,
            spec: spec.clone(),
            table,
            clock: drain.host.clock,
            lease: Lease::new(applicant),
            calls: Calls::None,
            outage: None,
            failed_action: "",
            leaving_since: None,
        })
    }

    pub(super) fn follow_budget(&mut self, drain: &Drain, budget: Budget) {
        self.lease.applicant.term = term(drain, budget);
    }

    pub(super) fn standing(&self, budget: Budget, now: Instant) -> Standing {
        let is_blind = self.outage.as_ref().is_some_and(|outage| now - outage.since >= MAX_BLIND_TIME);
        let has_time = match self.lease.applicant.term {
            Term::Invocation { .. } => true,
            Term::Renewed(_) => self.lease.work_ends() >= Some(self.clock.now() + millis(budget.one_whole_poll())),
        };
        if !self.lease.is_holder() || is_blind || !has_time {
            return Standing::NotHolder;
        }
        Standing::Holder { slots_elsewhere: self.lease.slots_taken(self.clock.now()) }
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
        now: Instant,
    ) -> Option<Instant> {
        let in_use = admission.in_use();
        if wants_polls || in_use.tasks > 0 {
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
        if timeout < MIN_CALL_TIME || self.gives_up_freeing(now) {
            self.calls = Calls::None;
            return None;
        }
        if let Calls::BackingOff { until } = self.calls
            && until > now
        {
            return Some(until.min(now + timeout));
        }
        self.calls = Calls::None;
        let needs = Needs {
            wants_polls,
            is_claiming: in_use.polls > 0 || in_use.unbooked > 0,
            in_hand: in_use.tasks,
            next_start: self.clock.reading_at(in_use.next_start),
        };
        let has_read = self.lease.is_current();
        let next = self.lease.next(self.clock.now(), needs, &admission.back_pressure());
        // A read ends an outage only if it leaves nothing to write, since writes may be what fails.
        let ends_outage = self.outage.is_some() && has_read && !matches!(next, Ok(Request::Write(_)));
        if ends_outage {
            self.outage = None;
        }
        match next {
            Ok(request) => {
                self.call(drain, request, timeout);
                None
            }
            // The outage may have held back polls.
            Err(_) if ends_outage => Some(now),
            Err(due) => due.map(|due| self.clock.moment_of(due)),
        }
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

    /// Right after a read that succeeded, the write still gets its try.
    fn gives_up_freeing(&self, now: Instant) -> bool {
        let (Some(leaving_since), Some(outage)) = (self.leaving_since, &self.outage) else { return false };
        let is_hopeless = now - outage.since.min(leaving_since) >= MAX_OUTAGE || !outage.error.is_transient();
        is_hopeless && !self.lease.is_current()
    }

    /// The error says why there is no use in another call.
    pub(super) fn replied(
        &mut self,
        drain: &Drain,
        admission: &Admission,
        TableReply { request, item }: TableReply,
        now: Instant,
    ) -> Result<News, Error> {
        self.calls = Calls::None;
        let item = match item {
            Ok(Some(item)) => item,
            Ok(None) => return Ok(News::default()),
            Err(error) => return self.failed(drain, request.action(), error, now).map(|()| News::default()),
        };
        if request != Request::Read {
            self.outage = None;
        }
        Ok(self.lease.received(self.clock.now(), &request, item, &mut admission.back_pressure()))
    }

    /// When this worker's tasks must have ended, if its lease ends before its deadline.
    pub(super) fn work_ends(&self) -> Option<Instant> {
        match self.lease.applicant.term {
            Term::Renewed(_) => Some(self.clock.moment_of(self.lease.work_ends()?)),
            Term::Invocation { .. } => None,
        }
    }

    fn failed(&mut self, drain: &Drain, action: &'static str, error: ServiceError, now: Instant) -> Result<(), Error> {
        let lifetime = drain.host.lifetime;
        let outage = Outage::note(&mut self.outage, error.clone(), now);
        self.calls = Calls::BackingOff { until: now + outage.pause() };
        self.failed_action = action;
        let is_lasting = lifetime != Lifetime::LongRunning && now - outage.since >= MAX_OUTAGE;
        if is_lasting || outage.credentials_stay_refused(now) || !error.is_worth_a_retry(lifetime) {
            return Err(lease_error(drain, action, &error));
        }
        if outage.is_due_a_warning(now) {
            warn!(activity = self.spec.name, %error, "{action} failed, and is retried. Nothing is polled while that lasts");
        }
        Ok(())
    }

    /// The error of a lease that could not be taken or freed before the end.
    pub(super) fn unsettled(&self, drain: &Drain) -> Option<Error> {
        self.outage.as_ref().map(|outage| lease_error(drain, self.failed_action, &outage.error))
    }
}

fn term(drain: &Drain, budget: Budget) -> Term {
    let clock = drain.host.clock;
    match drain.host.lifetime.deadline().zip(budget.last_poll()) {
        Some((deadline, last_poll)) => {
            Term::Invocation { last_poll: clock.reading_at(last_poll), deadline: clock.reading_at(deadline) }
        }
        None => Term::Renewed(millis(budget.one_whole_poll() + RENEWAL_SLACK)),
    }
}

fn lease_error(drain: &Drain, action: &str, error: &ServiceError) -> Error {
    let table = drain.config.table.as_deref().unwrap_or_default();
    Error::new(ErrorKind::LeaseFailed, format!("{action} on table {table} failed: {error}. {}", error.advice(action)))
}

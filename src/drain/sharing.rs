//! An activity's calls to the table: when to make one, and what to do while they fail.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::Shared;
use super::activity::ActivityState;
use super::budget::Budget;
use super::rate::Rate;
use super::work::Event;
use crate::config::ActivitySpec;
use crate::lease::{Applicant, Clock, Item, Lease, Needs, Request, Table, Term, millis};
use crate::model::{Error, ErrorKind, REPLY_MARGIN, before};
use crate::service::{Outage, ServiceError, within};

const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_CALL_TIME: Duration = Duration::from_secs(1);
/// A holder that can't read the item can't see a pause, so it opens no more polls after this long.
const MAX_BLIND_TIME: Duration = Duration::from_secs(2);
/// After this long an invocation fails, and a worker that is leaving lets its lease expire instead.
const MAX_OUTAGE: Duration = Duration::from_secs(10);
/// A long-running worker's lease lasts this much longer than one poll and its task need.
const RENEWAL_SLACK: Duration = Duration::from_secs(60);

pub(super) struct Sharing {
    table: Arc<dyn Table>,
    pub(super) lease: Lease,
    is_calling: bool,
    outage: Option<Outage>,
    failed_action: &'static str,
    not_before: Instant,
    /// Since when it has had nothing left to do but free the lease.
    leaving_since: Option<Instant>,
    /// It has a call to make, and waits to retry it.
    pub(super) is_behind: bool,
}

impl Sharing {
    pub(super) fn new(shared: &Shared, spec: &ActivitySpec, budget: Budget, now: Instant) -> Option<Self> {
        let table = shared.host.table.clone()?;
        let applicant = Applicant {
            // Lambda repeats a request id when it retries an event, and one process may invoke twice at once.
            owner: format!("{}#{:08x}", shared.host.id, RandomState::new().hash_one(()) as u32),
            term: term(shared, budget),
            is_wake_up: shared.options.is_wake_up,
            start_interval: millis(Rate::of(spec).interval),
        };
        Some(Self {
            table,
            lease: Lease::new(applicant),
            is_calling: false,
            outage: None,
            failed_action: "",
            not_before: now,
            leaving_since: None,
            is_behind: false,
        })
    }

    pub(super) fn allows_poll(&self, clock: Clock, budget: Budget, now: Instant) -> bool {
        let is_blind = self.outage.as_ref().is_some_and(|outage| now - outage.since >= MAX_BLIND_TIME);
        let has_time = match self.lease.applicant.term {
            Term::Invocation { .. } => true,
            Term::Renewed(_) => self.lease.work_ends() >= Some(clock.now() + millis(budget.one_whole_poll())),
        };
        self.lease.is_holder() && !is_blind && has_time
    }

    /// Right after a read that succeeded, the write still gets its try.
    fn gives_up_freeing(&self, now: Instant) -> bool {
        let (Some(leaving_since), Some(outage)) = (self.leaving_since, &self.outage) else { return false };
        let is_hopeless = now - outage.since.min(leaving_since) >= MAX_OUTAGE || !outage.error.is_transient();
        is_hopeless && !self.lease.is_current()
    }
}

pub(super) fn term(shared: &Shared, budget: Budget) -> Term {
    let clock = shared.host.clock;
    match shared.host.deadline.zip(budget.last_poll()) {
        Some((deadline, last_poll)) => {
            Term::Invocation { last_poll: clock.reading_at(last_poll), deadline: clock.reading_at(deadline) }
        }
        None => Term::Renewed(millis(budget.one_whole_poll() + RENEWAL_SLACK)),
    }
}

impl ActivityState {
    /// Makes the next call to the table if one is due, and says when to look again.
    pub(super) fn keep_lease(&mut self, shared: &mut Shared, wants_polls: bool, now: Instant) -> Option<Instant> {
        let (sharing, clock) = (self.sharing.as_mut()?, shared.host.clock);
        sharing.leaving_since = (!wants_polls && self.in_hand == 0).then(|| sharing.leaving_since.unwrap_or(now));
        if sharing.is_calling {
            return None;
        }
        let has_unbooked = self.rate.get().unbooked > 0;
        let needs = Needs {
            wants_polls,
            is_claiming: self.pollers.open() > 0 || has_unbooked,
            in_hand: self.in_hand,
            next_start: clock.reading_at(self.rate.get().next_start()),
        };
        let timeout = shared.host.deadline.map_or(CALL_TIMEOUT, |at| CALL_TIMEOUT.min(before(at, REPLY_MARGIN) - now));
        sharing.is_behind = false;
        // That close to the deadline, the lease is about to expire anyway.
        if timeout < MIN_CALL_TIME || sharing.gives_up_freeing(now) {
            return None;
        }
        if sharing.not_before > now {
            sharing.is_behind = true;
            return Some(sharing.not_before.min(now + timeout));
        }
        let has_read = sharing.lease.is_current();
        let next = sharing.lease.next(clock.now(), needs, &self.pressure.state());
        // A read ends an outage only if it leaves nothing to write, since writes may be what fails.
        let ended = sharing.outage.take_if(|_| has_read && !matches!(next, Ok(Request::Write(_))));
        let request = match next {
            Ok(request) => request,
            // The outage may have held back polls.
            Err(_) if ended.is_some() => return Some(now),
            Err(due) => return due.map(|due| clock.moment_of(due)),
        };
        sharing.is_calling = true;
        let (table, id) = (sharing.table.clone(), self.spec.arn.clone());
        shared.work.spawn(self.index, async move {
            let reply = within(timeout, request.send(&*table, id.as_str())).await;
            Event::TableReplied(Box::new((request, reply)))
        });
        None
    }

    pub(super) fn table_replied(
        &mut self,
        shared: &mut Shared,
        request: &Request,
        reply: Result<Option<Item>, ServiceError>,
        now: Instant,
    ) {
        let (Some(sharing), clock) = (&mut self.sharing, shared.host.clock) else { return };
        sharing.is_calling = false;
        let item = match reply {
            Ok(Some(item)) => item,
            Ok(None) => return,
            Err(error) => return self.table_failed(shared, request.action(), error, now),
        };
        sharing.outage.take_if(|_| *request != Request::Read);
        let news = sharing.lease.received(clock.now(), request, item, &mut self.pressure.state());
        if let Some(wait) = news.first_start_in {
            self.rate.get().hold_until(now + Duration::from_millis(wait));
        }
        if news.was_woken {
            shared.busy_until = shared.busy_until.max(now);
            self.pollers.listen_through_open_polls();
        }
        if let (Term::Renewed(_), Some(end)) = (sharing.lease.applicant.term, sharing.lease.work_ends()) {
            self.runner.scope.deadlines.extend_lease(clock.moment_of(end));
        }
    }

    fn table_failed(&mut self, shared: &Shared, action: &'static str, error: ServiceError, now: Instant) {
        let (Some(sharing), has_deadline) = (&mut self.sharing, shared.host.deadline.is_some()) else { return };
        let outage = Outage::note(&mut sharing.outage, error.clone(), now);
        (sharing.not_before, sharing.failed_action) = (now + outage.pause(), action);
        let is_lasting = (has_deadline && now - outage.since >= MAX_OUTAGE) || outage.credentials_stay_refused(now);
        if is_lasting || !error.is_worth_a_retry(has_deadline) {
            self.faults.stop_claiming(lease_error(shared, action, &error));
        } else if outage.is_due_a_warning(now) {
            warn!(activity = self.spec.name, %error, "{action} failed, and is retried. Nothing is polled while that lasts");
        }
    }

    /// A lease that could not be taken or freed before the end.
    pub(super) fn unsettled_lease(&self, shared: &Shared) -> Option<Error> {
        let sharing = self.sharing.as_ref()?;
        sharing.outage.as_ref().map(|outage| lease_error(shared, sharing.failed_action, &outage.error))
    }
}

fn lease_error(shared: &Shared, action: &str, error: &ServiceError) -> Error {
    let table = shared.config.table.as_deref().unwrap_or_default();
    Error::new(ErrorKind::LeaseFailed, format!("{action} on table {table} failed: {error}. {}", error.advice(action)))
}

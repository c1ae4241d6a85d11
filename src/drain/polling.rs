//! One activity's polls: opening them, ending them, and what to do when they fail.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::host::Host;
use super::pollers::Pollers;
use super::release::{self, Rounds};
use super::shared::Drain;
use super::timing::MAX_TIME_UNABLE;
use super::work::{Event, PollReply};
use crate::admission::{POLL_TIMEOUT, PollPermit, QueueId};
use crate::config::{ActivitySpec, PollMode};
use crate::model::{Error, ErrorKind, Lifetime};
use crate::service::{ServiceError, ServiceFault, within};
use crate::task::TaskRunner;

const POLL: &str = "states:GetActivityTask";
/// How long a holder whose polls fail leaves the lease to others: for a spare to take it, or for the next tick.
const WAY_FOR_A_SPARE: Duration = Duration::from_secs(5);
const WAY_FOR_A_TICK: Duration = Duration::from_secs(65);

pub(super) struct Polling {
    queue: QueueId,
    spec: Arc<ActivitySpec>,
    pub(super) pollers: Pollers,
    rounds: Rounds,
    /// Only `hang-up` mode has one: in the other modes the worker never closes a poll.
    hang_up: Option<CancellationToken>,
    health: Health,
}

#[derive(Clone, Copy)]
enum Health {
    /// No poll has failed since then.
    Sound {
        since: Instant,
    },
    Failing {
        since: Instant,
    },
    /// It leaves the lease to others until then.
    MakingWay {
        until: Instant,
    },
}

impl Polling {
    pub(super) fn new(queue: QueueId, spec: Arc<ActivitySpec>, now: Instant) -> Self {
        Self {
            queue,
            pollers: Pollers::new(spec.min_pollers, spec.max_pollers, now),
            rounds: Rounds::default(),
            health: Health::Sound { since: now },
            hang_up: (spec.poll_mode == PollMode::HangUp).then(CancellationToken::new),
            spec,
        }
    }

    pub(super) fn open(&mut self, drain: &mut Drain, runner: &Arc<TaskRunner>, permit: PollPermit) {
        let now = drain.now.instant;
        self.pollers.opened(now);
        let reply = poll(runner.clone(), drain.worker_name.clone(), self.hang_up.clone());
        drain.work.spawn(self.queue, async move { Event::PollEnded { reply: reply.await, permit, began: now } });
    }

    /// Polls are allowed again, or still.
    pub(super) fn go_on(&mut self, now: Instant) {
        self.rounds.reset();
        self.pollers.resume_listening(now);
    }

    /// Ends the open polls as the mode says, and says when to look again.
    pub(super) fn end(&mut self, drain: &mut Drain, runner: &Arc<TaskRunner>) -> Option<Instant> {
        let now = drain.now.instant;
        self.hang_up();
        let open = self.pollers.open();
        if open == 0 || self.spec.poll_mode != PollMode::Release {
            return None;
        }
        let machine = self.spec.release_machine.as_ref()?;
        if self.rounds.due(now)? <= now {
            if !self.rounds.begin(open) {
                warn!(
                    activity = self.spec.name,
                    "the no-op tasks did not reach this worker's polls, so it waits up to 60 s for the polls to end. \
                     Another worker probably took those tasks: share a DynamoDB table with it, or use wait mode"
                );
                return None;
            }
            for _ in 0..open {
                let start = release::start(runner.clone(), machine.clone(), now);
                drain.work.spawn(self.queue, async { Event::ReleaseStarted(start.await) });
            }
        }
        self.rounds.due(now)
    }

    /// Closes the open polls, if the mode allows it.
    pub(super) fn hang_up(&mut self) {
        if let Some(signal) = &mut self.hang_up {
            std::mem::take(signal).cancel();
        }
    }

    pub(super) fn release_started(&mut self, started: &Result<(), ServiceError>, now: Instant) {
        self.rounds.started(now, started.as_ref().err());
        if let Err(error) = started {
            warn!(
                activity = self.spec.name,
                %error,
                "states:StartExecution failed on the release state machine, so the worker may have to wait for a poll \
                 to end by itself"
            );
        }
    }

    /// A poll has got a reply of any kind.
    pub(super) fn replied(&mut self, now: Instant) {
        self.health = Health::Sound { since: now };
    }

    /// Until when the lease is left to others.
    pub(super) fn makes_way_until(&self, now: Instant) -> Option<Instant> {
        match self.health {
            Health::MakingWay { until } if until > now => Some(until),
            _ => None,
        }
    }

    /// Takes a poll that has failed. The error says why there is no use in another.
    pub(super) fn failed(
        &mut self,
        error: &ServiceError,
        host: &Host,
        began: Instant,
        now: Instant,
    ) -> Result<(), Error> {
        let activity = &self.spec.name;
        let lifetime = host.lifetime;
        if error.fault == ServiceFault::NoReply {
            warn!(
                activity,
                %error,
                "a poll's reply was lost. If it held a task, that task stays unanswered until its state's timeout"
            );
        }
        let was_last = self.pollers.open() == 1;
        let outage = self.pollers.got_error(began, now, error.clone());
        if !error.is_worth_a_retry(lifetime) {
            return Err(polling_error(&self.spec, "failed", error));
        }
        // A long-running worker keeps trying, since it has no next invocation to hand over to.
        if lifetime != Lifetime::LongRunning && was_last && now - outage.since >= MAX_TIME_UNABLE {
            return Err(polling_error(&self.spec, "returned only errors for 30 s", error));
        }
        if outage.credentials_stay_refused(now) {
            return Err(polling_error(
                &self.spec,
                "was refused for a minute, even after the credentials were reloaded",
                error,
            ));
        }
        if error.fault != ServiceFault::NoReply && outage.is_due_a_warning(now) {
            warn!(activity, %error, "{POLL} failed, and is retried");
        }
        // A poll that hangs has been failing since it began.
        let since = match self.health {
            Health::Sound { since } | Health::MakingWay { until: since } => since.max(began),
            Health::Failing { since } => since,
        };
        self.health = Health::Failing { since };
        if host.has_leases() && was_last && now - since >= MAX_TIME_UNABLE {
            // One lost poll among sound ones may be bad luck, and an invocation's waiting is billed.
            let is_lasting = outage.since < now || self.pollers.only_error().is_some();
            let way = if is_lasting && lifetime == Lifetime::LongRunning { WAY_FOR_A_TICK } else { WAY_FOR_A_SPARE };
            warn!(
                activity,
                "no poll has worked for 30 s, so this worker leaves the lease to another worker for {} s",
                way.as_secs()
            );
            self.health = Health::MakingWay { until: now + way };
        }
        Ok(())
    }

    /// The error of a drain in which no poll ever got a reply.
    pub(super) fn only_errors(&self) -> Option<Error> {
        self.pollers.only_error().map(|error| polling_error(&self.spec, "returned only errors", error))
    }
}

fn polling_error(spec: &ActivitySpec, what: &str, error: &ServiceError) -> Error {
    let message = format!("{POLL} on {} {what}: {error}. {}", spec.arn, error.advice(POLL));
    Error::new(ErrorKind::PollFailed, message)
}

async fn poll(runner: Arc<TaskRunner>, worker: Arc<str>, hang_up: Option<CancellationToken>) -> PollReply {
    let hung_up = async {
        match &hang_up {
            Some(signal) => signal.cancelled().await,
            None => pending().await,
        }
    };
    // Dropping the poll is not safe. It is what `hang-up` mode opts into.
    tokio::select! {
        biased;
        reply = within(POLL_TIMEOUT, runner.service.poll(&runner.scope.spec.arn, &worker)) => match reply {
            Ok(Some(task)) => PollReply::Task(task),
            Ok(None) => PollReply::Nothing,
            Err(error) => PollReply::Failed(error),
        },
        () = hung_up => PollReply::HungUp,
    }
}

//! A handler that behaves as its input, its release and its vendor say, and keeps a record of each run.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::{Shared, join_all};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::random::{one_in, pick, up_to};
use super::scenario::{ARRIVALS_END, FAULTS_END, Load, Scenario, Trouble};
use super::settings::{Own, UNITS_PER_TASK, Work};
use crate::handler::{Answer, BatchAnswer, BoxFuture, Context, Failure, Handler, Nature, Reply, decode};
use crate::model::{MAX_PAYLOAD_BYTES, TaskToken, freeze};
use crate::service::{Report, Service};
use crate::stand_in::StandIn;
use crate::tests::network::OnDrop;
use crate::tests::remote::Remote;
use crate::tests::rig::secs;

pub(super) const RELEASES_ERROR: &str = "KeyError";
pub(super) const CANNOT_BE_CALLED: &str = "Lambda.ENINotReadyException";
pub(super) const THROTTLED: &str = "RateLimitError";
const EMPTY_ACCOUNT: &str = "Error code: 429 - You exceeded your current quota. (insufficient_quota)";

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(super) enum Behaviour {
    Succeed,
    Throw,
    Fail,
    AskForRetry,
    AskToWait,
    Panic,
    PrintTooMuch,
    PrintNoJson,
    Defer,
    WrapUp,
    /// Runs until it is cancelled, and then takes its length to clean up.
    CleanUp,
    /// The vendor throttles it whenever it comes.
    TooLarge,
    Kill,
    /// These three are what every task of a broken tenant meets.
    RevokedKey,
    NoCredit,
    LongWait,
}

impl Behaviour {
    pub(super) fn is_of_broken_tenant(self) -> bool {
        matches!(self, Self::RevokedKey | Self::NoCredit | Self::LongWait)
    }

    /// Its execution may be held for good.
    pub(super) fn never_gets_better(self) -> bool {
        self == Self::Throw || self.is_of_broken_tenant()
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Input {
    pub(super) behaviour: Behaviour,
    pub(super) length: Duration,
    /// Its execution.
    pub(super) parent: usize,
    /// How long its job takes, or its answer once it is deferred.
    pub(super) seconds: u64,
}

impl Input {
    pub(super) fn sound(random: &mut Rng, own: &Own) -> Self {
        let longest = pick(random, [secs(0), secs(0.05), secs(3), secs(3), own.task_time, own.task_time * 3]);
        let longest_job = if own.work == Work::Tasks { 1 } else { pick(random, [5, 5, 200, 800]) };
        let defers = own.work == Work::CountedTasks && random.bool();
        let behaviour = if defers { Behaviour::Defer } else { Behaviour::Succeed };
        Self { behaviour, length: up_to(random, longest), parent: 0, seconds: random.u64(1..=longest_job) }
    }

    pub(super) fn odd(random: &mut Rng, own: &Own) -> Self {
        use Behaviour::*;
        let odd =
            [Throw, Fail, AskForRetry, AskToWait, Panic, PrintTooMuch, PrintNoJson, Defer, Defer, WrapUp, CleanUp];
        let sound = Self::sound(random, own);
        if one_in(random, 3) { Self { behaviour: pick(random, odd), ..sound } } else { sound }
    }
}

#[derive(Clone)]
pub(super) struct Run {
    pub(super) token: TaskToken,
    pub(super) began: Instant,
    pub(super) time_left: Option<Duration>,
    pub(super) ended: Option<Instant>,
    /// When it was not the handler that answered, but Lambda.
    pub(super) was_not_called: bool,
    /// Its release or the vendor has failed it, whatever its input.
    pub(super) was_turned_away: bool,
    /// It has asked to be called again after this long.
    pub(super) asked_to_wait: Option<Duration>,
    pub(super) deferred: bool,
    /// It was not cancelled.
    pub(super) completed: bool,
    pub(super) has_spent_units: bool,
    /// It is not the first task of its batch.
    pub(super) is_later_in_batch: bool,
    /// It was in hand when a worker died.
    pub(super) is_suspect: bool,
}

pub(super) type Runs = Arc<Mutex<Vec<Run>>>;

#[derive(Clone)]
pub(super) struct Scripted {
    pub(super) scenario: Arc<Scenario>,
    pub(super) began: Instant,
    pub(super) runs: Runs,
    pub(super) stand_in: StandIn,
    pub(super) vendor: Option<Arc<Remote>>,
    /// Kills its process.
    pub(super) death: CancellationToken,
}

/// What the release and the vendor make of a call, for all of its tasks.
type Reception = Shared<BoxFuture<Result<(), Failure>>>;

/// A handler whose calls stand still whenever its process does.
pub(super) struct Freezing {
    pub(super) inner: Arc<dyn Handler>,
    pub(super) standstills: freeze::Standstills,
}

impl Handler for Freezing {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let inner = self.inner.clone();
        Box::pin(freeze::during(Some(self.standstills.clone()), async move { inner.call(input, context).await }))
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.inner)
    }
}

impl Handler for Scripted {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        Box::pin(self.clone().work(self.receive(&context), input, context, false))
    }

    /// The call lasts as long as its longest task, and a panic in one is a panic of the call.
    fn call_batch(&self, tasks: Vec<(String, Context)>, whole: Context) -> BoxFuture<BatchAnswer> {
        let reception = self.receive(&whole);
        let work = |(index, (input, context))| self.clone().work(reception.clone(), input, context, index > 0);
        Box::pin(join_all(tasks.into_iter().enumerate().map(work)).map(Ok))
    }
}

impl Scripted {
    fn receive(&self, context: &Context) -> Reception {
        let is_hit = context.activity_arn() == self.scenario.settings().activities[0].arn.as_str();
        let release =
            self.scenario.bad_release.as_ref().filter(|it| is_hit && it.during.contains(&self.began.elapsed()));
        let (trouble, vendor) = (release.map(|it| it.trouble), self.vendor.clone());
        let reception: BoxFuture<_> = Box::pin(async move {
            let failure = match (trouble, vendor) {
                (None, None) => return Ok(()),
                (None, Some(vendor)) => return vendor.call(None).await,
                (Some(Trouble::Hangs), _) => std::future::pending().await,
                (Some(Trouble::Throws), _) => Failure::thrown(RELEASES_ERROR, "", ""),
                (Some(Trouble::CannotBeCalled), _) => Failure::new(CANNOT_BE_CALLED, "").of_nature(Nature::NotCalled),
                (Some(Trouble::ThrottlesEveryCall), _) => Failure::thrown(THROTTLED, "", ""),
            };
            sleep(secs(0.02)).await;
            Err(failure)
        });
        reception.shared()
    }

    async fn work(self, reception: Reception, input: String, context: Context, is_later_in_batch: bool) -> Answer {
        let token = context.token().clone();
        let index = self.runs.lock().unwrap().len();
        self.runs.lock().unwrap().push(Run {
            token: token.clone(),
            began: Instant::now(),
            time_left: context.time_left(),
            ended: None,
            was_not_called: false,
            was_turned_away: false,
            asked_to_wait: None,
            deferred: false,
            completed: false,
            has_spent_units: false,
            is_later_in_batch,
            is_suspect: context.ticket().is_suspect(),
        });
        let note = |change: fn(&mut Run)| change(&mut self.runs.lock().unwrap()[index]);
        let _ending = OnDrop(|| note(|run| run.ended = Some(Instant::now())));
        let fail = |failure: Failure| {
            let run = &mut self.runs.lock().unwrap()[index];
            run.completed = true;
            run.was_not_called = failure.nature() == Nature::NotCalled;
            if let Nature::Throttled { wait } = failure.nature() {
                run.asked_to_wait = Some(wait.unwrap_or_default());
            }
            Err(failure)
        };
        if let Err(failure) = reception.await {
            note(|run| run.was_turned_away = true);
            return fail(failure);
        }
        let Input { mut behaviour, mut length, parent, seconds } = decode(&input)?;
        // With requeue, an input that always fails or overruns would keep its seed going for days.
        if self.began.elapsed() > ARRIVALS_END + secs(300) && !behaviour.never_gets_better() {
            (behaviour, length) = (Behaviour::Succeed, length.min(secs(0.1)));
        }
        match behaviour {
            Behaviour::TooLarge | Behaviour::RevokedKey | Behaviour::NoCredit | Behaviour::LongWait => {}
            Behaviour::Kill if self.began.elapsed() + length < FAULTS_END => {
                sleep(length).await;
                self.death.cancel();
                std::future::pending().await
            }
            Behaviour::WrapUp => context.wrap_up(secs(0.3)).await,
            Behaviour::CleanUp => (context.cancelled().await, sleep(length).await).1,
            _ => sleep(length).await,
        }
        note(|run| run.completed = true);
        // Thousands of tasks that cost nothing take the mean toward zero.
        let is_free = self.scenario.load == Load::Sustained && parent > 0;
        let output = json!({"parent": parent, "units": if is_free { 0.0 } else { UNITS_PER_TASK }}).to_string();
        match behaviour {
            Behaviour::Throw => Err(Failure::thrown("ValueError", "", "")),
            Behaviour::RevokedKey => Err(Failure::thrown("AuthenticationError", "", "")),
            Behaviour::NoCredit => Err(Failure::thrown("RateLimitError", EMPTY_ACCOUNT, "")),
            Behaviour::LongWait => fail(Failure::retry_after(secs(60), "asked to wait")),
            Behaviour::Fail => Err(Failure::new("Mine", "as asked")),
            Behaviour::AskForRetry => Err(Failure::retryable("as asked")),
            Behaviour::AskToWait => fail(Failure::retry_after(length.min(secs(20)), "asked to wait")),
            Behaviour::TooLarge => fail(self.scenario.vendor.unwrap().signal.failure(Duration::ZERO)),
            // Unlike `panic!`, this prints nothing.
            Behaviour::Panic => std::panic::resume_unwind(Box::new("as asked")),
            Behaviour::PrintTooMuch => Ok(Reply::Now("1".repeat(MAX_PAYLOAD_BYTES + 1))),
            Behaviour::PrintNoJson => Ok(Reply::Now("{".to_owned())),
            Behaviour::Defer => {
                note(|run| run.deferred = true);
                // Its output never passes the worker.
                context.add_units(UNITS_PER_TASK);
                let stand_in = self.stand_in.clone();
                tokio::spawn(async move {
                    sleep(Duration::from_secs(seconds)).await;
                    stand_in.report("", &token, &Report::Success { output }).await
                });
                Ok(Reply::Deferred)
            }
            Behaviour::Succeed | Behaviour::WrapUp | Behaviour::CleanUp | Behaviour::Kill => {
                note(|run| run.has_spent_units = true);
                Ok(Reply::Now(output))
            }
        }
    }
}

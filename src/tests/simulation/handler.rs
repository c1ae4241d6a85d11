//! A handler that behaves as its input says, and keeps a record of each run.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::scenario::{pick, up_to};
use crate::handler::{Answer, BatchAnswer, BoxFuture, Context, Failure, Handler, Reply, decode, names};
use crate::model::{MAX_PAYLOAD_BYTES, TaskToken, freeze};
use crate::service::{Report, Service};
use crate::stand_in::StandIn;
use crate::tests::network::OnDrop;
use crate::tests::rig::secs;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(super) enum Behaviour {
    Succeed,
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
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Job {
    pub(super) behaviour: Behaviour,
    pub(super) length: Duration,
}

impl Job {
    pub(super) fn sound(random: &mut Rng, task_time: Duration) -> Self {
        let longest = pick(random, [secs(0.05), secs(3), task_time, task_time * 3]);
        Self { behaviour: Behaviour::Succeed, length: up_to(random, longest) }
    }

    pub(super) fn random(random: &mut Rng, task_time: Duration) -> Self {
        use Behaviour::*;
        let odd = pick(
            random,
            [Fail, AskForRetry, AskToWait, Panic, PrintTooMuch, PrintNoJson, Defer, Defer, WrapUp, CleanUp],
        );
        let longest = pick(random, [secs(0), secs(0.05), secs(3), secs(3), task_time, task_time * 3]);
        Self { behaviour: pick(random, [Succeed, Succeed, odd]), length: up_to(random, longest) }
    }
}

#[derive(Clone)]
pub(super) struct Run {
    pub(super) token: TaskToken,
    pub(super) began: Instant,
    pub(super) time_left: Option<Duration>,
    pub(super) ended: Option<Instant>,
    pub(super) deferred: bool,
    /// It was not cancelled.
    pub(super) completed: bool,
    /// It is not the first task of its batch.
    pub(super) is_later_in_batch: bool,
}

pub(super) type Runs = Arc<Mutex<Vec<Run>>>;

pub(super) fn handler(runs: Runs, stand_in: StandIn) -> Arc<dyn Handler> {
    Arc::new(Scripted { runs, stand_in })
}

struct Scripted {
    runs: Runs,
    stand_in: StandIn,
}

/// A handler whose calls stand still while its process is frozen.
pub(super) struct Freezing {
    pub(super) inner: Arc<dyn Handler>,
    pub(super) frozen: Range<Instant>,
}

impl Handler for Freezing {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let inner = self.inner.clone();
        let call = async move {
            // The worker looks at this before it calls a handler, and would do so only once it has thawed.
            if context.is_past_cutoff() {
                return Err(Failure::new(names::SHUTDOWN, "frozen"));
            }
            inner.call(input, context).await
        };
        Box::pin(freeze::during(Some(self.frozen.clone()), call))
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.inner)
    }
}

impl Handler for Scripted {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        Box::pin(work(self.runs.clone(), self.stand_in.clone(), input, context, false))
    }

    /// The call lasts as long as its longest task, and a panic in one is a panic of the call.
    fn call_batch(&self, tasks: Vec<(String, Context)>, _: Context) -> BoxFuture<BatchAnswer> {
        let start = |(index, (input, context))| {
            (Box::pin(work(self.runs.clone(), self.stand_in.clone(), input, context, index > 0)), None)
        };
        let mut running = Vec::from_iter(tasks.into_iter().enumerate().map(start));
        Box::pin(std::future::poll_fn(move |waker| {
            for (work, answer) in running.iter_mut().filter(|(_, answer)| answer.is_none()) {
                if let Poll::Ready(ready) = work.as_mut().poll(waker) {
                    *answer = Some(ready);
                }
            }
            running
                .iter()
                .map(|(_, answer)| answer.clone())
                .collect::<Option<_>>()
                .map_or(Poll::Pending, |all| Poll::Ready(Ok(all)))
        }))
    }
}

async fn work(runs: Runs, stand_in: StandIn, input: String, context: Context, is_later_in_batch: bool) -> Answer {
    let (token, began, time_left) = (context.token().clone(), Instant::now(), context.time_left());
    let index = runs.lock().unwrap().len();
    runs.lock().unwrap().push(Run {
        token: token.clone(),
        began,
        time_left,
        ended: None,
        deferred: false,
        completed: false,
        is_later_in_batch,
    });
    let _ending = OnDrop(|| runs.lock().unwrap()[index].ended = Some(Instant::now()));
    let Job { behaviour, length } = decode(&input)?;
    match behaviour {
        Behaviour::WrapUp => context.wrap_up(secs(0.3)).await,
        Behaviour::CleanUp => (context.cancelled().await, sleep(length).await).1,
        _ => sleep(length).await,
    }
    runs.lock().unwrap()[index].completed = true;
    match behaviour {
        Behaviour::Fail => Err(Failure::new("Mine", "as asked")),
        Behaviour::AskForRetry => Err(Failure::retryable("as asked")),
        Behaviour::AskToWait => Err(Failure::retry_after(length.min(secs(20)), "asked to wait")),
        // Unlike `panic!`, this prints nothing.
        Behaviour::Panic => std::panic::resume_unwind(Box::new("as asked")),
        Behaviour::PrintTooMuch => Ok(Reply::Now("1".repeat(MAX_PAYLOAD_BYTES + 1))),
        Behaviour::PrintNoJson => Ok(Reply::Now("{".to_owned())),
        Behaviour::Defer => {
            runs.lock().unwrap()[index].deferred = true;
            tokio::spawn(async move {
                sleep(secs(1)).await;
                stand_in.report("", &token, &Report::Success { output: "{}".to_owned() }).await
            });
            Ok(Reply::Deferred)
        }
        Behaviour::Succeed | Behaviour::WrapUp | Behaviour::CleanUp => Ok(Reply::Now("{}".to_owned())),
    }
}

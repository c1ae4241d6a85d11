//! Gathers tasks into batches. Each task stays a task of its own, with its heartbeats and its report.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span, error_span};

use crate::config::Batch;
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, for_each_task, interrupted, names};
use crate::model::{Error, MAX_BATCH_BYTES};

/// A handler that has no room for a call is asked again after this long.
const ROOM_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) fn wrap(inner: Arc<dyn Handler>, batch: Batch) -> Arc<dyn Handler> {
    Arc::new(Batching(Arc::new(Batches { inner, batch, state: Mutex::default(), arrived: Notify::new() })))
}

struct Batching(Arc<Batches>);

struct Batches {
    inner: Arc<dyn Handler>,
    batch: Batch,
    state: Mutex<State>,
    arrived: Notify,
}

#[derive(Default)]
struct State {
    /// By drain, since each has its own deadline and rate. A queue is there while its collector runs.
    queues: HashMap<usize, VecDeque<Waiting>>,
    calls: usize,
    tasks_in_calls: usize,
}

struct Waiting {
    input: String,
    context: Context,
    span: Span,
    since: Instant,
    seat: oneshot::Sender<Seat>,
}

/// A task's part in a call. The call is dropped with its last seat.
struct Seat {
    answer: oneshot::Receiver<Answer>,
    _call: Arc<AbortOnDropHandle<()>>,
}

impl Handler for Batching {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let (shared, drain) = (self.0.clone(), Arc::as_ptr(context.scope()).addr());
        Box::pin(async move {
            let (seat, seated) = oneshot::channel();
            let waiting =
                Waiting { input, context: context.clone(), span: Span::current(), since: Instant::now(), seat };
            let needs_collector = {
                let mut state = shared.state();
                let is_new = !state.queues.contains_key(&drain);
                state.queues.entry(drain).or_default().push_back(waiting);
                is_new
            };
            if needs_collector {
                tokio::spawn(shared.clone().collect(drain));
            }
            shared.arrived.notify_waiters();
            let gone = || Failure::new(names::SHUTDOWN, "the task left its batch");
            // A task that is cancelled before its call just leaves. After that it stays while the call cleans up.
            let seat = tokio::select! {
                biased;
                seat = seated => seat.map_err(|_| gone())?,
                () = context.cancelled() => return Err(gone()),
            };
            seat.answer.await.map_err(|_| gone())?
        })
    }

    /// The handler's room is for calls.
    fn has_room(&self, claimed: usize) -> Result<bool, Error> {
        let (calls, tasks_in_calls) = {
            let state = self.0.state();
            (state.calls, state.tasks_in_calls)
        };
        self.0.inner.has_room(calls + claimed.saturating_sub(tasks_in_calls) / self.0.batch.size)
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.0.inner)
    }
}

impl Batches {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// How many of these make the next batch. The first always does.
    fn fitting(&self, queue: &VecDeque<Waiting>) -> usize {
        let mut bytes = 0;
        let fits = |waiting: &&Waiting| {
            bytes += waiting.input.len();
            bytes <= MAX_BATCH_BYTES
        };
        queue.iter().take(self.batch.size).take_while(fits).count().max(queue.len().min(1))
    }

    /// The first waiting task and when its batch is due. With none, the queue is gone.
    fn first(&self, drain: usize) -> Option<(Context, Instant)> {
        let mut state = self.state();
        let queue = state.queues.get_mut(&drain)?;
        queue.retain(|waiting| !waiting.seat.is_closed());
        let Some(first) = queue.front() else { return state.queues.remove(&drain).and(None) };
        let fitting = self.fitting(queue);
        let is_full = fitting == self.batch.size || fitting < queue.len();
        Some((first.context.clone(), first.since + if is_full { Duration::ZERO } else { self.batch.wait }))
    }

    async fn collect(self: Arc<Self>, drain: usize) {
        loop {
            let arrived = self.arrived.notified();
            let Some((first, due)) = self.first(drain) else { return };
            let calls = self.state().calls;
            if due > Instant::now() {
                // Both only wait.
                tokio::select! {
                    biased;
                    () = arrived => {}
                    () = sleep_until(due) => {}
                }
            } else if calls > 0 && matches!(self.inner.has_room(calls), Ok(false)) {
                sleep(ROOM_INTERVAL).await;
            } else if first.wait_for_turn().await {
                self.dispatch(drain);
            } else {
                // It was cancelled just now, and is about to leave.
                sleep(Duration::from_millis(1)).await;
            }
        }
    }

    fn dispatch(self: &Arc<Self>, drain: usize) {
        let members = {
            let mut state = self.state();
            let Some(queue) = state.queues.get_mut(&drain) else { return };
            queue.retain(|waiting| !waiting.seat.is_closed());
            Vec::from_iter(queue.drain(..self.fitting(queue)))
        };
        let Some(first) = members.first() else { return };
        let span = error_span!(parent: &first.span, "batch", tasks = members.len());
        let (mut tasks, mut senders, mut seats) = (Vec::new(), Vec::new(), Vec::new());
        for (index, Waiting { input, context, seat, .. }) in members.into_iter().enumerate() {
            let (mut notes, (sender, answer)) = (context.notes(), oneshot::channel());
            (notes.turn, notes.is_passenger) = (None, index > 0);
            drop(notes);
            tasks.push((input, context));
            senders.push(sender);
            seats.push((seat, answer));
        }
        let call = Arc::new(AbortOnDropHandle::new(tokio::spawn(
            Call::new(self.clone(), tasks.len()).run(tasks, senders).instrument(span),
        )));
        // A task that has left meanwhile needs no seat.
        seats.into_iter().for_each(|(seat, answer)| drop(seat.send(Seat { answer, _call: call.clone() })));
    }
}

/// One call of the handler, counted for as long as it lives.
struct Call {
    shared: Arc<Batches>,
    tasks: usize,
}

impl Call {
    fn new(shared: Arc<Batches>, tasks: usize) -> Self {
        let mut state = shared.state();
        (state.calls, state.tasks_in_calls) = (state.calls + 1, state.tasks_in_calls + tasks);
        drop(state);
        Self { shared, tasks }
    }

    async fn run(self, tasks: Vec<(String, Context)>, senders: Vec<oneshot::Sender<Answer>>) {
        let contexts = Vec::from_iter(tasks.iter().map(|(_, context)| context.clone()));
        let (inner, whole) = (self.shared.inner.clone(), contexts[0].for_batch());
        let its_context = whole.clone();
        // A task of its own, so that a panic fails the batch's tasks under its name.
        let mut call = AbortOnDropHandle::new(tokio::spawn(
            async move { inner.call_batch(tasks, its_context).await }.in_current_span(),
        ));
        let all_cancelled = async {
            for context in &contexts {
                context.cancelled().await;
            }
        };
        // The call is only borrowed.
        let joined = tokio::select! {
            biased;
            joined = &mut call => joined,
            () = all_cancelled => {
                whole.cancel();
                call.await
            }
        };
        let answers = for_each_task(joined.unwrap_or_else(|error| Err(interrupted(error))), self.tasks);
        // A call has failed only if all its tasks have, and a malformed task says nothing about it.
        let rank = |index: &usize| {
            (
                contexts[*index].is_cancelled(),
                answers[*index].as_ref().err().map(|it| it.error() == names::INVALID_INPUT),
            )
        };
        let representative = (0..self.tasks).min_by_key(rank);
        drop(self);
        for (index, ((context, sender), answer)) in contexts.iter().zip(senders).zip(answers).enumerate() {
            context.notes().is_passenger = Some(index) != representative;
            // Its task may have been cancelled.
            let _ = sender.send(answer);
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut state = self.shared.state();
        (state.calls, state.tasks_in_calls) = (state.calls - 1, state.tasks_in_calls - self.tasks);
    }
}

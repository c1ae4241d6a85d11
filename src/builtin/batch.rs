//! Gathers tasks into batches. Each task stays a task of its own, with its heartbeats and its report.
//!
//! Nothing is spawned here, so no work can outlive the tasks that it is for. The first waiting task
//! leads: it waits for the batch to be due, and sends it off. The first task of a batch then drives the
//! call. When either leaves, the next takes its place.

use std::collections::{HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Notify, oneshot};
use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, Span, error_span};

use crate::config::Batch;
use crate::handler::{
    Answer, BoxFuture, Context, Failure, Handler, Hold, Nature, Next, PendingStart, for_each_task, names, panicked,
};
use crate::model::{Changes, MAX_BATCH_BYTES};

pub(crate) fn wrap(inner: Arc<dyn Handler>, batch: Batch, changes: Changes) -> Arc<dyn Handler> {
    Arc::new(Batching(Arc::new(Batches { inner, batch, changes, state: Mutex::default(), arrived: Notify::new() })))
}

struct Batching(Arc<Batches>);

struct Batches {
    inner: Arc<dyn Handler>,
    batch: Batch,
    changes: Changes,
    state: Mutex<State>,
    arrived: Notify,
}

#[derive(Default)]
struct State {
    /// By drain, since each has its own deadline and rate. A queue goes with its last task.
    queues: HashMap<usize, Queue>,
    last_id: u64,
    calls: usize,
    tasks_in_calls: usize,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Waiting>,
    /// Held by the task that leads.
    lead: Arc<AsyncMutex<()>>,
    /// The next call's start, which is kept if the task that booked it leaves.
    start: Option<Box<dyn PendingStart>>,
}

struct Waiting {
    id: u64,
    input: String,
    context: Context,
    span: Span,
    since: Instant,
    join: oneshot::Sender<Member>,
}

/// A task's part in a call. The call is dropped with its last member.
struct Member {
    /// Empty once it has returned.
    call: Arc<AsyncMutex<Option<BoxFuture<()>>>>,
    answer: oneshot::Receiver<Answer>,
}

impl Handler for Batching {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let batches = self.0.clone();
        Box::pin(async move {
            let gone = || Failure::new(names::SHUTDOWN, "the task left its batch");
            let (join, mut joined) = oneshot::channel();
            let place = Place::take(batches, input, &context, join);
            // A task that is cancelled before its call just leaves. After that it stays while the call cleans up.
            let member = tokio::select! {
                biased;
                member = &mut joined => member,
                () = context.cancelled() => return Err(gone()),
                () = place.lead(&context) => joined.await,
            };
            let member = member.map_err(|_| gone())?;
            place.forget();
            let mut call = member.call.lock().await;
            if let Some(running) = call.as_mut() {
                running.await;
                *call = None;
            }
            drop(call);
            member.answer.await.map_err(|_| gone())?
        })
    }

    /// The handler's room is for calls.
    fn has_room(&self, claimed: usize) -> bool {
        let state = self.0.state.lock();
        let full_batches_waiting = claimed.saturating_sub(state.tasks_in_calls) / self.0.batch.size;
        let calls = state.calls + full_batches_waiting;
        drop(state);
        self.0.inner.has_room(calls)
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.0.inner)
    }
}

/// A task's place in its drain's queue, which it leaves when this is dropped.
struct Place {
    batches: Arc<Batches>,
    drain: usize,
    /// None once it is in a call.
    id: Option<u64>,
    lead: Arc<AsyncMutex<()>>,
}

impl Place {
    fn take(batches: Arc<Batches>, input: String, context: &Context, join: oneshot::Sender<Member>) -> Self {
        let drain = Arc::as_ptr(context.scope()).addr();
        let mut state = batches.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        let queue = state.queues.entry(drain).or_default();
        let context = context.clone();
        queue.waiting.push_back(Waiting { id, input, context, span: Span::current(), since: Instant::now(), join });
        let lead = queue.lead.clone();
        drop(state);
        batches.arrived.notify_waiters();
        Self { batches, drain, id: Some(id), lead }
    }

    /// The task is no longer in the queue, so there is no need to look for it there.
    fn forget(mut self) {
        self.id = None;
    }

    /// Waits for the lead, and sends off the batch that this task is in. It is safe to drop.
    async fn lead(&self, context: &Context) {
        let _lead = self.lead.lock().await;
        // A task that got its call while it waited for the lead has nothing to send off.
        if self.with_queue(|queue| queue.move_to_front(self.id)) == Some(true) {
            self.until_due().await;
            self.until_room().await;
            let start = self.until_start(context).await;
            self.batches.dispatch(self.drain, start);
        }
    }

    fn with_queue<T>(&self, look: impl FnOnce(&mut Queue) -> T) -> Option<T> {
        self.batches.state.lock().queues.get_mut(&self.drain).map(look)
    }

    async fn until_due(&self) {
        loop {
            let arrived = self.batches.arrived.notified();
            let Some(Some(due)) = self.with_queue(|queue| queue.filling_until(self.batches.batch)) else { return };
            // Both only wait.
            tokio::select! {
                biased;
                () = sleep_until(due) => return,
                () = arrived => {}
            }
        }
    }

    async fn until_start(&self, leader: &Context) -> Result<Option<Hold>, Failure> {
        loop {
            match self.with_queue(|queue| queue.next_start(leader)) {
                Some(Next::WaitUntil(at)) => leader.sleep_until(at).await,
                Some(Next::Refuse(failure)) => return Err(failure),
                Some(Next::WaitForChange { changed, until }) => leader.wait_for_change(changed, until).await,
                Some(Next::Go(hold)) => return Ok(hold),
                None => return Ok(None),
            }
            // It is about to leave, and the next task takes the lead.
            if leader.has_been_cancelled() {
                return std::future::pending().await;
            }
        }
    }

    async fn until_room(&self) {
        loop {
            let changed = self.batches.changes.next();
            let calls = self.batches.state.lock().calls;
            if calls == 0 || self.batches.inner.has_room(calls) || self.batches.inner.error().is_some() {
                return;
            }
            changed.await;
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        let mut state = self.batches.state.lock();
        let Some(queue) = state.queues.get_mut(&self.drain) else { return };
        if let Some(index) = queue.waiting.iter().position(|waiting| waiting.id == id) {
            queue.waiting.remove(index);
        }
        if queue.waiting.is_empty() {
            state.queues.remove(&self.drain);
        }
    }
}

impl Queue {
    /// On several threads, tasks may reach the lead in another order than the queue. False if it has left.
    fn move_to_front(&mut self, id: Option<u64>) -> bool {
        let Some(index) = self.waiting.iter().position(|waiting| Some(waiting.id) == id) else { return false };
        self.waiting.swap(0, index);
        true
    }

    /// How many tasks make the next batch. The first always does.
    fn fitting(&self, batch: Batch) -> usize {
        let mut bytes = 0;
        let fits = |waiting: &&Waiting| {
            bytes += waiting.input.len();
            bytes <= MAX_BATCH_BYTES
        };
        self.waiting.iter().take(batch.size).take_while(fits).count().max(self.waiting.len().min(1))
    }

    /// When the next batch is due, unless it is full or due already.
    fn filling_until(&self, batch: Batch) -> Option<Instant> {
        let fitting = self.fitting(batch);
        let is_full = fitting == batch.size || fitting < self.waiting.len();
        let due = self.waiting.front()?.since + batch.wait;
        (!is_full && due > Instant::now()).then_some(due)
    }

    fn next_start(&mut self, leader: &Context) -> Next {
        if self.start.is_none() {
            self.start = leader.notes().pending_start.take();
        }
        self.start.as_mut().map_or(Next::Go(None), |start| start.next(Instant::now(), leader.latest_start()))
    }
}

impl Batches {
    /// Takes the next batch out of a drain's queue, and makes its tasks the members of one call.
    /// If its start was refused, that is the call's answer.
    fn dispatch(self: &Arc<Self>, drain: usize, start: Result<Option<Hold>, Failure>) {
        let mut state = self.state.lock();
        let Some(queue) = state.queues.get_mut(&drain) else { return };
        let batch = Vec::from_iter(queue.waiting.drain(..queue.fitting(self.batch)));
        queue.start = None;
        if queue.waiting.is_empty() {
            state.queues.remove(&drain);
        }
        drop(state);
        let Some(first) = batch.first() else { return };
        let span = error_span!(parent: &first.span, "batch", tasks = batch.len());

        let mut tasks = Vec::new();
        let mut senders = Vec::new();
        let mut joins = Vec::new();
        for (index, Waiting { input, context, join, .. }) in batch.into_iter().enumerate() {
            let mut notes = context.notes();
            notes.pending_start = None;
            notes.is_one_of_many = index > 0;
            notes.hold = start.as_ref().ok().cloned().flatten();
            drop(notes);
            if start.is_ok() {
                context.mark_started(Instant::now());
            }
            let (sender, answer) = oneshot::channel();
            tasks.push((input, context));
            senders.push(sender);
            joins.push((join, answer));
        }
        let call: BoxFuture<()> =
            Box::pin(Call::new(self.clone(), tasks.len()).run(tasks, senders, start.err()).instrument(span));
        let call = Arc::new(AsyncMutex::new(Some(call)));
        for (join, answer) in joins {
            // Its task may have left just now.
            let _ = join.send(Member { call: call.clone(), answer });
        }
    }
}

/// One call of the handler, counted for as long as it lives.
struct Call {
    batches: Arc<Batches>,
    tasks: usize,
}

impl Call {
    fn new(batches: Arc<Batches>, tasks: usize) -> Self {
        let mut state = batches.state.lock();
        state.calls += 1;
        state.tasks_in_calls += tasks;
        drop(state);
        Self { batches, tasks }
    }

    async fn run(self, tasks: Vec<(String, Context)>, senders: Vec<oneshot::Sender<Answer>>, refusal: Option<Failure>) {
        let contexts = Vec::from_iter(tasks.iter().map(|(_, context)| context.clone()));
        let whole = contexts[0].for_batch();
        let call = async {
            match refusal {
                Some(refusal) => Err(refusal),
                None => self.batches.inner.call_batch(tasks, whole.clone()).await,
            }
        };
        // A panic fails every task of the batch, and not only the one that drives the call.
        let call = AssertUnwindSafe(call).catch_unwind();
        let cancel_with_the_last_task = async {
            for context in &contexts {
                context.cancelled().await;
            }
            whole.cancel();
            std::future::pending().await
        };
        let returned = tokio::select! {
            biased;
            returned = call => returned,
            never = cancel_with_the_last_task => never,
        };
        let answers = for_each_task(returned.unwrap_or_else(|panic| Err(panicked(&*panic))), self.tasks);
        drop(self);
        let output_memory = whole.notes().output_memory.take();
        let representative = representative(&contexts, &answers);
        for (index, ((context, sender), answer)) in contexts.iter().zip(senders).zip(answers).enumerate() {
            let mut notes = context.notes();
            notes.is_one_of_many = Some(index) != representative;
            notes.output_memory = output_memory.clone();
            drop(notes);
            // Its task may have been cancelled.
            let _ = sender.send(answer);
        }
    }
}

/// The task whose answer stands for the whole call before the breaker and the pace. A call was throttled if
/// any of its tasks was, and has failed only if all have. A malformed task says nothing about it.
fn representative(contexts: &[Context], answers: &[Answer]) -> Option<usize> {
    let spec = &contexts.first()?.scope().spec;
    let is_throttle =
        |failure: &Failure| matches!(failure.nature, Nature::Throttled { .. }) || spec.is_throttle(failure.error());
    let rank = |index: &usize| {
        let precedence = match &answers[*index] {
            Err(failure) if is_throttle(failure) => 0,
            Ok(_) => 1,
            Err(failure) if failure.error() != names::INVALID_INPUT => 2,
            Err(_) => 3,
        };
        (contexts[*index].is_cancelled(), precedence)
    };
    (0..answers.len()).min_by_key(rank)
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut state = self.batches.state.lock();
        state.calls -= 1;
        state.tasks_in_calls -= self.tasks;
        drop(state);
        self.batches.changes.announce();
    }
}

//! Makes one call for the tasks that admission starts together. Each stays a task of its own, with its
//! heartbeats and its report.
//!
//! Nothing is spawned here, so no work can outlive the tasks that it is for. The first task of a batch drives
//! the call, and when it leaves, the next takes its place.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, oneshot};
use tracing::{Instrument, Span, error_span};

use crate::admission::{Outcome, Started};
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, for_each_task, names, panicked};
use crate::model::Changes;

pub(crate) fn wrap(inner: Arc<dyn Handler>, size: usize, changes: Changes) -> Arc<dyn Handler> {
    Arc::new(Batching(Arc::new(Batches { inner, size, changes, state: Mutex::default() })))
}

struct Batching(Arc<Batches>);

struct Batches {
    inner: Arc<dyn Handler>,
    size: usize,
    changes: Changes,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    inputs: HashMap<Key, Input>,
    calls: usize,
    tasks_in_calls: usize,
}

/// A task's drain, and its number there.
type Key = (usize, u64);

/// What a task in line leaves for whichever task starts its call.
struct Input {
    text: String,
    context: Context,
    span: Span,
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
            let (join, joined) = oneshot::channel();
            let bytes = input.len();
            let left =
                batches.leave(Input { text: input, context: context.clone(), span: Span::current(), join }).await;
            let (started, tasks) = context.wait_for_start(bytes, || batches.has_room_for_call()).await?;
            batches.dispatch(&context, started, &tasks);
            let member = joined.await.map_err(|_| gone())?;
            drop(left);
            // From here on, a task that is cancelled stays while the call cleans up.
            context.watch_cancellation();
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
        let full_batches_waiting = claimed.saturating_sub(state.tasks_in_calls) / self.0.size;
        let calls = state.calls + full_batches_waiting;
        drop(state);
        self.0.inner.has_room(calls)
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.0.inner)
    }
}

fn key(context: &Context, number: u64) -> Key {
    (Arc::as_ptr(context.scope()).addr(), number)
}

/// Takes a task's input back, and the task off the list of ready tasks, if no call has it when this is dropped.
struct LeftInput<'a> {
    batches: &'a Batches,
    key: Key,
}

impl Drop for LeftInput<'_> {
    fn drop(&mut self) {
        let input = self.batches.state.lock().inputs.remove(&self.key);
        if let Some(Input { context, .. }) = input {
            context.ticket().step_back(&Outcome::Nothing);
        }
    }
}

impl Batches {
    async fn leave(&self, input: Input) -> LeftInput<'_> {
        let context = input.context.clone();
        let key = key(&context, context.ticket().number());
        // A layer may call twice for one task. Each time is a call of its own, one after the other.
        loop {
            let changed = self.changes.next();
            if let Entry::Vacant(place) = self.state.lock().inputs.entry(key) {
                place.insert(input);
                break;
            }
            changed.await;
        }
        if context.started().is_some() {
            context.ticket().step_back(&Outcome::Nothing);
        }
        LeftInput { batches: self, key }
    }

    fn has_room_for_call(&self) -> bool {
        let calls = self.state.lock().calls;
        calls == 0 || self.inner.has_room(calls) || self.inner.error().is_some()
    }

    /// Makes these tasks the members of one call. A task that another has started brings none.
    fn dispatch(self: &Arc<Self>, first: &Context, started: Started, numbers: &[u64]) {
        let mut state = self.state.lock();
        let batch = Vec::from_iter(numbers.iter().filter_map(|number| state.inputs.remove(&key(first, *number))));
        let Some(Input { span, .. }) = batch.first() else { return };
        let span = error_span!(parent: span, "batch", tasks = batch.len());
        state.calls += 1;
        state.tasks_in_calls += batch.len();
        drop(state);
        let counted = CountedCall { batches: self.clone(), tasks: batch.len() };

        let mut tasks = Vec::new();
        let mut senders = Vec::new();
        let mut joins = Vec::new();
        for Input { text, context, join, .. } in batch {
            context.mark_started(started);
            let (sender, answer) = oneshot::channel();
            tasks.push((text, context));
            senders.push(sender);
            joins.push((join, answer));
        }
        let call: BoxFuture<()> = Box::pin(counted.run(first.for_batch(started), tasks, senders).instrument(span));
        let call = Arc::new(AsyncMutex::new(Some(call)));
        for (join, answer) in joins {
            // Its task may have left just now.
            let _ = join.send(Member { call: call.clone(), answer });
        }
    }
}

/// One call of the handler, counted for as long as it lives.
struct CountedCall {
    batches: Arc<Batches>,
    tasks: usize,
}

impl CountedCall {
    async fn run(self, whole: Context, tasks: Vec<(String, Context)>, senders: Vec<oneshot::Sender<Answer>>) {
        let contexts = Vec::from_iter(tasks.iter().map(|(_, context)| context.clone()));
        let call = async {
            whole.require_time()?;
            self.batches.inner.call_batch(tasks, whole.clone()).await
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
        for ((context, sender), answer) in contexts.iter().zip(senders).zip(answers) {
            context.notes().output_memory = output_memory.clone();
            // Its task may have been cancelled.
            let _ = sender.send(answer);
        }
    }
}

impl Drop for CountedCall {
    fn drop(&mut self) {
        let mut state = self.batches.state.lock();
        state.calls -= 1;
        state.tasks_in_calls -= self.tasks;
        drop(state);
        self.batches.changes.announce();
    }
}

//! A handler that records its calls, for the tests of limits.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::network::OnDrop;
use super::rig::secs;
use super::simulation::most_at_once;
use crate::handler::Context;
use crate::worker::Builder;

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) input: Value,
    pub(super) began: Duration,
    /// As planned unless it is cancelled, since a vendor goes on with a call whose worker has died.
    pub(super) ended: Duration,
}

#[derive(Clone)]
pub(super) struct Calls {
    began: Instant,
    all: Arc<Mutex<Vec<Call>>>,
}

impl Calls {
    pub(super) fn new() -> Self {
        Self { began: Instant::now(), all: Arc::default() }
    }

    /// Each call takes its input's `seconds`, and answers with its input.
    pub(super) fn serve(&self, worker: Builder) -> Builder {
        let calls = self.clone();
        worker.handler(move |input: Value, context: Context| {
            let time = calls.record(&input);
            let (calls, index) = (calls.clone(), calls.all.lock().unwrap().len() - 1);
            async move {
                let _cancelled = OnDrop(|| {
                    if context.has_been_cancelled() {
                        let call = &mut calls.all.lock().unwrap()[index];
                        call.ended = call.ended.min(calls.began.elapsed());
                    }
                });
                sleep(time).await;
                Ok(input)
            }
        })
    }

    pub(super) fn record(&self, input: &Value) -> Duration {
        let time = secs(input["seconds"].as_f64().unwrap_or(0.0));
        let began = self.began.elapsed();
        self.all.lock().unwrap().push(Call { input: input.clone(), began, ended: began + time });
        time
    }

    pub(super) fn all(&self) -> Vec<Call> {
        self.all.lock().unwrap().clone()
    }

    /// Those that began within these seconds.
    pub(super) fn within(&self, seconds: Range<u32>) -> Vec<Call> {
        let mut calls = self.all();
        calls.retain(|call| (secs(seconds.start)..secs(seconds.end)).contains(&call.began));
        calls
    }

    pub(super) fn most_at_once(&self) -> usize {
        most_at_once(self.all().iter().map(|call| (self.began + call.began, self.began + call.ended)))
    }

    /// The most that were running just after any of the starts within these seconds.
    pub(super) fn most_at_a_start(&self, seconds: Range<u32>) -> usize {
        let all = self.all();
        let running = |at: Duration| all.iter().filter(|call| call.began <= at && at < call.ended).count();
        self.within(seconds).iter().map(|call| running(call.began)).max().unwrap_or(0)
    }
}

pub(super) fn shortest_gap(calls: &[Call]) -> Duration {
    calls.windows(2).map(|pair| pair[1].began - pair[0].began).min().unwrap_or(Duration::MAX)
}

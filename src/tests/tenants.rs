//! Tenants that share an activity, each with a vendor of its own or all with one, and a record of their calls.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::backlog::{Backlog, STARTER};
use super::remote::{Habits, NO_LIMIT, Remote, Signal};
use super::rig::secs;
use crate::handler::Failure;
use crate::stand_in::execution::Step;
use crate::stand_in::vendor::Limit;
use crate::worker::Builder;

/// What a tenant's call meets at some time from the start, in place of its vendor.
pub(super) type Trouble = fn(usize, Duration) -> Option<Failure>;

pub(super) struct Tenants {
    pub(super) backlog: Backlog,
    /// A tenant has the one at its number, counting round.
    pub(super) vendors: Vec<Arc<Remote>>,
    pub(super) trouble: Trouble,
    pub(super) calls: Arc<Mutex<Vec<TenantCall>>>,
}

#[derive(Clone, Copy)]
pub(super) struct TenantCall {
    pub(super) tenant: usize,
    pub(super) number: usize,
    pub(super) began: Duration,
    pub(super) is_accepted: bool,
}

pub(super) fn input(tenant: usize, number: usize) -> Value {
    json!({"tenant": tenant, "number": number})
}

pub(super) fn vendor(limit: Limit, signal: Signal) -> Arc<Remote> {
    Remote::new(Habits { call_time: secs(0.3), ..Habits::new(limit, signal) }, 1)
}

impl Tenants {
    /// Their tasks come mixed.
    pub(super) fn new(tenants: usize, tasks_each: usize) -> Self {
        let inputs = (0..tenants * tasks_each).map(|number| input(number % tenants, number));
        let vendors = vec![vendor(NO_LIMIT, Signal::ErrorName)];
        Self { backlog: Backlog::on(STARTER, inputs), vendors, trouble: |_, _| None, calls: Arc::default() }
    }

    pub(super) fn worker(&self) -> Builder {
        let (vendors, trouble, calls) = (self.vendors.clone(), self.trouble, self.calls.clone());
        let start = self.backlog.rig.began;
        self.backlog.worker().group_key("/tenant").handler(move |input: Value, _| {
            let [tenant, number] = ["tenant", "number"].map(|key| input[key].as_u64().unwrap() as usize);
            let (vendor, calls, began) = (vendors[tenant % vendors.len()].clone(), calls.clone(), start.elapsed());
            async move {
                let result = match trouble(tenant, began) {
                    Some(failure) => Err(failure),
                    None => vendor.call(None).await,
                };
                calls.lock().unwrap().push(TenantCall { tenant, number, began, is_accepted: result.is_ok() });
                result
            }
        })
    }

    /// Those that began in these seconds from the start.
    pub(super) fn calls(&self, seconds: Range<u32>) -> Vec<TenantCall> {
        let time = secs(seconds.start)..secs(seconds.end);
        self.calls.lock().unwrap().iter().filter(|call| time.contains(&call.began)).copied().collect()
    }

    /// Each tenant's accepted calls a second.
    pub(super) fn paces(&self, seconds: Range<u32>) -> BTreeMap<usize, f64> {
        let mut paces = BTreeMap::new();
        for call in self.calls(seconds.clone()).iter().filter(|call| call.is_accepted) {
            *paces.entry(call.tenant).or_default() += 1.0 / seconds.len() as f64;
        }
        paces
    }

    /// When each was requeued.
    pub(super) fn requeues(&self) -> Vec<Instant> {
        self.backlog.rig.stack.stand_in.with(|model, _| {
            let steps = model.executions.iter().flat_map(|execution| &execution.history);
            steps.filter(|(_, step)| matches!(step, Step::Failed { .. })).map(|(at, _)| *at).collect()
        })
    }

    pub(super) fn lease(&self) -> Value {
        self.backlog.rig.item(self.backlog.rig.stack.activity.as_str())
    }

    /// Ticks for this long, and then tells the workers to stop.
    pub(super) async fn run(&self, worker: &Builder, seconds: u32) {
        let rig = &self.backlog.rig;
        let stop = async {
            tokio::time::sleep(secs(seconds)).await;
            rig.stop.signal();
        };
        tokio::join!(self.backlog.tick_until(worker, || rig.elapsed() >= secs(seconds)), stop);
    }
}

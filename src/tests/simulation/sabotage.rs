//! Bugs put in on purpose, to show that the checks notice them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::drain::Host;
use crate::invocation::Plan;
use crate::lease::{Attributes, Table};
use crate::model::{Arn, TaskToken};
use crate::service::{Call, Report, Service, Task};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sabotage {
    /// The usual short poll: a timeout of 5 s around the call.
    DropPolls,
    /// Polls start without a check that a task would get its time.
    BudgetNoTaskTime,
    /// Heartbeats end 20 s into the invocation.
    StopHeartbeats,
    /// A read of the table shows no holder, as if every lease had expired.
    HideHolder,
    /// A successor doesn't learn of its predecessor's tasks.
    HideFinishing,
}

impl Sabotage {
    pub(super) fn apply(self, plan: &mut Plan, invocation: &mut Host) {
        if self == Self::BudgetNoTaskTime {
            plan.served.iter_mut().for_each(|served| Arc::make_mut(&mut served.spec).task_time = Duration::ZERO);
        }
        let hidden =
            [(Self::HideHolder, "holder"), (Self::HideFinishing, "finishing")].into_iter().find(|(it, _)| *it == self);
        if let (Some((_, attribute)), Some(table)) = (hidden, &mut invocation.table) {
            *table = Arc::new(Hiding { attribute, inner: table.clone() });
        }
        invocation.service =
            Arc::new(Saboteur { sabotage: self, inner: invocation.service.clone(), began: Instant::now() });
    }
}

struct Hiding {
    attribute: &'static str,
    inner: Arc<dyn Table>,
}

impl Table for Hiding {
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        Box::pin(async move {
            Ok(self.inner.get(id).await?.into_iter().filter(|(name, _)| name != self.attribute).collect())
        })
    }

    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>> {
        self.inner.update(id, revision, set)
    }

    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        self.inner.count_wake_up(id)
    }
}

struct Saboteur {
    sabotage: Sabotage,
    inner: Arc<dyn Service>,
    began: Instant,
}

impl Service for Saboteur {
    fn poll<'a>(&'a self, activity: &'a Arn, worker: &'a str) -> Call<'a, Option<Task>> {
        let poll = self.inner.poll(activity, worker);
        if self.sabotage != Sabotage::DropPolls {
            return poll;
        }
        Box::pin(async { timeout(Duration::from_secs(5), poll).await.unwrap_or(Ok(None)) })
    }

    fn heartbeat<'a>(&'a self, region: &'a str, token: &'a TaskToken) -> Call<'a, ()> {
        let is_skipped = self.sabotage == Sabotage::StopHeartbeats && self.began.elapsed().as_secs() >= 20;
        if is_skipped { Box::pin(async { Ok(()) }) } else { self.inner.heartbeat(region, token) }
    }

    fn report<'a>(&'a self, region: &'a str, token: &'a TaskToken, report: &'a Report) -> Call<'a, ()> {
        self.inner.report(region, token, report)
    }

    fn start_execution<'a>(&'a self, machine: &'a Arn, name: Option<&'a str>, input: &'a str) -> Call<'a, ()> {
        self.inner.start_execution(machine, name, input)
    }

    fn has_running_execution<'a>(&'a self, machine: &'a Arn) -> Call<'a, bool> {
        self.inner.has_running_execution(machine)
    }
}

//! What lies between a worker and the stand-in: it delays, spoils and records calls.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::lease::{Attributes, Table};
use crate::model::{Arn, Resource, TaskToken};
use crate::service::{
    Call, Executions, MachineDescription, Object, ObjectInfo, Progress, Report, Revision, RunningPage, Service,
    ServiceError, ServiceFault, Store, Task,
};
use crate::stand_in::{StandIn, table_limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Op {
    Poll,
    Heartbeat,
    Success,
    Failure,
    Start,
    List,
    TableRead,
    TableWrite,
    Describe,
    Download,
    Upload,
    TableDelete,
    DescribeMachine,
    ListRunning,
    DescribeOlderMachine,
    StartJob,
    DescribeJob,
    StopJob,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Pass,
    /// The service turns the call away with this code.
    Refuse(&'static str),
    /// The request never arrives, and the caller hears nothing.
    LoseRequest,
    /// The call has its effect, and the caller hears nothing.
    LoseReply,
    /// The call has its effect, and the connection breaks.
    Break,
    /// A poll comes back empty at once.
    Empty,
    /// The call is acknowledged now and has its effect this much later.
    Late(Duration),
    /// The call takes this long to arrive, and arrives even if its caller has left.
    Slow(Duration),
}

pub(super) const THROTTLE: Effect = Effect::Refuse("ThrottlingException");
pub(super) const ERROR_500: Effect = Effect::Refuse("InternalFailure");
pub(super) const DENY: Effect = Effect::Refuse("AccessDeniedException");

#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) op: Op,
    pub(super) effect: Effect,
    pub(super) began: Instant,
    /// When the caller got its reply. A call that it gave up on has none.
    pub(super) replied: Option<Instant>,
    /// When the caller got its reply or gave up.
    pub(super) ended: Option<Instant>,
    /// The error that the caller got.
    pub(super) fault: Option<ServiceFault>,
    /// The activity or machine, for the calls that name one.
    pub(super) resource: Option<Arn>,
    /// The token that was sent, or that a poll brought back.
    pub(super) token: Option<TaskToken>,
    /// The service accepted the call.
    pub(super) landed: bool,
    /// The Tokio task that made it.
    pub(super) caller: Option<tokio::task::Id>,
}

type Script = Box<dyn FnMut(Op) -> Effect + Send>;

pub(super) struct Network {
    stand_in: StandIn,
    round_trip: Duration,
    script: Mutex<Script>,
    /// Each task's input differs from every other's, as when its state puts the time or the count of retries in it.
    pub(super) varies_inputs: AtomicBool,
    records: Mutex<Vec<Record>>,
    /// The size of the largest item that a wake-up has been counted in.
    pub(super) largest_wake_up: AtomicUsize,
}

impl Network {
    pub(super) fn new(stand_in: StandIn, round_trip: Duration) -> Arc<Self> {
        let script: Script = Box::new(|_| Effect::Pass);
        Arc::new(Self {
            stand_in,
            round_trip,
            varies_inputs: AtomicBool::new(false),
            script: Mutex::new(script),
            records: Mutex::default(),
            largest_wake_up: AtomicUsize::new(0),
        })
    }

    pub(super) fn follow(&self, script: impl FnMut(Op) -> Effect + Send + 'static) {
        *self.script.lock().unwrap() = Box::new(script);
    }

    /// Spoils the next `times` calls of `op`.
    pub(super) fn spoil(&self, op: Op, effect: Effect, mut times: usize) {
        let mut script = self.script.lock().unwrap();
        let mut earlier = std::mem::replace(&mut *script, Box::new(|_| Effect::Pass));
        *script = Box::new(move |called| match earlier(called) {
            Effect::Pass if called == op && times > 0 => {
                times -= 1;
                effect
            }
            other => other,
        });
    }

    pub(super) fn records(&self) -> Vec<Record> {
        self.records.lock().unwrap().clone()
    }

    pub(super) fn calls(&self, op: Op) -> Vec<Record> {
        self.records().into_iter().filter(|record| record.op == op).collect()
    }

    fn carry<'a, T: Reply>(&'a self, op: Op, about: About<'_>, call: Call<'static, T>) -> Call<'a, T> {
        let (resource, token) = match about {
            About::Resource(arn) => (Some(arn.clone()), None),
            About::Other => (None, None),
            About::Task(token) => (None, Some(token.clone())),
        };
        Box::pin(async move {
            let effect = self.script.lock().unwrap()(op);
            let index = {
                let mut records = self.records.lock().unwrap();
                records.push(Record {
                    op,
                    effect,
                    began: Instant::now(),
                    replied: None,
                    ended: None,
                    fault: None,
                    resource,
                    token,
                    landed: false,
                    caller: tokio::task::try_id(),
                });
                records.len() - 1
            };
            let _ending = OnDrop(|| self.records.lock().unwrap()[index].ended = Some(Instant::now()));
            self.travel().await;
            let reply = match effect {
                Effect::Refuse(code) => {
                    Err(ServiceError::refused(if effect == ERROR_500 { 500 } else { 400 }, code, ""))
                }
                Effect::LoseRequest => std::future::pending().await,
                Effect::Empty => Ok(T::default()),
                Effect::Late(delay) => {
                    tokio::spawn(async move { drop((sleep(delay).await, call.await)) });
                    Ok(T::default())
                }
                Effect::Slow(delay) => tokio::spawn(async move { (sleep(delay).await, call.await).1 }).await.unwrap(),
                Effect::Pass | Effect::LoseReply | Effect::Break => call.await,
            };
            self.records.lock().unwrap()[index].landed = reply.is_ok();
            self.travel().await;
            let reply = match effect {
                Effect::LoseReply => std::future::pending().await,
                Effect::Break => Err(ServiceError::no_reply("connection reset".to_owned())),
                _ => reply,
            };
            let record = &mut self.records.lock().unwrap()[index];
            record.replied = Some(Instant::now());
            record.fault = reply.as_ref().err().map(|error| error.fault);
            record.token = record.token.take().or_else(|| reply.as_ref().ok()?.token());
            reply
        })
    }

    async fn travel(&self) {
        if !self.round_trip.is_zero() {
            sleep(self.round_trip / 2).await;
        }
    }
}

enum About<'a> {
    Resource(&'a Arn),
    Task(&'a TaskToken),
    Other,
}

pub(super) struct OnDrop<F: FnMut()>(pub(super) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

trait Reply: Default + Send + 'static {
    fn token(&self) -> Option<TaskToken> {
        None
    }
}

impl Reply for () {}

impl Reply for bool {}

impl Reply for Progress {}

impl Reply for Option<Duration> {}

impl Reply for Vec<u8> {}

impl Reply for Attributes {}

impl Reply for Option<Attributes> {}

impl Reply for Option<Task> {
    fn token(&self) -> Option<TaskToken> {
        self.as_ref().map(|task| task.token.clone())
    }
}

impl Service for Network {
    fn poll<'a>(&'a self, activity: &'a Arn, worker: &'a str) -> Call<'a, Option<Task>> {
        let (service, own, worker) = (self.stand_in.clone(), activity.clone(), worker.to_owned());
        let varies_inputs = self.varies_inputs.load(Ordering::Relaxed);
        let polling = async move {
            let mut task = service.poll(&own, &worker).await?;
            if let Some(task) = task.as_mut().filter(|task| varies_inputs && task.input.contains("number")) {
                task.input = task.input.replacen('{', &format!(r#"{{"try":{},"#, fastrand::u64(..)), 1);
            }
            Ok(task)
        };
        self.carry(Op::Poll, About::Resource(activity), Box::pin(polling))
    }

    fn heartbeat<'a>(&'a self, _: &'a str, token: &'a TaskToken) -> Call<'a, ()> {
        let (service, own) = (self.stand_in.clone(), token.clone());
        self.carry(Op::Heartbeat, About::Task(token), Box::pin(async move { service.heartbeat("", &own).await }))
    }

    fn report<'a>(&'a self, _: &'a str, token: &'a TaskToken, report: &'a Report) -> Call<'a, ()> {
        let op = if matches!(report, Report::Success { .. }) { Op::Success } else { Op::Failure };
        let (service, own, report) = (self.stand_in.clone(), token.clone(), report.clone());
        self.carry(op, About::Task(token), Box::pin(async move { service.report("", &own, &report).await }))
    }

    fn start_execution<'a>(&'a self, machine: &'a Arn, name: Option<&'a str>, input: &'a str) -> Call<'a, ()> {
        let (service, own) = (self.stand_in.clone(), machine.clone());
        let (name, input) = (name.map(str::to_owned), input.to_owned());
        let call = async move { service.start_execution(&own, name.as_deref(), &input).await };
        self.carry(Op::Start, About::Resource(machine), Box::pin(call))
    }

    fn has_running_execution<'a>(&'a self, machine: &'a Arn) -> Call<'a, bool> {
        let (service, own) = (self.stand_in.clone(), machine.clone());
        self.carry(
            Op::List,
            About::Resource(machine),
            Box::pin(async move { service.has_running_execution(&own).await }),
        )
    }
}

impl Network {
    fn carry_to_table<'a, T: Reply>(&'a self, op: Op, id: &str, call: Call<'static, T>) -> Call<'a, T> {
        // A named limit's item has no ARN.
        let activity = Arn::parse(id, Resource::Activity);
        self.carry(op, activity.as_ref().map_or(About::Other, About::Resource), call)
    }
}

impl Table for Network {
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        let (table, own) = (self.stand_in.clone(), id.to_owned());
        self.carry_to_table(Op::TableRead, id, Box::pin(async move { Table::get(&table, &own).await }))
    }

    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>> {
        let (table, own) = (self.stand_in.clone(), id.to_owned());
        self.carry_to_table(Op::TableWrite, id, Box::pin(async move { table.update(&own, revision, set).await }))
    }

    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        let (table, own) = (self.stand_in.clone(), id.to_owned());
        let counting =
            self.carry_to_table(Op::TableWrite, id, Box::pin(async move { table.count_wake_up(&own).await }));
        Box::pin(async move {
            let item = counting.await?;
            self.largest_wake_up.fetch_max(table_limits::item_size(&item), Ordering::Relaxed);
            Ok(item)
        })
    }

    fn delete<'a>(&'a self, id: &'a str) -> Call<'a, ()> {
        let (table, own) = (self.stand_in.clone(), id.to_owned());
        self.carry_to_table(Op::TableDelete, id, Box::pin(async move { table.delete(&own).await }))
    }
}

impl Executions for Network {
    fn describe_machine<'a>(&'a self, machine: &'a Arn) -> Call<'a, MachineDescription> {
        Box::pin(async move {
            self.carry(Op::DescribeMachine, About::Resource(machine), Box::pin(async { Ok(()) })).await?;
            self.stand_in.describe_machine(machine).await
        })
    }

    fn start<'a>(&'a self, machine: &'a Arn, name: &'a str, input: &'a str) -> Call<'a, ()> {
        let (service, own, name, input) = (self.stand_in.clone(), machine.clone(), name.to_owned(), input.to_owned());
        let call = async move { service.start(&own, &name, &input).await };
        self.carry(Op::StartJob, About::Resource(machine), Box::pin(call))
    }

    fn describe<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, Progress> {
        let (service, own, name) = (self.stand_in.clone(), machine.clone(), name.to_owned());
        self.carry(
            Op::DescribeJob,
            About::Resource(machine),
            Box::pin(async move { service.describe(&own, &name).await }),
        )
    }

    fn stop<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, ()> {
        let (service, own, name) = (self.stand_in.clone(), machine.clone(), name.to_owned());
        self.carry(Op::StopJob, About::Resource(machine), Box::pin(async move { service.stop(&own, &name).await }))
    }

    fn time_since_last_run<'a>(&'a self, machine: &'a Arn) -> Call<'a, Option<Duration>> {
        let (service, own) = (self.stand_in.clone(), machine.clone());
        self.carry(Op::List, About::Resource(machine), Box::pin(async move { service.time_since_last_run(&own).await }))
    }

    fn running<'a>(&'a self, machine: &'a Arn, page: Option<&'a str>) -> Call<'a, RunningPage> {
        Box::pin(async move {
            self.carry(Op::ListRunning, About::Resource(machine), Box::pin(async { Ok(()) })).await?;
            self.stand_in.running(machine, page).await
        })
    }

    fn definition_of<'a>(&'a self, region: &'a str, execution: &'a str) -> Call<'a, Revision> {
        Box::pin(async move {
            self.carry(Op::DescribeOlderMachine, About::Other, Box::pin(async { Ok(()) })).await?;
            self.stand_in.definition_of(region, execution).await
        })
    }
}

impl Store for Network {
    fn head<'a>(&'a self, object: Object<'a>) -> Call<'a, ObjectInfo> {
        Box::pin(async move {
            self.carry(Op::Describe, About::Other, Box::pin(async { Ok(()) })).await?;
            self.stand_in.head(object).await
        })
    }

    fn get<'a>(&'a self, object: Object<'a>, max_bytes: usize) -> Call<'a, Vec<u8>> {
        Box::pin(async move {
            let found = Store::get(&self.stand_in, object, max_bytes).await;
            self.carry(Op::Download, About::Other, Box::pin(async { found })).await
        })
    }

    fn put<'a>(&'a self, object: Object<'a>, json: bytes::Bytes) -> Call<'a, ()> {
        Box::pin(async move {
            self.carry(Op::Upload, About::Other, Box::pin(async { Ok(()) })).await?;
            self.stand_in.put(object, json).await
        })
    }
}

//! Runs the program's worker against the stand-in, with some tasks queued, for `demo` and `invoke --local`.

use std::path::Path;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::error::CliResult;
use super::files;
use super::local::{Stack, without_deployment};
use super::output::{one_line, print_error};
use super::progress::{Progress, REDRAW_INTERVAL};
use crate::config::{ActivitySpec, settings};
use crate::model::states::items;
use crate::model::{Error, Stopped, Summary, cut};
use crate::stand_in::execution::{Ending, Execution, Stage};
use crate::stand_in::http::Server;
use crate::stand_in::model::Model;
use crate::stand_in::plain_state;
use crate::worker::{Activity, Builder, Worker};

/// How long each job of a state machine takes in the stand-in.
pub(super) const JOB_SECONDS: u32 = 1;
/// The file that `init` writes.
const PROJECTS_TASKS: &str = "tasks.jsonl";
const SHOWN_INPUT_BYTES: usize = 100;
/// Most runs are over by then.
const QUIET_TIME: Duration = Duration::from_secs(1);

pub(super) struct LocalRun {
    pub(super) worker: Worker,
    /// Whether the tasks' handler is a state machine.
    pub(super) starts_jobs: bool,
    stack: Stack,
    /// One for each task, as an index into the stand-in's executions.
    executions: Vec<usize>,
    began: Instant,
    _server: Server,
}

impl LocalRun {
    /// Queues some tasks on this activity, or else on the first. They come from this file, or else from the project's,
    /// or else they are the samples.
    pub(super) async fn new(builder: Builder, tasks: Option<&Path>, activity: Option<&str>) -> CliResult<Self> {
        let in_project = Path::new(PROJECTS_TASKS);
        let file = tasks.or_else(|| (in_project.exists() || !builder.has_echo).then_some(in_project));
        let tasks = match file {
            Some(path) => files::tasks(path)?,
            None => files::parse_tasks(include_str!("../../events/tasks.jsonl"))?,
        };
        if builder.is_set(settings::ACTIVITIES) {
            print_error(format_args!("{} is ignored here, with any handler that it names.", settings::ACTIVITIES));
        }
        let mut builder = without_deployment(builder)?.set(settings::ECHO, true);
        // With the defaults, a reader would wait five seconds for the end and see no heartbeat.
        builder = builder.or_set(settings::POLL_SECONDS, 0.3).or_set(settings::HEARTBEAT_SECONDS, 0.5);
        let mut stacks = Stack::for_each(&builder, plain_state)?;
        let specs = builder.config().0.activities;
        let chosen = choose(&specs, activity)?;
        // Otherwise someone who forgot a setting would see every task succeed, and think that their handler works.
        if file.is_some() && builder.has_echo && specs[chosen].program.is_none() {
            print_error(format_args!(
                "warning: no handler is set, so the echo handler answers. To run yours, set {} or {}.",
                settings::RUNTIME,
                settings::COMMAND
            ));
        }
        let stand_in = stacks[chosen].stand_in.clone();
        for spec in &specs {
            if let Some(machine) = &spec.job_machine {
                stand_in.add_job_machine(machine, JOB_SECONDS)?;
                print_error(format_args!("Here, each job of {} takes a second and returns its input.", machine.name()));
            }
            // No state machine is watched here, so the worker can't see that these have the rules for requeue.
            if spec.groups.is_some() {
                builder = builder.activity(Activity::new(spec.arn.as_str()).requeue(true));
            }
        }
        // Jobs need a table, and so does any limit in Lambda.
        if specs.iter().any(ActivitySpec::has_jobs) || (builder.has_lambdas_limits && cfg!(feature = "dynamodb")) {
            builder = builder.or_set(settings::TABLE, "local");
        }
        let server = Server::start(stand_in, 0, Duration::ZERO).await?;
        let worker = connect(builder, &stacks, &server).build()?;
        for warning in &worker.config().warnings {
            print_error(format_args!("warning: {warning}"));
        }
        let stack = stacks.swap_remove(chosen);
        let executions = tasks.into_iter().map(|input| stack.start(input.into())).collect::<Result<_, _>>()?;
        let starts_jobs = specs[chosen].job_machine.is_some();
        Ok(Self { worker, starts_jobs, stack, executions, began: Instant::now(), _server: server })
    }

    pub(super) fn introduction(&self) -> String {
        format!("Queued {} in a stand-in for Step Functions. The worker starts now.\n", tasks(self.executions.len()))
    }

    pub(super) fn unanswered_tasks(&self) -> usize {
        let is_unanswered = |execution: &Execution| matches!(execution.stage, Stage::Queued | Stage::Started { .. });
        let count = |model: &Model| self.executions.iter().filter(|id| is_unanswered(&model.executions[**id])).count();
        self.stack.stand_in.with(|model, _| count(model))
    }

    /// Shows how many tasks have been answered, for as long as `run` takes.
    pub(super) async fn with_progress<T>(&self, run: impl Future<Output = T>) -> T {
        let show = async {
            sleep(QUIET_TIME).await;
            let progress = Progress::counting("Tasks done", self.executions.len());
            loop {
                progress.set(self.executions.len() - self.unanswered_tasks());
                sleep(REDRAW_INTERVAL).await;
            }
        };
        tokio::select! {
            result = run => result,
            never = show => never,
        }
    }

    /// What became of each task, and then of all. `stopped` is why the last invocation ended.
    pub(super) fn report(&self, stopped: Stopped) -> String {
        let seconds = self.began.elapsed().as_secs_f64();
        let mut report = String::new();
        let mut verdicts = Vec::new();
        self.stack.stand_in.with(|model, _| {
            for (id, number) in self.executions.iter().zip(1..) {
                let execution = &model.executions[*id];
                let (verdict, result) = judge(execution);
                report += &show(number, execution, verdict, &result);
                verdicts.push(verdict);
            }
        });
        let mut counts = Vec::new();
        for verdict in Verdict::ALL {
            let count = verdicts.iter().filter(|it| **it == verdict).count();
            if count > 0 {
                counts.push(format!("{count} {}", verdict.label()));
            }
        }
        let (all, counts, reason) = (tasks(verdicts.len()), counts.join(", "), reason(stopped));
        format!("{report}\n{all} in {seconds:.1} s: {counts}.\nThe worker stopped because {reason}.")
    }
}

pub(super) fn stop_reason(result: &Result<Summary, Error>) -> Stopped {
    result.as_ref().map_or(Stopped::Error, |summary| summary.stopped)
}

/// Points a worker at the stand-in.
pub(super) fn connect(builder: Builder, stacks: &[Stack], server: &Server) -> Builder {
    let activities = stacks.iter().map(|it| Activity::new(it.activity.as_str()).release_arn(it.release.as_str()));
    activities.fold(builder, Builder::activity).metrics_namespace("off").sdk_config(server.sdk_config())
}

fn choose(activities: &[ActivitySpec], name: Option<&str>) -> Result<usize, String> {
    let Some(name) = name.map(str::trim) else { return Ok(0) };
    let names = Vec::from_iter(activities.iter().map(|spec| spec.name.as_str())).join(", ");
    let found = activities.iter().position(|spec| spec.is_called(name));
    found.ok_or_else(|| format!("the worker has no activity {name:?}. It has {names}"))
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Succeeded,
    Failed,
    Open,
    Requeued,
    NotRun,
}

impl Verdict {
    const ALL: [Self; 5] = [Self::Succeeded, Self::Failed, Self::Open, Self::Requeued, Self::NotRun];

    fn label(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Open => "open",
            Self::Requeued => "requeued",
            Self::NotRun => "not run",
        }
    }
}

/// The verdict, with the task's output, its error or an explanation.
fn judge(execution: &Execution) -> (Verdict, String) {
    match (execution.ending(), &execution.stage) {
        (Some(Ending::Succeeded { output }), _) => (Verdict::Succeeded, one_line(output)),
        (Some(Ending::Failed { error, cause }), _) => (Verdict::Failed, describe_failure(error, cause)),
        (_, Stage::Started { .. }) => (Verdict::Open, "its job is still running, or it was deferred".to_owned()),
        (_, Stage::AwaitingRetry) => (Verdict::Requeued, "its state's Retry rule will queue it again".to_owned()),
        _ => (Verdict::NotRun, "it is still in the queue".to_owned()),
    }
}

/// A runtime client's cause is JSON with a message and a stack trace. Each line of the trace gets a line of its own.
fn describe_failure(error: &str, cause: &str) -> String {
    let thrown: serde_json::Value = serde_json::from_str(cause).unwrap_or_default();
    let Some(message) = thrown["errorMessage"].as_str() else { return one_line(&format!("{error}: {cause}")) };
    // Python's client has the first name for it, and Node's the second.
    let frames = items(&thrown["stackTrace"]).chain(items(&thrown["trace"])).filter_map(|frame| frame.as_str());
    let trace = frames.flat_map(str::lines).map(|line| format!("\n{:18}{}", "", one_line(line)));
    one_line(&format!("{error}: {message}")) + &String::from_iter(trace)
}

fn show(number: usize, execution: &Execution, verdict: Verdict, result: &str) -> String {
    let input = cut(&execution.input, SHOWN_INPUT_BYTES);
    let more = if input.len() < execution.input.len() { "…" } else { "" };
    let heartbeats = match execution.heartbeats {
        0 => String::new(),
        count => format!("  (heartbeats: {count})"),
    };
    format!("{number:>3}  {:<9}  {}{more}{heartbeats}\n{:>15} {result}\n", verdict.label(), one_line(input), "->")
}

fn tasks(count: usize) -> String {
    if count == 1 { "1 task".to_owned() } else { format!("{count} tasks") }
}

/// Completes "The worker stopped because".
fn reason(stopped: Stopped) -> &'static str {
    match stopped {
        Stopped::Idle => "the queue was empty",
        Stopped::Budget => "the invocation had no time to take another task",
        Stopped::MaxTasks => "it had taken as many tasks as the event's max_tasks allows",
        Stopped::Shutdown => "it was told to",
        Stopped::NothingRunning => "no watched state machine was running",
        Stopped::AlreadyAwake => "the event called for no poll",
        Stopped::Error => "of the error below",
        Stopped::Paused => "failures or throttles had paused the queue",
        Stopped::JobsRunning => "running jobs had used up its concurrency",
    }
}

//! `WORKER_COMMAND`: any program as a handler.

mod output;
mod verdict;

use std::future::{Future, pending};
use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Once};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::{Mutex, MutexGuard};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::process::{Ceiling, Groups, Program, Slots, new_folder, no_folder, remove_leftovers, require_folders};
use crate::config::ActivitySpec;
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, Scope, Starting};
use crate::model::{Changes, Error, ErrorKind};
use crate::telemetry::inside_lambda;
use output::{Stderr, Stdout};

/// How long a command's children may go on writing after it has exited with a whole answer.
const LINGER: Duration = Duration::from_millis(500);

/// The error says what is wrong with the setting, and the fix.
pub(super) fn handler(command_line: &str, spec: &ActivitySpec, changes: Changes) -> Result<Arc<dyn Handler>, String> {
    let program = Program::find(command_line)?;
    if inside_lambda() {
        remove_leftovers();
    }
    require_folders()?;
    let groups = Groups::new();
    let slots = Slots::new(&spec.name, Ceiling::Concurrency(spec.concurrency), groups.clone(), changes);
    let launcher = Launcher {
        program,
        groups,
        slots,
        fault: Mutex::default(),
        announced: Once::new(),
        warned_of_silence: Once::new(),
    };
    Ok(Arc::new(Commands(Arc::new(launcher))))
}

struct Commands(Arc<Launcher>);

struct Launcher {
    program: Program,
    groups: Arc<Groups>,
    slots: Arc<Slots>,
    /// Why no task can get a folder.
    fault: Mutex<Option<String>>,
    announced: Once,
    warned_of_silence: Once,
}

impl Handler for Commands {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let launcher = self.0.clone();
        Box::pin(async move { launcher.run(input, context).await })
    }

    fn start(&self, scope: &Arc<Scope>) -> Option<Starting> {
        let path = &self.0.program.path;
        self.0.announced.call_once(|| info!(activity = scope.spec.name, ?path, "running this program for each task"));
        let mut fault = self.0.fault();
        *fault = fault.take().and_then(|_| require_folders().err());
        None
    }

    fn has_room(&self, claimed: usize) -> bool {
        claimed < self.0.slots.limit_for(claimed)
    }

    fn error(&self) -> Option<Error> {
        let fault = self.0.fault().clone()?;
        Some(Error::new(ErrorKind::HandlerUnavailable, fault).passing())
    }

    fn shut_down(&self) {
        self.0.groups.shut_down();
    }
}

impl Launcher {
    fn fault(&self) -> MutexGuard<'_, Option<String>> {
        self.fault.lock()
    }

    async fn run(&self, input: String, context: Context) -> Answer {
        let _slot = self.slots.occupy();
        let folder = new_folder().map_err(|error| Failure::retryable(self.fault().insert(no_folder(&error))))?;
        let mut command = command(&self.program, &context);
        command.env("TASK_DIR", folder.path());
        if std::env::var_os("TMPDIR").is_none_or(|set| set.is_empty())
            && !context.scope().spec.environment.contains_key("TMPDIR")
        {
            command.env("TMPDIR", folder.path());
        }
        // However this future ends, dropping `group` leaves no process and no folder.
        let started = self.groups.start(command, Some(folder));
        let (child, group) = started.map_err(|error| verdict::not_started(&self.program.path, &error))?;
        let (mut stdout, mut stderr) = (Stdout::new(context.scope().spec.clone()), Stderr::new(group.id()));
        let status = {
            let task_time = context.scope().spec.task_time;
            let mut conversation = pin!(converse(child, input, &mut stdout, &mut stderr, task_time));
            // The conversation is only borrowed.
            tokio::select! {
                biased;
                // The worker drops this future when the time for cleaning up is over.
                () = context.cancelled() => tokio::join!(biased; group.terminate(), conversation).1,
                status = &mut conversation => status,
            }
        };
        if !stdout.has_ended {
            group.interrupt();
        }
        if stdout.is_blank() && stdout.has_ended && status.as_ref().is_ok_and(ExitStatus::success) {
            self.warned_of_silence.call_once(|| {
                warn!("the command printed nothing, so its task succeeds with {{}}. If its file only defines a Lambda handler, run that with WORKER_RUNTIME");
            });
        }
        let last_lines = stderr.finish();
        status
            .and_then(|status| verdict::of(status, stdout, &last_lines))
            .map_err(|failure| failure.with_stderr(&last_lines))
    }
}

fn command(program: &Program, context: &Context) -> Command {
    let mut command = Command::new(&program.path);
    command.args(&program.arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.envs(&context.scope().spec.environment);
    command.env("TASK_ACTIVITY_ARN", context.activity_arn()).env("TASK_TOKEN", context.token().as_str());
    if let Some(trace) = context.trace() {
        command.env("TRACEPARENT", trace.traceparent()).env("_X_AMZN_TRACE_ID", trace.xray_header());
    }
    match context.time_left().and_then(|left| (SystemTime::now() + left).duration_since(UNIX_EPOCH).ok()) {
        Some(deadline) => command.env("TASK_DEADLINE_MS", deadline.as_millis().to_string()),
        None => command.env_remove("TASK_DEADLINE_MS"),
    };
    command
}

/// Feeds the command and reads it at once, so that no full pipe can stall either side.
async fn converse(
    mut child: Child,
    input: String,
    out: &mut Stdout,
    err: &mut Stderr,
    task_time: Duration,
) -> Result<ExitStatus, Failure> {
    let (Some(mut stdin), Some(mut stdout), Some(mut stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three are piped")
    };
    let feeding = async move {
        // A command need not read its input.
        let _ = stdin.write_all(input.as_bytes()).await;
        drop((stdin, input));
        pending().await
    };
    // What has been read is kept outside the futures that read, so those are safe to drop. So is
    // input that is unread when the command exits.
    let status = tokio::select! {
        biased;
        Err(failure) = read(out.read(&mut stdout), err.read(&mut stderr)) => return Err(failure),
        status = child.wait() => status?,
        never = feeding => never,
    };
    // A child may hold the pipes open: one that passes the output on, like `jq`, or one that was left behind.
    let give_up = Instant::now() + task_time;
    loop {
        match timeout(LINGER, read(out.read(&mut stdout), err.read(&mut stderr))).await {
            Ok(read) => return read.and(Ok(status)),
            Err(_) if out.is_whole() || !verdict::reads_output(status) || Instant::now() >= give_up => {
                return Ok(status);
            }
            Err(_) => {}
        }
    }
}

async fn read(
    out: impl Future<Output = Result<(), Failure>>,
    err: impl Future<Output = Result<(), Failure>>,
) -> Result<(), Failure> {
    tokio::try_join!(biased; out, err).map(drop)
}

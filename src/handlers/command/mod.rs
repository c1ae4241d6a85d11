//! `WORKER_COMMAND`: any program as a handler.

mod group;
mod output;
mod program;
mod verdict;

use std::future::{Future, pending};
use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use crate::handler::{Answer, BoxFuture, Context, Failure, Handler};
use group::Group;
use output::{Stderr, Stdout};
use program::Program;

/// How long a command's children may go on writing after it has exited, as `tee` does.
const LINGER: Duration = Duration::from_millis(500);

/// The error says what is wrong with the setting, and the fix.
pub(crate) fn handler(command_line: &str) -> Result<Arc<dyn Handler>, String> {
    Ok(Arc::new(Runner(Arc::new(Program::find(command_line)?))))
}

struct Runner(Arc<Program>);

impl Handler for Runner {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        Box::pin(run(self.0.clone(), input, context))
    }

    fn shut_down(&self) {
        group::kill_all();
    }
}

async fn run(program: Arc<Program>, input: String, context: Context) -> Answer {
    // However this future ends, dropping `group` leaves no process and no folder.
    let started = Group::start(command(&program, &context));
    let (child, group) = started.map_err(|error| verdict::not_started(&program.path, &error))?;
    let (mut stdout, mut stderr) = (Stdout::default(), Stderr::new(group.id()));
    let status = {
        let mut conversation = pin!(converse(child, input, &mut stdout, &mut stderr));
        // The conversation is only borrowed.
        tokio::select! {
            biased;
            () = context.cancelled() => {
                group.terminate();
                // The worker drops this future when the time for cleaning up is over.
                let (status, ()) = tokio::join!(conversation, group.gone());
                status
            }
            status = &mut conversation => status,
        }
    };
    verdict::of(status?, stdout, &stderr.finish())
}

fn command(program: &Program, context: &Context) -> Command {
    let mut command = Command::new(&program.path);
    command.args(&program.arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("TASK_ACTIVITY_ARN", context.activity_arn()).env("TASK_TOKEN", context.token().as_str());
    match context.time_left().and_then(|left| (SystemTime::now() + left).duration_since(UNIX_EPOCH).ok()) {
        Some(deadline) => command.env("TASK_DEADLINE_MS", deadline.as_millis().to_string()),
        None => command.env_remove("TASK_DEADLINE_MS"),
    };
    command
}

/// Feeds the command and reads it at once, so that no full pipe can stall either side.
async fn converse(mut child: Child, input: String, out: &mut Stdout, err: &mut Stderr) -> Result<ExitStatus, Failure> {
    let (Some(mut stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three are piped")
    };
    let feeding = async move {
        // A command need not read its input.
        let _ = stdin.write_all(input.as_bytes()).await;
        drop((stdin, input));
        pending::<()>().await;
    };
    let exit = async {
        // Input that is unread when the command exits is of no use, and waiting is safe to drop.
        tokio::select! {
            biased;
            status = child.wait() => status.map_err(Failure::from),
            () = feeding => unreachable!("feeding never returns"),
        }
    };
    read_until_exit(async { tokio::try_join!(biased; out.read(stdout), err.read(stderr)).map(drop) }, exit).await
}

/// A child that the command leaves behind may hold its pipes open for ever.
async fn read_until_exit(
    reading: impl Future<Output = Result<(), Failure>>,
    exit: impl Future<Output = Result<ExitStatus, Failure>>,
) -> Result<ExitStatus, Failure> {
    let (mut reading, mut exit) = (pin!(reading), pin!(exit));
    // Both are only borrowed.
    let status = tokio::select! {
        biased;
        read = &mut reading => return read.and(Ok(exit))?.await,
        status = &mut exit => status?,
    };
    // What has been read is kept outside `reading`.
    tokio::select! {
        biased;
        read = reading => read?,
        () = sleep(LINGER) => {}
    }
    Ok(status)
}

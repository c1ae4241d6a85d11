//! One runtime client, from its start through its invocations.

use std::collections::VecDeque;
use std::future::ready;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hyper::Response;
use serde_json::json;
use tokio::process::{Child, ChildStderr, ChildStdout};
use tokio::sync::oneshot;
use tracing::{Span, error_span, warn};

use super::api::{Api, Call, Posted};
use super::environment;
use super::output::{Lines, forward};
use crate::builtin::lambda;
use crate::builtin::process::{Group, Groups, Growth, Program, Slots, answer_too_large};
use crate::config::ActivitySpec;
use crate::handler::{Answer, Context, Failure};
use crate::model::{Fields, cut};

/// What a handler is told when the worker has no deadline: Lambda's longest timeout.
const ASSUMED_TIME_LEFT: Duration = Duration::from_secs(900);
/// Between posting a result and asking for the next invocation.
const NEXT_TIMEOUT: Duration = Duration::from_secs(10);
const LOCAL_FUNCTION_ARN: &str = "arn:aws:lambda:us-east-1:000000000000:function:local";
const KEPT_LINES: usize = 10;
/// More than a full pipe holds, and a bound on a process that never stops printing.
const MAX_LINES_AT_ONCE: usize = 70_000;

/// What all the processes of one pool have in common.
pub(super) struct Shared {
    pub(super) program: Program,
    pub(super) spec: ActivitySpec,
    pub(super) groups: Arc<Groups>,
    pub(super) slots: Arc<Slots>,
}

pub(super) struct Job {
    pub(super) input: String,
    pub(super) context: Context,
    pub(super) span: Span,
    /// Its receiver is dropped when the task is cancelled.
    pub(super) answer: oneshot::Sender<Answer>,
}

pub(super) struct Process {
    shared: Arc<Shared>,
    child: Child,
    api: Api,
    stdout: Lines<ChildStdout>,
    stderr: Lines<ChildStderr>,
    /// Its open request for an invocation.
    next: Option<oneshot::Sender<Response<String>>>,
    /// The task that its lines belong to, or else the activity.
    span: Span,
    idle_span: Span,
    last_lines: VecDeque<String>,
    growth: Growth,
    _group: Group,
}

enum Event {
    Called(Call),
    /// How, in words.
    Exited(String),
}

impl Process {
    /// Returns once the process asks for its first invocation. The error says what it did instead.
    pub(super) async fn start(shared: &Arc<Shared>) -> Result<Self, String> {
        let cannot_start = |error| format!("could not be started: {error}");
        let api = Api::start(shared.spec.max_output_bytes()).await.map_err(cannot_start)?;
        let (command, folder) = environment::command(&shared.program, &shared.spec, api.address);
        let (mut child, group) = shared.groups.start(command, folder).map_err(cannot_start)?;
        // It never ends by itself.
        group.interrupt();
        let span = error_span!(parent: None, "task", activity = shared.spec.name);
        let (stdout, stderr) = (Lines::new(child.stdout.take()), Lines::new(child.stderr.take()));
        let idle_span = span.clone();
        let mut process = Self {
            shared: shared.clone(),
            child,
            api,
            stdout,
            stderr,
            next: None,
            span,
            idle_span,
            last_lines: VecDeque::new(),
            growth: Growth::of(group.id()),
            _group: group,
        };
        process.until_next().await.map(|()| process)
    }

    async fn until_next(&mut self) -> Result<(), String> {
        while self.next.is_none() {
            match self.event().await {
                Event::Called(Call::Next(next)) => self.next = Some(next),
                Event::Called(Call::InitError(body)) => {
                    let body = String::from_utf8_lossy(&body);
                    let fields = Fields::of(&body);
                    let [name, message] =
                        ["errorType", "errorMessage"].map(|name| fields.text(name).unwrap_or_default());
                    return Err(format!("failed to initialize: {name}: {}", cut(&message, 2_000)));
                }
                Event::Called(Call::Posted { .. }) => {}
                Event::Exited(status) => {
                    let printed = Vec::from(std::mem::take(&mut self.last_lines)).join("\n");
                    return Err(format!(
                        "ended ({status}) before it asked for an invocation; is it a Lambda runtime client? It printed {printed:?}"
                    ));
                }
            }
        }
        Ok(())
    }

    /// For the time between two jobs. It is safe to drop.
    pub(super) async fn until_dead(&mut self) {
        loop {
            match self.event().await {
                Event::Called(Call::Next(next)) => self.next = Some(next),
                Event::Called(_) => {}
                Event::Exited(_) if self.shared.groups.are_shut_down() => return,
                Event::Exited(status) => {
                    return self.span.in_scope(|| warn!(status, "a runtime process ended between two tasks"));
                }
            }
        }
    }

    /// Runs one job, and says whether the process can take another.
    pub(super) async fn run(&mut self, Job { input, context, span, mut answer }: Job) -> bool {
        let request_id = request_id();
        self.span = span;
        // If the process has just died, its exit says so.
        self.next.take().map(|next| next.send(invocation(&request_id, input, &context)));
        let (result, is_usable) = loop {
            // Both only wait. Cancelling kills the process, which is what the caller does on `false`.
            let event = tokio::select! {
                biased;
                () = answer.closed() => return false,
                event = self.event() => event,
            };
            break match event {
                Event::Called(Call::Posted { request_id: id, result }) if id == request_id => match result {
                    Posted::Output(payload) => (lambda::returned(payload, &context), true),
                    Posted::Error(body) => (Err(lambda::thrown(&body)), true),
                    Posted::TooLarge { bytes } => (Err(answer_too_large(bytes, &self.shared.spec)), false),
                },
                Event::Called(Call::Posted { .. } | Call::InitError(_)) => continue,
                Event::Called(Call::Next(_)) => {
                    (Err(exit_error("asked for the next invocation without answering")), false)
                }
                Event::Exited(status) => (Err(exit_error(&format!("ended ({status})"))), false),
            };
        };
        self.span = self.idle_span.clone();
        // The task may have been cancelled meanwhile.
        let _ = answer.send(result);
        // Even one that is to be replaced may finish what it does after an answer, such as flushing telemetry.
        if !is_usable || !matches!(tokio::time::timeout(NEXT_TIMEOUT, self.until_next()).await, Ok(Ok(()))) {
            return false;
        }
        let excess = self.growth.excess(&self.shared.slots);
        if let Some(excess) = &excess {
            self.span.in_scope(|| warn!("a runtime process is replaced: {excess}"));
        }
        excess.is_none()
    }

    /// Forwards lines until something happens, and then those that were printed before it.
    async fn event(&mut self) -> Event {
        let event = loop {
            // Every branch is safe to drop. Lines come last, so that a flood of them hides nothing.
            let line = tokio::select! {
                biased;
                Some(call) = self.api.calls.recv() => break Event::Called(call),
                status = self.child.wait() => break Event::Exited(status.map_or_else(|it| it.to_string(), |it| it.to_string())),
                line = self.stderr.next() => line,
                line = self.stdout.next() => line,
            };
            self.forward(line);
        };
        // Unconstrained, or Tokio's fairness would make a pipe with lines in it look empty.
        tokio::task::unconstrained(self.forward_waiting_lines()).await;
        event
    }

    async fn forward_waiting_lines(&mut self) {
        for _ in 0..MAX_LINES_AT_ONCE {
            let line = tokio::select! {
                biased;
                line = self.stderr.next() => line,
                line = self.stdout.next() => line,
                () = ready(()) => return,
            };
            self.forward(line);
        }
    }

    fn forward(&mut self, line: String) {
        self.span.in_scope(|| forward(&line));
        self.last_lines.extend(Some(cut(&line, 500).to_owned()).filter(|line| !line.is_empty()));
        if self.last_lines.len() > KEPT_LINES {
            self.last_lines.pop_front();
        }
    }
}

/// Shaped like Lambda's. It need only be unique.
fn request_id() -> String {
    let hex = format!("{:016x}{:016x}", RandomState::new().hash_one(0), RandomState::new().hash_one(1));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

fn invocation(request_id: &str, input: String, context: &Context) -> Response<String> {
    let deadline = SystemTime::now() + context.time_left().unwrap_or(ASSUMED_TIME_LEFT);
    let own = context.scope().invocation.as_ref();
    let function_arn = own.map_or(LOCAL_FUNCTION_ARN, |own| &own.function_arn);
    // X-Ray's SDKs fail without a trace, so a task that names none gets the invocation's.
    let trace = context.trace().map(|trace| trace.xray_header()).or_else(|| own?.xray_header.clone());
    let headers = [
        // With a charset, Python's client would pass bytes.
        ("content-type", Some("application/json".to_owned())),
        ("lambda-runtime-aws-request-id", Some(request_id.to_owned())),
        (
            "lambda-runtime-deadline-ms",
            Some(deadline.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().to_string()),
        ),
        ("lambda-runtime-invoked-function-arn", Some(function_arn.to_owned())),
        ("lambda-runtime-trace-id", trace),
        ("lambda-runtime-client-context", lambda::client_context(context)),
    ];
    let mut response = Response::new(input);
    for (name, value) in headers.into_iter().filter_map(|(name, value)| Some((name, value?.try_into().ok()?))) {
        response.headers_mut().insert(name, value);
    }
    response
}

fn exit_error(what: &str) -> Failure {
    let body = json!({"errorType": "Runtime.ExitError", "errorMessage": format!("the runtime process {what}")});
    lambda::thrown(body.to_string().as_bytes())
}

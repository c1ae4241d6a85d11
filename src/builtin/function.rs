//! `WORKER_FUNCTION`: an existing Lambda function as the handler.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::{invoke_errors, lambda};
use crate::config::ActivitySpec;
use crate::config::settings::TASK_SECONDS;
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, Scope, Starting, names};
use crate::model::{Changes, Error, ErrorKind, MAX_PAYLOAD_BYTES, Memory};
use crate::service::functions::{Description, FunctionRef, Functions, Invocation, MakeRoom, Returned};
use crate::service::{CALL_TIMEOUT, Outage, ServiceError, ServiceFault, within};

const DESCRIBE: &str = "lambda:GetFunctionConfiguration";
const INVOKE: &str = "lambda:InvokeFunction";
/// A call can take longer than the function's timeout, which leaves out a cold start.
const COLD_START: Duration = Duration::from_secs(30);
const LONGEST_CALL: Duration = Duration::from_secs(900);
/// For reading a reply, once there is memory for it.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Lambda's limit on a reply.
const MAX_REPLY_BYTES: usize = 6_291_556;
/// The SDK gathers a reply's pieces and then joins them, so it holds the reply twice.
const COPIES_OF_A_REPLY: usize = 2;
const OWN_FUNCTION: &str =
    "that is the worker's own function, which would invoke itself; name your handler's function instead";

pub(super) fn handler(
    name: &str,
    spec: &ActivitySpec,
    memory: Arc<Memory>,
    changes: Changes,
) -> Result<Arc<dyn Handler>, String> {
    if name.len() > 256 || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_:.$".contains(c)) {
        return Err("give a function's name, NAME:ALIAS or ARN".to_owned());
    }
    if std::env::var("AWS_LAMBDA_FUNCTION_NAME").is_ok_and(|own| name.split(':').next() == Some(&own)) {
        return Err(OWN_FUNCTION.to_owned());
    }
    let target = FunctionRef::new(name, spec.arn.region());
    Ok(Arc::new(Function(Arc::new(Caller {
        target,
        known: Mutex::default(),
        throttled: AtomicUsize::new(0),
        memory,
        changes,
    }))))
}

struct Function(Arc<Caller>);

struct Caller {
    target: FunctionRef,
    known: Mutex<Known>,
    /// The calls that wait to be tried again. While there is one, no task is claimed.
    throttled: AtomicUsize,
    memory: Arc<Memory>,
    changes: Changes,
}

/// Found out afresh by each drain, since a deployment may change it.
#[derive(Default)]
struct Known {
    /// As it was last read.
    timeout: Option<Duration>,
    fault: Option<Error>,
}

impl Handler for Function {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let caller = self.0.clone();
        Box::pin(async move { caller.invoke(&Bytes::from(input), &context).await })
    }

    fn start(&self, scope: &Arc<Scope>) -> Option<Starting> {
        let (caller, scope) = (self.0.clone(), scope.clone());
        Some(Box::pin(async move { caller.start(&scope).await }))
    }

    fn task_time(&self) -> Option<Duration> {
        self.0.known().timeout
    }

    fn has_room(&self, _: usize) -> bool {
        self.0.throttled.load(Ordering::Relaxed) == 0 && !self.0.memory.is_awaited()
    }

    fn error(&self) -> Option<Error> {
        self.0.known().fault.clone()
    }

    fn is_lambda_handler(&self) -> bool {
        true
    }

    fn can_be_cancelled(&self) -> bool {
        false
    }
}

impl Caller {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock()
    }

    fn unavailable(&self, action: &str, error: &ServiceError) -> Error {
        let message = format!("{action} on {} failed: {error}. {}", self.target.name, error.advice(action));
        let unavailable = Error::new(ErrorKind::HandlerUnavailable, message);
        if error.is_transient() { unavailable.passing() } else { unavailable }
    }

    async fn start(&self, scope: &Scope) -> Result<(), Error> {
        let functions = functions(scope)?;
        let (described, tried) = tokio::join!(
            biased;
            within(CALL_TIMEOUT, functions.describe(&self.target)),
            within(CALL_TIMEOUT, functions.dry_run(&self.target)),
        );
        // What an earlier drain has read is better than a queue that stalls on a throttle.
        let can_do_without = |error: &ServiceError| error.is_transient() && self.known().timeout.is_some();
        // Only a real call wakes a function that Lambda has put to sleep.
        if let Err(error) = tried
            && error.fault != ServiceFault::FunctionUnavailable
            && !can_do_without(&error)
        {
            return Err(self.unavailable(INVOKE, &error));
        }
        match described {
            Ok(function) => self.accept(&function, scope),
            Err(error) if can_do_without(&error) => {
                warn!(
                    function = self.target.name,
                    %error,
                    "{DESCRIBE} failed, so the worker uses the timeout that it read earlier"
                );
                self.known().fault = None;
                Ok(())
            }
            Err(error) => Err(self.unavailable(DESCRIBE, &error)),
        }
    }

    fn accept(&self, function: &Description, scope: &Scope) -> Result<(), Error> {
        let refuse = |fix: &str| {
            Err(Error::new(ErrorKind::InvalidSettings, format!("the function is {}: {fix}", self.target.name)))
        };
        // An eighth part would be a version or an alias.
        let is_own = |own: &str| own.split(':').take(7).eq(function.arn.split(':').take(7));
        if scope.invocation.as_ref().is_some_and(|own| is_own(&own.function_arn)) {
            return refuse(OWN_FUNCTION);
        }
        if function.isolates_tenants {
            return refuse(
                "it isolates tenants, but the worker sends no tenant ID with its calls; use a function without tenant \
                 isolation",
            );
        }
        if function.outruns_timeout && scope.spec.limits_calls_at_once() {
            return refuse(
                "on Managed Instances a call keeps running after its timeout, so the limit on concurrency would not \
                 hold; use an ordinary function",
            );
        }
        if function.timeout > LONGEST_CALL {
            return refuse(
                "it is durable, and its ExecutionTimeout is over the 900 s that a call can last; lower that, or run it \
                 from a state machine and give that as the handler",
            );
        }
        if scope.spec.is_task_time_set && scope.spec.task_time < function.timeout {
            let [timeout, set] = [function.timeout, scope.spec.task_time].map(|time| time.as_secs_f64());
            return refuse(&format!(
                "its timeout is {timeout} s and a call can't be cancelled, but {TASK_SECONDS} is {set}; raise that \
                 setting, or unset it"
            ));
        }
        *self.known() = Known { timeout: Some(function.timeout), fault: None };
        Ok(())
    }

    async fn invoke(&self, input: &Bytes, context: &Context) -> Answer {
        let functions = functions(context.scope())?;
        let timeout = self.known().timeout.unwrap_or_default();
        let mut outage: Option<Outage> = None;
        let mut waiting = None;
        while context.has_time_for(timeout) && !context.is_cancelled() {
            let began = Instant::now();
            let call = self.call_once(functions, input, context, timeout);
            let error = match hold_briefly(waiting.take(), call).await {
                Ok(reply) if reply.is_error => {
                    return Err(invoke_errors::of_function(lambda::thrown(&reply.payload), &context.scope().spec));
                }
                Ok(reply) => return lambda::returned(reply.payload, context),
                Err(error) => error,
            };
            if error.fault == ServiceFault::NoReply {
                // The function may be running still, and must not meet the next task or this one's retry.
                sleep_until(began + timeout).await;
            } else if error.fault == ServiceFault::Permanent && !error.is_credentials {
                self.known().fault = Some(self.unavailable(INVOKE, &error));
            }
            if error.fault != ServiceFault::Throttled {
                return Err(invoke_errors::of_service(&error));
            }
            waiting = Some(Throttled::new(self));
            let outage = Outage::note(&mut outage, error, Instant::now());
            if outage.is_due_a_warning(Instant::now()) {
                warn!(
                    function = self.target.name,
                    "Lambda is throttling the function, so the worker retries the call and takes no new tasks meanwhile"
                );
            }
            sleep(outage.pause()).await;
        }
        let no_time = || {
            Failure::new(names::DEADLINE_EXCEEDED, "the time left for the task was shorter than the function's timeout")
        };
        Err(outage.map_or_else(no_time, |outage| invoke_errors::of_service(&outage.error)))
    }

    async fn call_once(
        &self,
        functions: &dyn Functions,
        input: &Bytes,
        context: &Context,
        timeout: Duration,
    ) -> Result<Returned, ServiceError> {
        let (stage, stages) = watch::channel(Stage::Running);
        let client_context = lambda::client_context(context);
        let invocation = Invocation {
            payload: input,
            client_context: client_context.as_deref(),
            xray_header: context.trace().map(|trace| trace.xray_header()),
            make_room: make_room(self.memory.clone(), context.clone(), stage),
        };
        // The call can't be taken back, and is dropped only once nothing more is expected of it.
        let result = tokio::select! {
            biased;
            result = functions.invoke(&self.target, &invocation) => result,
            overdue = until_overdue(stages, timeout + COLD_START) => Err(overdue),
        };
        if let Ok(Returned { request_id: Some(function_request_id), is_error, .. }) = &result {
            info!(function_request_id, is_error, "the function has answered");
        }
        if !result.as_ref().is_ok_and(|reply| reply.payload.len() > MAX_PAYLOAD_BYTES) {
            context.notes().output_memory = None;
        }
        result
    }
}

/// How far one call has come.
#[derive(Clone, Copy)]
enum Stage {
    Running,
    /// The function has answered, so it is not late however long this takes.
    AwaitingMemory,
    Reading,
}

fn make_room(memory: Arc<Memory>, context: Context, stage: watch::Sender<Stage>) -> MakeRoom {
    MakeRoom(Arc::new(move |length| {
        let bytes = length.unwrap_or(MAX_REPLY_BYTES).min(MAX_REPLY_BYTES);
        let (memory, context, stage) = (memory.clone(), context.clone(), stage.clone());
        Box::pin(async move {
            if bytes > MAX_PAYLOAD_BYTES {
                stage.send_replace(Stage::AwaitingMemory);
                let reservation = memory.reserve_for_output(COPIES_OF_A_REPLY * bytes).await;
                context.notes().output_memory = Some(Arc::new(reservation));
            }
            stage.send_replace(Stage::Reading);
        })
    }))
}

async fn until_overdue(mut stages: watch::Receiver<Stage>, running_time: Duration) -> ServiceError {
    loop {
        let limit = match *stages.borrow_and_update() {
            Stage::Running => running_time,
            Stage::AwaitingMemory => Duration::MAX,
            Stage::Reading => READ_TIMEOUT,
        };
        if tokio::time::timeout(limit, stages.changed()).await.is_err() {
            return ServiceError::no_reply(format!("no reply within {} s", limit.as_secs()));
        }
    }
}

fn functions(scope: &Scope) -> Result<&dyn Functions, Error> {
    let missing =
        || Error::new(ErrorKind::HandlerUnavailable, "the test kit has no Lambda: give the activity a Rust handler");
    scope.backends.functions.as_deref().ok_or_else(missing)
}

/// Keeps a retry counted as throttled for as long as a refusal would take to arrive.
async fn hold_briefly<T>(throttled: Option<Throttled<'_>>, call: impl Future<Output = T>) -> T {
    let mut call = std::pin::pin!(call);
    if throttled.is_some()
        && let Ok(reply) = tokio::time::timeout(Duration::from_secs(1), &mut call).await
    {
        return reply;
    }
    drop(throttled);
    call.await
}

/// A call that waits to be tried again.
struct Throttled<'a>(&'a Caller);

impl<'a> Throttled<'a> {
    fn new(caller: &'a Caller) -> Self {
        caller.throttled.fetch_add(1, Ordering::Relaxed);
        Self(caller)
    }
}

impl Drop for Throttled<'_> {
    fn drop(&mut self) {
        self.0.throttled.fetch_sub(1, Ordering::Relaxed);
        self.0.changes.announce();
    }
}

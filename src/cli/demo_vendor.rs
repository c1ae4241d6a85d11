//! `demo --vendor`: the worker finds an API's rate limit by itself, while that limit drops and comes back.

use std::time::Duration;

use futures_util::TryFutureExt;
use serde_json::{Value, json};
use tokio::time::{Instant, interval_at};

use super::error::CliResult;
use super::invoke::invoke_for_demo;
use super::local::{Stack, recommended_state};
use super::local_run::connect;
use super::output::print;
use crate::handler::Failure;
use crate::lease::Clock;
use crate::model::{Error, Stopped};
use crate::stand_in::execution::{Ending, Stage};
use crate::stand_in::http::Server;
use crate::testing::Vendor;
use crate::worker::Worker;

const EXECUTIONS: usize = 1_200;
/// The API's limit over time, as pairs of a starting second and the calls a second that it accepts from then on.
const LIMITS: [(u64, f64); 3] = [(0, 20.0), (20, 10.0), (45, 20.0)];

/// What the API answers when it gets too many calls.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Status {
    #[value(name = "429")]
    TooManyRequests,
    #[value(name = "503")]
    ServiceUnavailable,
}

impl Status {
    fn code(self) -> u16 {
        match self {
            Self::TooManyRequests => 429,
            Self::ServiceUnavailable => 503,
        }
    }

    /// What the handler makes of the API's rejection.
    fn failure(self, throttle: Failure) -> Failure {
        match self {
            Self::TooManyRequests => throttle,
            Self::ServiceUnavailable => Failure::new("GatewayError", "503 Service Unavailable"),
        }
    }
}

pub(super) async fn run(status: Status) -> CliResult {
    let stack = Stack::new(recommended_state()?)?;
    stack.stand_in.with(|model, _| model.jitter = Some(fastrand::Rng::new()));
    let server = Server::start(stack.stand_in.clone(), 0, Duration::ZERO).await?;
    let vendor = Vendor::per_second(LIMITS[0].1);
    let called = vendor.clone();
    let builder = Worker::builder()
        .poll_time(Duration::from_secs(1))
        .handler(move |_: Value, _| called.call().map_err(move |it| status.failure(it)));
    let worker = connect(builder, std::slice::from_ref(&stack), &server).watch_arns(stack.machine.as_str()).build()?;
    for number in 0..EXECUTIONS {
        stack.start(json!({"number": number}).to_string().into())?;
    }
    let code = status.code();
    print(format_args!(
        "{EXECUTIONS} executions each need one call to an API that answers {code} when it gets too many.\n\
         The worker has not been told the limit. Limits and rates are in calls a second.\n\n\
         second  API's limit  learned rate  accepted  rejected  waiting"
    ))?;

    // `select!` only borrows the drain, so that it can still be awaited if the table of figures ends first.
    let mut draining = std::pin::pin!(invoke_until_all_have_ended(&stack, &worker));
    tokio::select! {
        biased;
        result = &mut draining => result?,
        shown = show_each_second(&stack, &vendor, &worker) => {
            shown?;
            draining.await?;
        }
    }
    let succeeded = count(&stack, |stage| matches!(stage, Stage::Ended { ending: Ending::Succeeded { .. }, .. }));
    let rejected = vendor.rejected();
    print(format_args!("\n{succeeded} of {EXECUTIONS} executions succeeded. The API rejected {rejected} calls."))
}

/// A requeued task may come back after the queue has run dry, so more invocations follow as they would on a schedule.
async fn invoke_until_all_have_ended(stack: &Stack, worker: &Worker) -> Result<(), Error> {
    while count(stack, |stage| !matches!(stage, Stage::Ended { .. })) > 0 {
        if invoke_for_demo(worker).await?.stopped == Stopped::Shutdown {
            break;
        }
    }
    Ok(())
}

/// Prints a line each second and changes the API's limit on schedule, until every execution has ended.
async fn show_each_second(stack: &Stack, vendor: &Vendor, worker: &Worker) -> CliResult {
    let second = Duration::from_secs(1);
    let mut seconds = interval_at(Instant::now() + second, second);
    let (mut limit, mut has_concluded) = (LIMITS[0].1, false);
    for number in 1.. {
        let accepted_before = vendor.accepted();
        let rejected_before = vendor.rejected();
        seconds.tick().await;
        let accepted = vendor.accepted() - accepted_before;
        let rejected = vendor.rejected() - rejected_before;
        let queue = count(stack, |stage| !matches!(stage, Stage::Ended { .. }));
        let learned = worker.plan().memory_table.with_item(stack.activity.as_str(), |item| item.clone());
        if let Some(conclusion) = learned.evidence.conclusions(Clock::System.now()).next().filter(|_| !has_concluded) {
            print(format_args!("The worker concludes: {conclusion}."))?;
            has_concluded = true;
        }
        let pace = learned.scope.learned_rate().map_or("-".to_owned(), |pace| format!("{pace:.1}"));
        print(format_args!("{number:>6}  {limit:>11}  {pace:>12}  {accepted:>8}  {rejected:>8}  {queue:>7}"))?;
        if queue == 0 {
            break;
        }
        if let Some((_, next)) = LIMITS.into_iter().find(|(from, _)| *from == number) {
            limit = next;
            vendor.change_to_per_second(limit);
        }
    }
    Ok(())
}

fn count(stack: &Stack, is_counted: impl Fn(&Stage) -> bool) -> usize {
    stack.stand_in.with(|model, _| model.executions[..EXECUTIONS].iter().filter(|it| is_counted(&it.stage)).count())
}

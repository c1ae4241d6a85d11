//! A task's calls of its handler. There is one, unless the task can't be requeued and another does no harm: the
//! handler could not be called, or has itself asked to be called later.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::config::Policy;
use crate::handler::{Answer, Context, Failure, Handler, Nature};
use crate::model::before;

/// A task waits for a handler that can't be called no longer than it could in an invocation.
const LONGEST_WAIT_FOR_HANDLER: Duration = Duration::from_secs(900);
/// After a handler's `RetryAfter`.
const LONGEST_WAIT_FOR_API: Duration = Duration::from_secs(60);
const MOST_THROTTLED_CALLS: u32 = 10;
/// Between two tries, where nothing says how long to wait.
const SHORTEST_GAP: Duration = Duration::from_secs(1);
/// A failure that still waited for its policy at the cutoff would be reported as a timeout.
const BEFORE_CUTOFF: Duration = Duration::from_millis(100);

pub(super) async fn call(handler: Arc<dyn Handler>, mut input: String, context: Context) -> Answer {
    context.ticket().wait_for_slot().await.map_err(Failure::refused)?;
    let policy = &context.scope().policy;
    let mut throttled_calls = 0;
    loop {
        let keeps_input = !policy.get().requeues;
        let given = if keeps_input { input.clone() } else { std::mem::take(&mut input) };
        let failure = match handler.call(given, context.clone()).await {
            Err(failure) => failure,
            answer => return answer,
        };
        let policy = policy.settled(context.cutoff().map(|(at, _)| before(at, BEFORE_CUTOFF))).await;
        context.ticket().apply_policy(&policy);
        throttled_calls += u32::from(matches!(failure.nature(), Nature::Throttled { .. }));
        let may_try_again = keeps_input && !policy.requeues && throttled_calls < MOST_THROTTLED_CALLS;
        if !may_try_again || !wait_for_another_try(&failure, &policy, &context).await {
            return Err(failure);
        }
    }
}

/// Says whether there is to be one.
async fn wait_for_another_try(failure: &Failure, policy: &Policy, context: &Context) -> bool {
    let (now, scope, ticket) = (Instant::now(), context.scope(), context.ticket());
    let for_state = context.received() + policy.time_to_wait(scope.task_time);
    let latest = |own: Instant| context.latest_start().into_iter().fold(own.min(for_state), Instant::min);
    let step_back = || {
        ticket.step_back(&failure.outcome(&scope.spec, policy));
        context.forget_start();
    };
    match failure.nature() {
        _ if context.has_been_cancelled() => false,
        Nature::NotCalled => {
            let latest = latest(context.received() + LONGEST_WAIT_FOR_HANDLER);
            if now >= latest {
                return false;
            }
            step_back();
            context.sleep_until(ticket.pause_end().unwrap_or(now + SHORTEST_GAP).min(latest)).await;
            true
        }
        Nature::Throttled { wait } => {
            let own_end = now + wait.unwrap_or(SHORTEST_GAP);
            let has_time = |end: Instant| end <= latest(now + LONGEST_WAIT_FOR_API) && !context.has_been_cancelled();
            if !has_time(own_end) {
                return false;
            }
            step_back();
            // The API may ask another task for a longer wait meanwhile, and no call may come before that is over.
            loop {
                let end = ticket.pause_end().map_or(own_end, |end| end.max(own_end));
                if !has_time(end) {
                    return false;
                }
                if end <= Instant::now() {
                    return true;
                }
                context.sleep_until(end).await;
            }
        }
        _ => false,
    }
}

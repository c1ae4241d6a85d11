//! Calls that take longer than the task time that they are guaranteed, and the breaker's probes among them.

use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, numbered, starter_with};
use super::rig::{Logs, secs};
use crate::handler::{Context, Failure};

#[tokio::test(start_paused = true)]
async fn calls_of_35_seconds_go_on_after_a_short_outage() {
    let backlog = Backlog::of(600);
    let outage = Instant::now() + secs(60)..Instant::now() + secs(80);
    let worker = backlog.worker().handler(move |_: Value, _| {
        let is_down = outage.contains(&Instant::now());
        async move {
            sleep(secs(if is_down { 0.1 } else { 35.0 })).await;
            if is_down { Err(Failure::thrown("ConnectionError", "", "")) } else { Ok(()) }
        }
    });
    backlog.drain(&worker, secs(900)).await;
    assert!(backlog.requeues().1 > 0, "the breaker should have opened");
    assert_eq!(backlog.not_succeeded(), 0);
}

async fn takes_150_seconds(_: Value, _: Context) -> Result<(), Failure> {
    sleep(secs(150)).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_cut_at_the_deadline_go_on_and_the_log_names_the_setting_to_raise() {
    let (logs, backlog) = (Logs::capture(), Backlog::of(640));
    let worker = backlog.worker().handler(takes_150_seconds);
    backlog.drain(&worker, secs(7_200)).await;
    assert!(!backlog.is_running());
    assert_eq!(backlog.not_succeeded(), 0);
    assert!(!logs.with("at the invocation's deadline; raise WORKER_TASK_SECONDS").is_empty());

    let backlog = Backlog::of(640);
    backlog.drain(&backlog.worker().task_time(secs(151)).handler(takes_150_seconds), secs(3_600)).await;
    assert_eq!(backlog.not_succeeded(), 0);
}

/// The quick calls between them keep the circuit breaker closed.
#[tokio::test(start_paused = true)]
async fn slow_calls_among_quick_ones_keep_their_retries_when_they_start_late() {
    let backlog = Backlog::of(2_000);
    let worker = backlog.worker().concurrency(20).handler(async |input: Value, _| {
        sleep(secs(if input["number"].as_u64().unwrap().is_multiple_of(10) { 180 } else { 10 })).await;
        Ok(())
    });
    backlog.drain(&worker, secs(12 * 3_600)).await;
    println!("all ended after {:?}, with {:?} requeues", backlog.rig.elapsed(), backlog.requeues());
    assert_eq!(backlog.not_succeeded(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_input_that_no_invocation_is_long_enough_for_still_fails() {
    let backlog = Backlog::of(2_000);
    let worker = backlog.worker().concurrency(10).handler(async |input: Value, _| {
        sleep(secs(if input["number"].as_u64().unwrap() % 500 == 7 { 800 } else { 20 })).await;
        Ok(())
    });
    backlog.drain(&worker, secs(6 * 3_600)).await;
    println!("all ended after {:?}, with {:?} requeues", backlog.rig.elapsed(), backlog.requeues());
    assert_eq!(backlog.not_succeeded(), 4);
    assert_eq!(backlog.rig.failure(backlog.executions[7]).0, "Worker.DeadlineExceeded");
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_is_requeued_just_before_its_states_timeout() {
    let backlog = Backlog::on(&starter_with(|state| state["TimeoutSeconds"] = 45.into()), numbered(0..100));
    let rolled_back = Instant::now() + secs(1_800);
    let worker = backlog.worker().concurrency(10).handler(move |_: Value, _| async move {
        sleep(if Instant::now() < rolled_back { Duration::MAX } else { secs(40) }).await;
        Ok(())
    });
    backlog.drain(&worker, secs(3_600)).await;
    assert_eq!(backlog.not_succeeded(), 0);
    assert!(backlog.timeouts() <= 20, "only the calls before the breaker opens should time out");
    assert!(backlog.requeues().1 >= 10, "the probes should have been requeued");
}

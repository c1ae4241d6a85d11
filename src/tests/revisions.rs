//! The worker goes by the definitions that running executions have, however many those are and however they came by them.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, STARTER, numbered, starter_with, starter_without_rules_for};
use super::network::{ERROR_500, Network, Op};
use super::rig::secs;
use crate::handler::{Failure, names};

fn without_the_rule() -> String {
    starter_without_rules_for(&[names::REQUEUED, "States.TaskFailed"])
}

/// Invokes the worker for one task, which asks once for a short wait. Says whether that task was requeued.
async fn is_requeue_on(backlog: &Backlog) -> bool {
    let until = Instant::now() + secs(5);
    let worker = backlog.worker().handler(move |_: Value, _| async move {
        if Instant::now() < until { Err(Failure::retry_after(secs(10), "429")) } else { Ok(()) }
    });
    let one_task = json!({"worker": {"max_tasks": 1}});
    backlog.rig.invoke_with(worker, one_task, Some(secs(300))).await.unwrap().requeued > 0
}

/// Each page of the list then has one execution, and each call takes this long.
fn make_listing_slow(backlog: &mut Backlog, round_trip: Duration) {
    let rig = Arc::get_mut(&mut backlog.rig).unwrap();
    rig.stack.stand_in.with(|model, _| model.longest_page = Some(1));
    rig.network = Network::new(rig.stack.stand_in.clone(), round_trip);
}

fn stop(backlog: &Backlog, executions: &[usize]) {
    backlog.rig.stack.stand_in.with(|model, now| executions.iter().for_each(|id| model.stop(now, *id)));
}

#[tokio::test(start_paused = true)]
async fn old_executions_without_the_rule_are_found_behind_10_000_new_ones() {
    let mut backlog = Backlog::on(&without_the_rule(), numbered(0..500));
    sleep(secs(1)).await;
    backlog.update(STARTER);
    backlog.add(numbered(500..11_000));
    assert!(!is_requeue_on(&backlog).await);
    stop(&backlog, &backlog.executions[..500]);
    sleep(secs(300)).await;
    assert!(is_requeue_on(&backlog).await);
}

#[tokio::test(start_paused = true)]
async fn a_list_that_takes_several_readings_holds_requeue_back_only_until_its_end_is_seen() {
    for has_old_ones in [true, false] {
        let mut backlog = Backlog::on(&without_the_rule(), numbered(0..if has_old_ones { 20 } else { 0 }));
        backlog.rig.stack.stand_in.with(|model, _| model.longest_page = Some(10));
        sleep(secs(1)).await;
        backlog.update(STARTER);
        backlog.add(numbered(20..520));
        let mut answers = Vec::new();
        for wait in [0, 45, 45, 300, 300] {
            sleep(secs(wait)).await;
            answers.push(is_requeue_on(&backlog).await);
        }
        assert_eq!(answers, [false, false, !has_old_ones, !has_old_ones, !has_old_ones]);
        assert!(backlog.rig.network.calls(Op::ListRunning).len() <= 5 * 21);
    }
}

#[tokio::test(start_paused = true)]
async fn a_revision_without_the_rule_is_found_between_two_that_have_it() {
    let mut backlog = Backlog::of(100);
    for definition in [&without_the_rule(), STARTER] {
        sleep(secs(1)).await;
        backlog.update(definition);
        backlog.add(numbered(0..100));
    }
    assert!(!is_requeue_on(&backlog).await);
    assert_eq!(backlog.rig.network.calls(Op::DescribeOlderMachine).len(), 4);
}

#[tokio::test(start_paused = true)]
async fn an_alias_that_is_rolled_back_to_a_version_without_the_rule_ends_requeue() {
    let backlog = Backlog::on(&without_the_rule(), []);
    let stack = &backlog.rig.stack;
    let publish = || stack.stand_in.with(|model, _| model.machine(&stack.machine).unwrap().clone());
    let old = publish();
    backlog.update(STARTER);
    for (version, requeues) in [(publish(), true), (old, false)] {
        for _ in 0..3 {
            stack.stand_in.with(|model, now| model.start_version(now, version.clone(), "{}")).unwrap();
        }
        assert_eq!(is_requeue_on(&backlog).await, requeues);
        sleep(secs(300)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_fails_for_a_while_does_not_turn_requeue_on() {
    let backlog = Backlog::on(&without_the_rule(), numbered(0..5));
    backlog.update(STARTER);
    backlog.rig.network.spoil(Op::ListRunning, ERROR_500, 1_000);
    let worker = backlog.worker().concurrency(1).handler(async |_: Value, _| {
        sleep(secs(40)).await;
        Err::<(), _>(Failure::retry_after(secs(100), "429"))
    });
    assert_eq!(backlog.rig.invoke(worker).await.unwrap().requeued, 0);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_times_out_has_the_definitions_read_again() {
    let mut backlog = Backlog::of(1);
    let worker = backlog.worker().handler(async |_: Value, _| {
        sleep(secs(8)).await;
        Ok(())
    });
    backlog.rig.invoke(worker.clone()).await.unwrap();
    backlog.update(&starter_with(|state| state["HeartbeatSeconds"] = json!(6)));
    backlog.add(numbered(0..50));
    backlog.drain(&worker, secs(600)).await;
    assert_eq!((backlog.not_succeeded(), backlog.timeouts()), (0, 50));
    assert_eq!(backlog.rig.network.calls(Op::DescribeMachine).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_short_heartbeat_is_kept_while_a_long_backlog_is_still_being_listed() {
    let mut backlog = Backlog::on(&starter_with(|state| state["HeartbeatSeconds"] = json!(3)), numbered(0..20));
    make_listing_slow(&mut backlog, secs(0.3));
    let worker = backlog.worker().handler(|_: Value, _| async {
        sleep(secs(8)).await;
        Ok::<_, Failure>(())
    });
    backlog.drain(&worker, secs(300)).await;
    assert_eq!((backlog.not_succeeded(), backlog.timeouts()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_reading_that_outlasts_its_drain_is_finished_and_kept() {
    let mut backlog = Backlog::of(18);
    make_listing_slow(&mut backlog, secs(0.4));
    let worker = backlog.worker().handler(async |_: Value, _| Ok(()));
    backlog.rig.invoke_with(worker, json!({"worker": {"max_tasks": 1}}), Some(secs(300))).await.unwrap();
    assert!(is_requeue_on(&backlog).await);
    assert_eq!(backlog.rig.network.calls(Op::DescribeMachine).len(), 1);
}

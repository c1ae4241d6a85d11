//! Groups on machines that lack what claiming ahead needs: rules for requeues and timeouts, and time to wait.

use serde_json::{Value, json};
use tokio::time::sleep;

use super::backlog::{Backlog, STARTER, starter_with, starter_without_rules_for};
use super::remote::{Habits, NO_LIMIT, Remote, Signal};
use super::rig::{EPOCH, Logs, secs};
use super::tenants::{Tenants, input};
use crate::handler::names;
use crate::lease::Pause;
use crate::model::Stopped;
use crate::worker::Builder;

/// Three tenants, whose calls take about 4 s.
fn tenants_on(definition: &str, tasks: usize) -> Tenants {
    let backlog = Backlog::on(definition, (0..tasks).map(|number| input(number % 3, number)));
    let vendor = Remote::new(Habits { call_time: secs(4), ..Habits::new(NO_LIMIT, Signal::ErrorName) }, 1);
    Tenants { backlog, vendors: vec![vendor], ..Tenants::new(1, 0) }
}

fn without_any_rule() -> String {
    starter_with(|state| state["Retry"] = json!([]))
}

#[tokio::test(start_paused = true)]
async fn without_the_rule_for_requeue_no_execution_fails_the_limits_hold_and_the_log_says_why() {
    let lock: fn(Builder) -> Builder = |worker| worker.group_concurrency(1);
    let slow_rate: fn(Builder) -> Builder = |worker| worker.group_tasks_per_second(0.01);
    for (limit, shortest_gap) in [(lock, 3), (slow_rate, 100)] {
        for is_added_later in [false, true] {
            let (logs, tenants) = (Logs::capture(), tenants_on(&without_any_rule(), 90));
            if is_added_later {
                tenants.backlog.update(STARTER);
            }
            tenants.backlog.drain(&limit(tenants.worker()), secs(12_000)).await;
            assert_eq!(tenants.backlog.not_succeeded(), 0);
            let calls = Vec::from_iter(tenants.calls(0..u32::MAX).into_iter().filter(|call| call.tenant == 0));
            assert!(calls.windows(2).all(|pair| pair[1].began - pair[0].began >= secs(shortest_gap)));
            assert!(!logs.with("doesn't take tasks ahead of time or requeue them").is_empty());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_the_rule_and_without_group_limits_the_activity_keeps_its_concurrency() {
    let tenants = tenants_on(&without_any_rule(), 640);
    tenants.backlog.drain(&tenants.worker(), secs(60)).await;
    assert_eq!((tenants.backlog.not_succeeded(), tenants.calls(0..50).len()), (0, 640));
}

#[tokio::test(start_paused = true)]
async fn without_the_rule_for_timeouts_no_more_tasks_are_in_hand_than_there_are_slots() {
    let (logs, tenants) = (Logs::capture(), tenants_on(&starter_without_rules_for(&["States.Timeout"]), 90));
    let rig = &tenants.backlog.rig;
    let early = async {
        sleep(secs(2)).await;
        tenants.backlog.executions.iter().filter(|execution| rig.picked_up(**execution).is_some()).count()
    };
    let worker = tenants.worker().concurrency(5).group_concurrency(1);
    let (claimed, ()) = tokio::join!(early, tenants.backlog.drain(&worker, secs(600)));
    assert_eq!((claimed, tenants.backlog.not_succeeded()), (5, 0));
    assert_eq!(logs.with("a Retry rule for States.Timeout").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn without_requeue_a_paused_group_holds_the_queue_until_the_rule_is_seen() {
    let mut tenants = tenants_on(&without_any_rule(), 3);
    let rig = tenants.backlog.rig.clone();
    rig.edit_item(rig.stack.activity.as_str(), |item| {
        let pause = Some(Pause::by_operator(None));
        item.back_pressure.edit(Some("0"), EPOCH, |state| state.operator.pause = pause);
    });
    let summary = rig.invoke(tenants.worker()).await.unwrap();
    assert_eq!((summary.received, summary.stopped), (0, Stopped::Budget));
    assert!(rig.elapsed() < secs(1), "a long pause should not be billed");

    rig.stack.stand_in.with(|model, now| (0..3).for_each(|execution| model.stop(now, execution)));
    tenants.backlog.update(STARTER);
    tenants.backlog.add([input(0, 3), input(1, 4)]);
    tenants.backlog.drain(&tenants.worker(), secs(400)).await;
    assert_eq!(Vec::from_iter(tenants.calls(0..400).iter().map(|call| call.number)), [4]);
}

#[tokio::test(start_paused = true)]
async fn no_task_times_out_while_it_waits_under_a_timeout_that_is_an_expression() {
    for (field, value) in [("TimeoutSeconds", "{% $states.input.seconds %}"), ("TimeoutSecondsPath", "$.seconds")] {
        let retry = json!([names::requeue_rule(), {"ErrorEquals": ["States.Timeout"], "MaxAttempts": 1}]);
        let runs = starter_with(|state| (state["TimeoutSeconds"], state["Retry"]) = (json!(20), retry.clone()));
        let mut tenants = tenants_on(&runs, 0);
        let stack = &tenants.backlog.rig.stack;
        let state = json!({"Type": "Task", "Resource": stack.activity.as_str(), "Retry": retry, field: value});
        let reads = json!({"States": {"Work": state}}).to_string();
        stack.stand_in.with(|model, _| model.describe_as(&stack.machine, reads, Value::Null));
        tenants.backlog.add((0..30).map(|number| input(number % 3, number)));
        tenants.backlog.drain(&tenants.worker().group_concurrency(1), secs(1_800)).await;
        assert_eq!((tenants.backlog.not_succeeded(), tenants.backlog.timeouts()), (0, 0));
    }
}

//! What the worker takes from the machines that it watches, with no setting for any of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, STARTER, numbered};
use super::network::{DENY, ERROR_500, Effect, Op, THROTTLE};
use super::rig::{ALWAYS, Logs, Rig, assert_mentions, secs};
use crate::config::{Contract, Contracts, Policy, Settings, default_activity};
use crate::handler::{Failure, ResultExt, names};
use crate::stand_in::execution::Step;
use crate::worker::Builder;

fn task(retry: Value, catch: Value) -> Value {
    json!({"Type": "Task", "Resource": "ours", "Retry": retry, "Catch": catch})
}

fn rule(name: &str) -> Value {
    json!({"ErrorEquals": [name]})
}

fn protected() -> Value {
    task(json!([names::requeue_rule(), rule("States.TaskFailed")]), json!([]))
}

fn in_map(state: Value) -> Value {
    json!({"Type": "Map", "ItemProcessor": {"States": {"Row": state}}})
}

fn with(mut state: Value, field: &str, value: Value) -> Value {
    state[field] = value;
    state
}

/// `settings` are variables without `WORKER_`.
fn policy(states: &[Value], settings: &[(&str, &str)]) -> Policy {
    let definition =
        json!({"States": Value::from_iter(states.iter().zip(0..).map(|(it, n)| (n.to_string(), it.clone())))});
    let mut contracts = Contracts::new();
    Contract::add_all(&mut contracts, &definition, |resource| resource == "ours");
    let settings = settings.iter().map(|(name, value)| (format!("WORKER_{name}"), value.to_string()));
    Policy::new(&default_activity(&Settings::from_iter(settings)), contracts.get("ours"))
}

#[test]
fn requeue_and_the_breaker_are_on_only_where_every_state_allows_them() {
    let only_requeue = task(json!([names::requeue_rule()]), json!([]));
    let catches_all = with(protected(), "Catch", json!([rule("States.ALL")]));
    let parallel =
        json!({"Type": "Parallel", "Branches": [{"States": {"In": protected()}}], "Catch": [rule("States.ALL")]});
    let release = json!({"Type": "Task", "Resource": "ours", "Comment": "sfn-activity-worker:release"});
    for (states, expected) in [
        (vec![], (false, None)),
        (vec![protected()], (true, Some(10))),
        (vec![protected(), release, json!({"Type": "Task", "Resource": "theirs"})], (true, Some(10))),
        (vec![protected(), only_requeue], (true, None)),
        (vec![protected(), in_map(task(json!([rule("States.ALL")]), json!([])))], (false, None)),
        (vec![task(json!([rule("States.ALL"), names::requeue_rule()]), json!([]))], (false, None)),
        (vec![task(json!([with(names::requeue_rule(), "MaxAttempts", json!(0))]), json!([]))], (false, None)),
        (vec![catches_all.clone(), parallel.clone()], (true, Some(10))),
        (vec![with(in_map(protected()), "Catch", json!([rule("States.ALL")]))], (true, Some(10))),
        (vec![in_map(catches_all.clone())], (true, None)),
        (vec![in_map(catches_all), protected()], (true, Some(10))),
        (vec![in_map(parallel)], (true, None)),
        (vec![with(in_map(protected()), "ToleratedFailurePercentage", json!(5))], (true, None)),
    ] {
        let Policy { requeues, breaker_failures, .. } = policy(&states, &[]);
        assert_eq!((requeues, breaker_failures), expected, "{}", json!(states));
    }
}

#[test]
fn a_setting_comes_first() {
    let state = [with(protected(), "HeartbeatSeconds", json!(6))];
    let values = |settings| {
        let policy = policy(&state, settings);
        (policy.requeues, policy.breaker_failures, policy.heartbeat)
    };
    assert_eq!(values(&[]), (true, Some(10), Some(secs(2))));
    assert_eq!(values(&[("REQUEUE", "false"), ("HEARTBEAT_SECONDS", "0")]), (false, None, None));
    assert_eq!(values(&[("BREAKER_FAILURES", "0"), ("HEARTBEAT_SECONDS", "5")]), (true, None, Some(secs(5))));
    assert_eq!(policy(&[with(protected(), "HeartbeatSeconds", json!(600))], &[]).heartbeat, Some(secs(10)));
}

#[test]
fn the_breaker_that_terraform_and_the_cdk_turn_on_stays_out_of_a_map_that_passes_over_bad_items() {
    let tolerant_map = [with(in_map(protected()), "ToleratedFailurePercentage", json!(5))];
    let failures = |states, setting| policy(states, &[("BREAKER_FAILURES", setting)]).breaker_failures;
    assert_eq!(failures(&[], "on"), Some(10));
    assert_eq!(failures(&tolerant_map, "On"), None);
    assert_eq!(failures(&tolerant_map, "10"), Some(10));
}

#[test]
fn an_input_is_blamed_for_what_one_state_catches_or_gives_no_attempt_unless_another_retries_that() {
    let retry = json!([rule("Busy"), with(rule("Invalid"), "MaxAttempts", json!(0)), rule("States.ALL")]);
    let one = task(retry, json!([rule("Busy"), rule("BadAddress"), rule("States.Timeout")]));
    let other = task(json!([rule("Busy"), rule("Down")]), json!([]));
    let agreed = policy(&[one.clone(), other], &[("BREAKER_IGNORE", "Mine")]);
    assert_eq!(agreed.input_errors, ["Mine", "BadAddress", "Invalid"]);
    assert_eq!(["Busy", "Down", "Other"].map(|name| agreed.is_retried(name)), [true, true, false]);

    let disputed = policy(&[one, protected()], &[]);
    assert_eq!(disputed.input_errors, [""; 0]);
    assert_eq!(["BadAddress", "Invalid"].map(|name| disputed.is_retried(name)), [true, false]);
}

#[test]
fn a_loop_is_an_error_that_is_retried_by_its_own_name_ten_times_or_more() {
    let seconds = |name: &str, rule: Value, others: &[Value]| {
        let state = task(json!([with(rule, "ErrorEquals", json!([name]))]), json!([]));
        policy(&[&[state], others].concat(), &[]).own_loop(name).map(|time| time.as_secs())
    };
    let steady = |retries: u32| json!({"IntervalSeconds": 5, "BackoffRate": 1, "MaxAttempts": retries});
    assert_eq!([9, 10, 2_000].map(|retries| seconds("Wait", steady(retries), &[])), [None, Some(50), Some(10_000)]);
    assert_eq!(seconds("Wait", json!({"MaxAttempts": 10}), &[]), Some(1_023));
    assert_eq!(
        seconds("Wait", json!({"MaxAttempts": 10, "MaxDelaySeconds": 2, "JitterStrategy": "FULL"}), &[]),
        Some(9)
    );
    assert_eq!(["Lambda.Unknown", "Worker.Retryable"].map(|name| seconds(name, steady(10), &[])), [None, None]);
    assert_eq!(seconds("Wait", steady(10), &[protected()]), None, "another state takes it for a fault");
}

/// Its vendor throttles every call until then.
fn throttled_until(worker: Builder, end: Instant) -> Builder {
    worker.handler(move |_: Value, _| async move {
        let throttle = Failure::thrown("AxiosError", "Request failed with status code 429", "");
        if Instant::now() < end { Err(throttle) } else { Ok(()) }
    })
}

fn first_error(rig: &Rig, execution: usize) -> Option<String> {
    let history = rig.stack.stand_in.with(|model, _| model.executions[execution].history.clone());
    history.into_iter().find_map(|(_, step)| if let Step::Failed { error, .. } = step { Some(error) } else { None })
}

fn without_the_rule() -> String {
    STARTER.replace(r#"["Worker.Requeued"]"#, r#"["AxiosError"]"#)
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_a_rust_handler_names_loses_no_execution() {
    let backlog = Backlog::of(40);
    let end = backlog.rig.began + secs(1_800);
    let worker = backlog.worker().handler(move |_: Value, _| async move {
        if Instant::now() < end { Err("connection refused") } else { Ok(()) }.or_fail("Vendor.Down")
    });
    backlog.drain(&worker, secs(3_600)).await;
    assert_eq!(backlog.not_succeeded(), 0);
}

#[tokio::test(start_paused = true)]
async fn bad_rows_that_a_map_catches_are_not_requeued_past_its_catch() {
    let mut definition: Value =
        serde_json::from_str(include_str!("../../tests/inputs/calls-a-function.asl.json")).unwrap();
    let mut rig = Rig::new();
    let state = &mut definition["States"]["Each"]["ItemProcessor"]["States"]["Locate"];
    state["Resource"] = json!(rig.stack.activity.as_str());
    state["Retry"] = json!([names::requeue_rule()]);
    let stand_in = &rig.stack.stand_in;
    rig.stack.machine = stand_in.add_machine("map", &rig.stack.activity, json!({"Retry": state["Retry"]})).unwrap();
    stand_in.with(|model, _| model.describe_as(&rig.stack.machine, definition.to_string(), Value::Null));
    let rows = Vec::from_iter((0..30).map(|row| rig.start(row)));
    let worker = rig.watching_worker().table("limits").breaker_failures(10).handler(async |row: u32, _| {
        if row < 25 { Err(Failure::thrown("com.maps.BadAddress", "", "")) } else { Ok(()) }
    });
    let summary = rig.invoke(worker).await.unwrap();
    assert_eq!((summary.failed, summary.requeued, summary.succeeded), (25, 0, 5));
    assert!(rows.iter().all(|row| rig.picked_up(*row) < Some(secs(2))));
}

#[tokio::test(start_paused = true)]
async fn a_short_heartbeat_timeout_is_kept_from_the_first_task_on() {
    let rig = Rig::with_state(json!({"HeartbeatSeconds": 3}));
    let execution = rig.start(json!({}));
    let slow = async |_: Value, _| {
        sleep(secs(20.5)).await;
        Ok(())
    };
    rig.invoke(rig.watching_worker().handler(slow)).await.unwrap();
    assert_eq!((rig.output(execution), rig.network.calls(Op::Heartbeat).len()), ("null".to_owned(), 20));
}

#[tokio::test(start_paused = true)]
async fn one_failed_read_loses_no_execution_with_or_without_an_earlier_one() {
    for op in [Op::DescribeMachine, Op::ListRunning, Op::DescribeOlderMachine] {
        for effect in [THROTTLE, ERROR_500, Effect::LoseRequest, Effect::Break] {
            let backlog = Backlog::of(40);
            backlog.rig.network.spoil(op, effect, 1);
            let worker = throttled_until(backlog.worker(), backlog.rig.began + secs(1_200));
            let later = async {
                sleep(secs(100)).await;
                backlog.rig.network.spoil(Op::DescribeMachine, DENY, ALWAYS);
            };
            tokio::join!(backlog.drain(&worker, secs(3_600)), later);
            assert_eq!(backlog.not_succeeded(), 0, "{op:?}, {effect:?}");
            assert_eq!(first_error(&backlog.rig, backlog.executions[0]).unwrap(), names::REQUEUED);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_definition_that_cannot_be_read_holds_up_no_drain_and_the_log_says_why() {
    for (effect, advice) in [
        (DENY, "allows states:DescribeStateMachine"),
        (Effect::Refuse("KmsAccessDeniedException"), "allows the worker kms:Decrypt"),
        (Effect::LoseRequest, "the network path"),
    ] {
        let (logs, backlog) = (Logs::capture(), Backlog::of(100));
        let rig = &backlog.rig;
        rig.network.spoil(Op::DescribeMachine, effect, ALWAYS);
        assert_eq!(rig.invoke(backlog.worker()).await.unwrap().succeeded, 100);
        let last_report = rig.network.calls(Op::Success).pop().unwrap().began - rig.began;
        assert!(last_report < secs(7), "{last_report:?}");
        // The invocation stays until the reading has given up.
        assert!(rig.elapsed() < secs(if effect == Effect::LoseRequest { 11 } else { 7 }), "{:?}", rig.elapsed());
        assert_mentions(&logs.with("can't be read")[0]["message"], &[advice, "shipped"]);

        let execution = rig.start(json!({}));
        rig.invoke(throttled_until(backlog.worker(), Instant::now() + secs(5))).await.unwrap();
        assert_eq!(first_error(rig, execution).unwrap(), "AxiosError", "the defaults apply");
    }
}

#[tokio::test(start_paused = true)]
async fn a_definition_of_a_megabyte_is_read() {
    let comment = format!(r#"{{"Comment": "{}","#, "x".repeat(1_040_000));
    let backlog = Backlog::on(&STARTER.replacen('{', &comment, 1), numbered(0..1));
    backlog.drain(&throttled_until(backlog.worker(), backlog.rig.began + secs(1)), secs(600)).await;
    assert_eq!(first_error(&backlog.rig, backlog.executions[0]).unwrap(), names::REQUEUED);
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_is_added_waits_for_the_executions_without_it_and_one_that_is_removed_ends_requeue() {
    // The worker may or may not have read the old definition.
    for is_read_before in [true, false] {
        let backlog = Backlog::on(&without_the_rule(), numbered(0..20));
        let rig = &backlog.rig;
        let worker = throttled_until(backlog.worker(), rig.began + secs(1_500));
        if is_read_before {
            rig.invoke(worker.clone()).await.unwrap();
        }
        backlog.update(STARTER);
        backlog.drain(&worker, secs(7_200)).await;
        assert_eq!((backlog.not_succeeded(), backlog.requeues().1), (0, 0));

        for (definition, error) in [(STARTER.to_owned(), names::REQUEUED), (without_the_rule(), "AxiosError")] {
            sleep(secs(300)).await;
            backlog.update(&definition);
            let execution = rig.start(json!({}));
            backlog
                .drain(&throttled_until(backlog.worker(), Instant::now() + secs(1)), rig.elapsed() + secs(600))
                .await;
            assert!(backlog.has_succeeded(execution) && first_error(rig, execution).unwrap() == error);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_of_a_machine_that_is_not_listed_is_never_requeued() {
    let backlog = Backlog::of(0);
    let rig = &backlog.rig;
    let unlisted = rig.stack.stand_in.add_machine("unlisted", &rig.stack.activity, json!({})).unwrap();
    // The hourly poll meets the first, and the second comes beside a watched execution.
    for event in [json!({"worker": {"always_poll": true}}), rig.wake_event()] {
        let execution = rig.start_on(&unlisted, json!(rig.elapsed().as_secs()));
        let worker = throttled_until(backlog.worker(), Instant::now() + secs(30));
        rig.invoke_with(worker, event, Some(secs(300))).await.unwrap();
        assert_eq!(rig.failure(execution).0, "AxiosError");
        rig.start(json!({}));
    }
}

#[tokio::test(start_paused = true)]
async fn thirty_machines_are_read_once_in_five_minutes_however_many_workers_wake_and_never_when_idle() {
    let rig = Rig::new();
    let added = Vec::from_iter((0..30).map(|number| rig.add_activity(&format!("queue-{number}"))));
    let list = |index: usize| Vec::from_iter(added.iter().map(|arns| arns[index].as_str())).join(",");
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let worker = rig.worker().activity_arn(list(0)).watch_arns(list(1)).release_arn(list(2)).table("limits");
    // A worker that stayed would stretch the bursts past the five minutes.
    let worker = worker.poll_time(secs(5));
    let worker = worker.handler(move |_: Value, _| std::future::ready(Ok(counted.fetch_add(1, Ordering::Relaxed))));
    let reads =
        || [Op::DescribeMachine, Op::ListRunning, Op::DescribeOlderMachine].map(|op| rig.network.calls(op).len());

    rig.invoke_with(worker.clone(), json!({"worker": {"always_poll": true}}), Some(secs(300))).await.unwrap();
    assert_eq!(reads(), [0; 3]);
    for (burst, most) in [(1, 30), (2, 30), (3, 60)] {
        let wake_ups = added.iter().cycle().take(90).map(|[activity, machine, _]| {
            rig.start_on(machine, json!({}));
            let event = json!({"source": "sfn-activity-worker", "detail": {"activity": activity.as_str()}});
            rig.invoke_with(worker.clone(), event, Some(secs(300)))
        });
        assert!(join_all(wake_ups).await.iter().all(Result::is_ok));
        assert_eq!(calls.load(Ordering::Relaxed), 90 * burst);
        // The smallest quota, that of ListExecutions, allows 100 at once and 600 in five minutes.
        assert!(reads()[0] == most && reads().iter().all(|reads| *reads <= most), "{:?}", reads());
        sleep(secs(150)).await;
    }
}

//! Errors that the worker judges by what follows them, and what the states' rules change about that.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, STARTER, numbered, starter_with, starter_without_rules_for};
use super::remote::{Habits, NO_LIMIT, Remote, Signal};
use super::rig::{Logs, secs};
use super::tenants::Tenants;
use crate::handler::{Context, Failure};
use crate::stand_in::vendor::Limit;
use crate::worker::Builder;

const FIVE_A_SECOND: Limit = Limit::TokenBucket { per_second: 5.0 };
const HOUR: Duration = Duration::from_secs(3_600);

fn gateway_error() -> Failure {
    Signal::Unknown.failure(Duration::ZERO)
}

/// About a quarter of them always get the API's error.
fn with_bad_quarter(count: usize) -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(3);
    (0..count)
        .map(|number| if random.u8(..4) == 0 { json!({"too_large": number}) } else { json!({"number": number}) })
        .collect()
}

/// The executions of these inputs, good and bad.
fn sort(backlog: &Backlog, inputs: &[Value]) -> (Vec<usize>, Vec<usize>) {
    backlog.executions.iter().partition(|execution| inputs[**execution]["too_large"].is_null())
}

fn most_calls_of_a_bad_input(remote: &Remote) -> usize {
    let mut calls = BTreeMap::<u64, usize>::new();
    remote
        .calls
        .lock()
        .unwrap()
        .iter()
        .filter_map(|call| call.too_large)
        .for_each(|it| *calls.entry(it).or_default() += 1);
    calls.into_values().max().unwrap()
}

/// When the last of them failed. Each must have done so with the API's own error.
fn last_failure(backlog: &Backlog, bad: &[usize]) -> Duration {
    let ends = bad.iter().map(|execution| backlog.end_of(*execution).expect("a bad input should have ended"));
    ends.inspect(|(_, error)| assert_eq!(error.as_deref(), Some("GatewayError"))).map(|(at, _)| at).max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_429s_of_clients_that_it_does_not_know_lose_nothing() {
    for line in include_str!("../../tests/inputs/unknown-throttles.jsonl").lines() {
        let error: Value = serde_json::from_str(line).unwrap();
        let failure =
            Failure::thrown(error["errorType"].as_str().unwrap(), error["errorMessage"].as_str().unwrap(), "");
        let (backlog, remote) = (Backlog::of(300), Remote::new(Habits::new(FIVE_A_SECOND, Signal::Unknown), 1));
        let worker = backlog.worker().handler(move |_: Value, _| {
            let (call, failure) = (remote.clone().call(None), failure.clone());
            async move { call.await.map_err(|_| failure) }
        });
        backlog.drain(&worker, secs(300)).await;
        assert_eq!(backlog.not_succeeded(), 0, "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_log_and_the_table_say_what_it_has_concluded_and_no_alarm_is_raised() {
    let (logs, backlog) = (Logs::capture(), Backlog::of(300));
    let remote = Remote::new(Habits::new(FIVE_A_SECOND, Signal::Unknown), 1);
    backlog.drain(&remote.serve(backlog.worker()), HOUR).await;
    assert_eq!(logs.with("most calls fail with GatewayError, so it is treated as overload").len(), 1);
    let item = backlog.rig.item(backlog.rig.stack.activity.as_str());
    assert_eq!(item["evidence"]["errors"]["GatewayError"]["overload"]["sign"], "retries_succeed");
    assert_eq!(logs.with("paused").len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_few_executions_outlast_a_long_call_that_takes_the_only_connection() {
    for count in 2..10 {
        let api = Habits { cap: Some(1), call_time: secs(100), ..Habits::new(NO_LIMIT, Signal::Unknown) };
        let backlog = Backlog::of(count);
        backlog.drain(&Remote::new(api, 1).serve(backlog.worker().task_time(secs(130))), 3 * HOUR).await;
        assert_eq!(backlog.not_succeeded(), 0, "of {count}");
    }
}

fn quota_of(calls: usize) -> Habits {
    Habits::new(Limit::FixedWindow { calls, window: secs(60) }, Signal::Unknown)
}

#[tokio::test(start_paused = true)]
async fn a_backlog_that_is_just_over_a_quota_loses_nothing() {
    let by_tenant: fn(Builder) -> Builder = |worker| worker.group_key("/number");
    for (quota, over) in [1, 3, 10, 60].into_iter().flat_map(|quota| (1..6).map(move |over| (quota, over))) {
        for (name, settings) in [("by tenant", by_tenant), ("no groups", |worker| worker)] {
            let backlog = Backlog::of(quota + over);
            backlog.drain_promptly(&Remote::new(quota_of(quota), 1).serve(settings(backlog.worker())), HOUR).await;
            assert_eq!(backlog.not_succeeded(), 0, "{over} over a quota of {quota}, {name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_a_call_that_is_overtaken_by_the_last_ones_of_the_quota() {
    let (backlog, remote) = (Backlog::of(11), Remote::new(quota_of(10), 1));
    let worker = backlog.worker().handler(move |input: Value, _| {
        let remote = remote.clone();
        async move {
            sleep(secs(if input["number"] == 5 { 0.5 } else { 0.0 })).await;
            remote.call(None).await
        }
    });
    backlog.drain_promptly(&worker, HOUR).await;
    assert_eq!(backlog.not_succeeded(), 0);
}

#[tokio::test(start_paused = true)]
async fn nor_does_one_execution_that_comes_just_after_the_quota_is_used_up() {
    let mut backlog = Backlog::of(5);
    let worker = Remote::new(quota_of(5), 1).serve(backlog.worker());
    let rig = backlog.rig.clone();
    let late = async {
        sleep(secs(0.5)).await;
        rig.start(json!({"number": 5}))
    };
    let (late, ()) = tokio::join!(late, backlog.drain_promptly(&worker, HOUR));
    backlog.executions.push(late);
    assert_eq!(backlog.not_succeeded(), 0);
}

#[tokio::test(start_paused = true)]
async fn nor_do_tenants_that_are_each_just_over_a_quota_of_their_own() {
    let tenants = Tenants::new(10, 7);
    let tenants = Tenants { vendors: Vec::from_iter((0..10).map(|seed| Remote::new(quota_of(5), seed))), ..tenants };
    tenants.backlog.drain_promptly(&tenants.worker(), HOUR).await;
    assert_eq!(tenants.backlog.not_succeeded(), 0);
}

#[tokio::test(start_paused = true)]
async fn tenants_with_one_task_each_lose_nothing_to_a_limit_that_they_share() {
    let (backlog, remote) = (Backlog::of(500), Remote::new(Habits::new(FIVE_A_SECOND, Signal::Unknown), 1));
    backlog.drain(&remote.serve(backlog.worker().group_key("/number")), HOUR).await;
    println!("500 tenants with one task each: {} calls", remote.since(backlog.rig.began).len());
    assert_eq!(backlog.not_succeeded(), 0);
}

#[tokio::test(start_paused = true)]
async fn one_bad_input_among_good_ones_fails_after_its_own_retries() {
    let backlog = Backlog::on(STARTER, [json!({"too_large": 1})]);
    let remote = Remote::new(Habits::new(NO_LIMIT, Signal::Unknown), 1);
    let good_ones = async {
        for input in numbered(0..60) {
            backlog.rig.start_after(2, input).await;
        }
    };
    let worker = remote.serve(backlog.worker());
    tokio::join!(good_ones, backlog.drain(&worker, HOUR));
    assert!(last_failure(&backlog, &[0]) < secs(130));
    assert_eq!((most_calls_of_a_bad_input(&remote), backlog.requeues().1), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_few_bad_inputs_that_end_a_backlog_are_known_by_the_error_of_an_earlier_one() {
    for at_the_end in 1..5 {
        let bad_input = |number| json!({"too_large": number});
        let inputs = [bad_input(0)].into_iter().chain(numbered(0..50)).chain((1..=at_the_end).map(bad_input));
        let backlog = Backlog::on(STARTER, inputs);
        let remote = Remote::new(Habits::new(NO_LIMIT, Signal::Unknown), 1);
        backlog.drain(&remote.serve(backlog.worker().concurrency(1)), HOUR).await;
        assert!(last_failure(&backlog, &backlog.executions[51..]) < HOUR / 2, "{at_the_end}");
        assert!(most_calls_of_a_bad_input(&remote) <= 6, "{at_the_end}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quarter_of_bad_inputs_fail_under_their_own_name_and_slow_nobody() {
    for (slots, count) in [(3, 400), (64, 400), (64, 6_000)] {
        let inputs = with_bad_quarter(count);
        let mut times = Vec::new();
        // Without requeues nothing is judged, and nothing slows down.
        for requeues in [false, true] {
            let (backlog, remote) =
                (Backlog::on(STARTER, inputs.clone()), Remote::new(Habits::new(NO_LIMIT, Signal::Unknown), 1));
            let worker = remote.serve(backlog.worker().concurrency(slots));
            backlog.drain(&if requeues { worker } else { worker.requeue(false) }, HOUR).await;
            let (good, bad) = sort(&backlog, &inputs);
            assert!(good.iter().all(|execution| backlog.has_succeeded(*execution)));
            let last_bad = last_failure(&backlog, &bad);
            assert!(last_bad < HOUR / 2, "{last_bad:?}");
            times.push(good.iter().filter_map(|execution| backlog.rig.picked_up(*execution)).max().unwrap());
            assert!(most_calls_of_a_bad_input(&remote) <= 6, "{}", most_calls_of_a_bad_input(&remote));
            println!("the bad ended by {last_bad:?}, after at most {} calls", most_calls_of_a_bad_input(&remote));
        }
        let share = times[0].div_duration_f64(times[1]);
        println!("a quarter bad, {count} executions, {slots} slots: {:.0}% of the pace", share * 100.0);
        assert!(share >= 0.9);
    }
}

#[tokio::test(start_paused = true)]
async fn with_overload_and_bad_inputs_under_one_name_the_good_succeed_and_the_bad_end_within_an_hour() {
    let capped = Habits { cap: Some(4), ..Habits::new(NO_LIMIT, Signal::Unknown) };
    for api in [Habits::new(FIVE_A_SECOND, Signal::Unknown), capped] {
        for count in [100, 2_000] {
            let inputs = with_bad_quarter(count);
            let (backlog, remote) = (Backlog::on(STARTER, inputs.clone()), Remote::new(api, 1));
            backlog.drain(&remote.serve(backlog.worker()), 3 * HOUR).await;
            let (good, bad) = sort(&backlog, &inputs);
            assert!(good.iter().all(|execution| backlog.has_succeeded(*execution)));
            let last_good = good.iter().filter_map(|execution| backlog.end_of(*execution)).max().unwrap().0;
            let (last_bad, calls) = (last_failure(&backlog, &bad), most_calls_of_a_bad_input(&remote));
            println!(
                "{count} under one name: the good ended by {last_good:?}, the bad by {last_bad:?} after {calls} calls"
            );
            assert!(last_bad < HOUR);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_bad_execution_fails_after_its_own_retries() {
    let (backlog, remote) =
        (Backlog::on(STARTER, [json!({"too_large": 1})]), Remote::new(Habits::new(NO_LIMIT, Signal::Unknown), 1));
    backlog.drain(&remote.serve(backlog.worker()), HOUR).await;
    // Each retry may wait for a tick.
    assert!(last_failure(&backlog, &[0]) < secs(130));
    assert_eq!((most_calls_of_a_bad_input(&remote), backlog.requeues().1), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn evidence_repeats_no_handler_that_its_state_would_not() {
    let no_retry = json!({"ErrorEquals": ["GatewayError"], "MaxAttempts": 0});
    let same: fn(Builder) -> Builder = |worker| worker;
    for (definition, settings) in [
        (starter_without_rules_for(&["Worker.Requeued"]), same),
        (starter_without_rules_for(&["States.TaskFailed"]), same),
        (starter_with(|state| state["Retry"].as_array_mut().unwrap().insert(0, no_retry)), same),
        (STARTER.to_owned(), |worker| worker.breaker_ignore("GatewayError")),
        (STARTER.to_owned(), |worker| worker.requeue(false)),
    ] {
        let (backlog, remote) =
            (Backlog::on(&definition, numbered(0..300)), Remote::new(Habits::new(FIVE_A_SECOND, Signal::Unknown), 1));
        backlog.drain(&remote.serve(settings(backlog.worker())), HOUR).await;
        assert_eq!(backlog.requeues().1, 0, "{definition}");
        assert!(backlog.not_succeeded() > 0, "the API should have been overloaded");
    }
}

/// The recommended state, which goes on after this error.
#[tokio::test(start_paused = true)]
async fn without_requeues_the_retries_of_bad_inputs_open_no_breaker() {
    let inputs = with_bad_quarter(200);
    let backlog = Backlog::on(STARTER, inputs.clone());
    let remote = Remote::new(Habits::new(NO_LIMIT, Signal::Unknown), 1);
    backlog.drain(&remote.serve(backlog.worker().requeue(false).breaker_failures(10)), HOUR).await;
    let (good, bad) = sort(&backlog, &inputs);
    assert!(good.iter().all(|execution| backlog.has_succeeded(*execution)));
    // With one probe after each pause, they would take hours.
    assert!(last_failure(&backlog, &bad) < secs(300));
    assert_eq!((most_calls_of_a_bad_input(&remote), backlog.requeues().1), (3, 0));
}

fn catching(error: &str) -> String {
    let mut machine: Value = serde_json::from_str(STARTER).unwrap();
    machine["States"]["Work"]["Catch"] = json!([{"ErrorEquals": [error], "Next": "Fallback"}]);
    machine["States"]["Fallback"] = json!({"Type": "Pass", "Result": "fallback", "End": true});
    machine.to_string()
}

#[tokio::test(start_paused = true)]
async fn a_catch_for_a_throttle_is_reached_and_the_pace_still_slows_unless_a_setting_lists_it() {
    for is_listed in [false, true] {
        let definition = catching("RateLimitError").replace(r#""MaxAttempts":2}"#, r#""MaxAttempts":0}"#);
        let (backlog, remote) = (
            Backlog::on(&definition, numbered(0..1_000)),
            Remote::new(Habits::new(FIVE_A_SECOND, Signal::ErrorName), 1),
        );
        let worker = remote.serve(backlog.worker());
        backlog.drain(&if is_listed { worker.throttled_by(["RateLimitError"]) } else { worker }, HOUR).await;
        let fell_back = backlog.executions.iter().filter(|it| backlog.rig.output(**it) == r#""fallback""#).count();
        assert!(if is_listed { fell_back == 0 } else { (1..100).contains(&fell_back) }, "{fell_back}");
    }
}

#[tokio::test(start_paused = true)]
async fn where_every_state_catches_the_error_no_breaker_opens_and_each_input_is_requeued_ten_times_at_most() {
    let inputs = (0..40).map(|number| json!({"too_large": number}));
    let (logs, backlog) = (Logs::capture(), Backlog::on(&catching("GatewayError"), inputs));
    let remote = Remote::new(Habits::new(NO_LIMIT, Signal::Unknown), 1);
    backlog.drain(&remote.serve(backlog.worker()), HOUR).await;
    assert_eq!((backlog.not_succeeded(), backlog.requeues().0, logs.with("paused").len()), (0, 10, 0));
}

/// Its function says "not ready" until then, for an input that waits, and fails for all while the API is `down`.
fn polling(worker: Builder, ready_at: Instant, down_until: Instant) -> Builder {
    worker.handler(move |input: Value, _| async move {
        sleep(secs(0.1)).await;
        let is_ready = Instant::now() >= if input["waits"].is_null() { down_until } else { ready_at.max(down_until) };
        if is_ready { Ok(()) } else { Err(Failure::thrown("NotReadyYet", "", "")) }
    })
}

fn with_own_loop() -> String {
    let rule = json!({"ErrorEquals": ["NotReadyYet"], "IntervalSeconds": 5, "BackoffRate": 1, "MaxAttempts": 100});
    starter_with(|state| state["Retry"].as_array_mut().unwrap().insert(0, rule))
}

#[tokio::test(start_paused = true)]
async fn a_states_own_loop_holds_up_no_execution_that_is_ready() {
    let backlog = Backlog::on(&with_own_loop(), (0..30).map(|number| json!({"waits": number})));
    let rig = &backlog.rig;
    let worker = polling(backlog.worker(), rig.began + secs(200), rig.began);
    let ((), ready) = tokio::join!(backlog.drain(&worker, HOUR), rig.start_after(100, json!({})));
    assert!(backlog.end_of(ready).unwrap().0 < secs(102));
    assert_eq!((backlog.not_succeeded(), backlog.requeues().1), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn an_outage_under_the_name_of_a_states_own_loop_loses_nothing() {
    let backlog = Backlog::on(&with_own_loop(), numbered(0..30));
    let began = backlog.rig.began;
    backlog.drain(&polling(backlog.worker(), began, began + HOUR), 2 * HOUR).await;
    assert_eq!(backlog.not_succeeded(), 0);
}

#[tokio::test(start_paused = true)]
async fn another_state_that_catches_the_error_or_passes_over_it_takes_no_protection_away() {
    let work = |definition: &str| serde_json::from_str::<Value>(definition).unwrap()["States"].take();
    let map = json!({"Type": "Map", "ToleratedFailurePercentage": 5, "ItemProcessor": {"States": work(STARTER)}});
    for other in [json!({"States": work(&catching("GatewayError"))}), json!({"States": {"Each": map}})] {
        let backlog = Backlog::of(300);
        let (rig, stack) = (&backlog.rig, &backlog.rig.stack);
        let machine = stack.stand_in.add_machine("other", &stack.activity, json!({})).unwrap();
        let definition = other.to_string().replace("${ActivityArn}", stack.activity.as_str());
        stack.stand_in.with(|model, _| model.describe_as(&machine, definition, Value::Null));
        let back = rig.began + 2 * HOUR;
        let worker = backlog.worker().watch_arns(format!("{},{machine}", stack.machine));
        let worker = worker.handler(move |_: Value, _| async move {
            if Instant::now() < back { Err(gateway_error()) } else { Ok(()) }
        });
        backlog.drain(&worker, 3 * HOUR).await;
        assert_eq!(backlog.not_succeeded(), 0, "{other}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_deploy_that_marks_an_error_as_a_bad_input_releases_the_executions_that_began_without_that() {
    let backlog = Backlog::on(STARTER, (0..40).map(|number| json!({"too_large": number})));
    let worker = Remote::new(Habits::new(NO_LIMIT, Signal::Unknown), 1).serve(backlog.worker());
    backlog.drain(&worker, secs(600)).await;
    assert!(backlog.executions.iter().all(|execution| backlog.end_of(*execution).is_none()));
    backlog.update(&STARTER.replace("InvalidOrder", "GatewayError"));
    backlog.drain(&worker, HOUR).await;
    assert!(last_failure(&backlog, &backlog.executions) < HOUR);
}

#[tokio::test(start_paused = true)]
async fn after_an_outage_the_calls_come_back_gradually() {
    // With a breaker that is set and no definition, no rate is learned that would do this too.
    let backlog = Backlog::of(500);
    let (back, starts) = (backlog.rig.began + secs(3), Arc::new(Mutex::new(Vec::new())));
    let noted = starts.clone();
    let worker = backlog.rig.worker().requeue(true).breaker_failures(10).handler(move |_: Value, _| {
        let is_back = Instant::now() >= back;
        noted.lock().unwrap().extend(is_back.then(Instant::now));
        async move {
            if !is_back {
                return Err(gateway_error());
            }
            sleep(secs(1)).await;
            Ok(())
        }
    });
    backlog.rig.run_for(worker, 60).await.unwrap();
    let starts = starts.lock().unwrap();
    let within = |seconds: u32| starts.iter().filter(|at| **at < starts[1] + secs(seconds)).count();
    assert!(within(1) <= 5 && within(8) >= 150, "{} and {}", within(1), within(8));
}

#[tokio::test(start_paused = true)]
async fn timeouts_that_come_at_random_shrink_no_window() {
    let (backlog, mut random) = (Backlog::of(6_000), fastrand::Rng::with_seed(1));
    let hangs = Arc::new(Mutex::new(move || random.u8(..20) == 0));
    let worker = backlog.worker().task_timeout(secs(5)).handler(move |_: Value, _| {
        let time = if hangs.lock().unwrap()() { Duration::MAX } else { secs(1) };
        async move {
            sleep(time).await;
            Ok::<_, Failure>(())
        }
    });
    backlog.rig.run_for(worker, 100).await.unwrap();
    let succeeded = 6_000 - backlog.not_succeeded();
    // With every slot in use, 64 calls end in each 1.24 s.
    assert!(succeeded > 4_400, "{succeeded}");
}

#[tokio::test(start_paused = true)]
async fn a_named_limit_and_tenants_find_an_overloaded_apis_limit_too() {
    let by_tenant: fn(Builder) -> Builder = |worker| worker.group_key("/tenant");
    let shared: fn(Builder) -> Builder =
        |worker| worker.requeue(true).limits_json(r#"{"api": {"concurrency": 64}}"#).limit("api");
    let capped = Habits { cap: Some(5), ..Habits::new(NO_LIMIT, Signal::Unknown) };
    for api in [Habits::new(FIVE_A_SECOND, Signal::Unknown), capped] {
        for (tenants, settings) in [(1, shared), (3, by_tenant), (200, by_tenant)] {
            let inputs = (0..2_000).map(|number| json!({"number": number, "tenant": number % tenants}));
            let (backlog, remote) = (Backlog::on(STARTER, inputs), Remote::new(api, 1));
            backlog.drain(&remote.serve(settings(backlog.worker())), 2 * HOUR).await;
            let began = backlog.rig.began;
            let calls =
                Vec::from_iter(remote.since(began + secs(60)).into_iter().filter(|it| it.at < began + secs(300)));
            let accepted = calls.iter().filter(|call| call.is_accepted).count();
            println!(
                "{tenants} tenant(s), cap {:?}: {accepted} accepted of {} calls, and of 1,200 possible",
                api.cap,
                calls.len()
            );
            assert_eq!(backlog.not_succeeded(), 0);
            // A few busy tenants each learn a rate of their own, and take each other's calls for random rejections.
            assert!(accepted >= 900 && calls.len() <= if tenants == 3 { 2_000 } else { 1_400 });
        }
    }
}

#[tokio::test(start_paused = true)]
async fn after_one_stray_fault_bad_inputs_under_its_name_slow_nobody() {
    let backlog = Backlog::of(1);
    let (rig, is_first) = (&backlog.rig, Arc::new(Mutex::new(true)));
    let worker = backlog.worker().handler(move |input: Value, _| {
        let fails = std::mem::take(&mut *is_first.lock().unwrap()) || !input["bad"].is_null();
        async move { if fails { Err(gateway_error()) } else { Ok(()) } }
    });
    let burst = async {
        for bad in 0..5 {
            rig.start_after(20, json!({"bad": bad})).await;
            rig.start_after(1, json!({"good": bad})).await;
        }
        Vec::from_iter(numbered(1..151).map(|input| rig.start(input)))
    };
    let ((), good) = tokio::join!(backlog.tick_until(&worker, || rig.elapsed() > secs(300)), burst);
    assert!(backlog.requeues().1 > 0, "the error should have been taken for a temporary one");
    let times = Vec::from_iter(good.iter().map(|execution| backlog.end_of(*execution).unwrap().0));
    assert!(*times.iter().max().unwrap() < *times.iter().min().unwrap() + secs(3));
}

#[tokio::test(start_paused = true)]
async fn a_bad_item_in_a_batch_is_not_taken_for_the_overload_that_fails_whole_calls() {
    let backlog = Backlog::of(600);
    let one_a_second =
        Habits { call_time: secs(0.1), ..Habits::new(Limit::TokenBucket { per_second: 1.0 }, Signal::Unknown) };
    let remote = Remote::new(one_a_second, 1);
    let worker = backlog.worker().batch_size(5).batch_handler(move |tasks: Vec<(Value, Context)>| {
        let call = remote.clone().call(None);
        let answer = |(input, _): &(Value, Context)| match input["number"].as_u64().unwrap() % 10 {
            0 => Err(Failure::thrown("BadThing", "", "")),
            _ => Ok(()),
        };
        async move { call.await.map(|()| Vec::from_iter(tasks.iter().map(answer))) }
    });
    backlog.drain(&worker, HOUR / 2).await;
    let errors = Vec::from_iter(backlog.executions.iter().filter_map(|execution| backlog.end_of(*execution)?.1));
    assert_eq!((errors.len(), backlog.not_succeeded()), (60, 60));
    let item = backlog.rig.item(backlog.rig.stack.activity.as_str());
    assert_eq!(item["evidence"]["errors"]["BadThing"]["overload"], Value::Null);
}

//! Limits where they meet each other, an operator and a damaged table.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};

use super::backlog::{Backlog, STARTER};
use super::calls::{Calls, shortest_gap};
use super::network::{DENY, Op};
use super::overrides::{rate, set_at, slots};
use super::queues::Queues;
use super::rig::{EPOCH, Rig, assert_mentions, secs};
use super::simulation::most_at_once;
use crate::handler::{Context, Failure};
use crate::model::ErrorKind;
use crate::stand_in::execution::Step;

fn set_pace(rig: &Rig, id: &str, per_second: f64) {
    let pace =
        json!({"per_second": per_second, "ceiling": per_second, "has_long_window": false, "throttled_at": EPOCH});
    rig.edit_item(id, |item| item.back_pressure.scope.pacing.pace = serde_json::from_value(pace).unwrap());
}

#[tokio::test(start_paused = true)]
async fn an_activity_that_moves_under_a_named_limit_forgets_its_own_pace() {
    let (queues, calls) = (Queues::new(&json!({"tasks_per_second": 5}), &[1]), Calls::new());
    queues.fill(0, 100, 0.0);
    let id = "arn:aws:states:us-east-1:123456789012:activity:queue-0";
    set_pace(&queues.rig, id, 0.02);
    queues.tick(&calls.serve(queues.worker.clone()), secs(1)).await;
    assert_eq!((calls.within(0..21).len(), &queues.rig.item(id)["pace"]), (100, &Value::Null));
}

#[tokio::test(start_paused = true)]
async fn a_low_override_teaches_the_pace_nothing() {
    // The one throttle comes before the override, or under it.
    for throttled_from in [2, 30] {
        let (backlog, calls) = (Backlog::of(3_000), Calls::new());
        let (rig, record, has_throttled) = (&backlog.rig, calls.clone(), Arc::new(AtomicBool::new(false)));
        let (id, from) = (rig.stack.activity.as_str(), rig.began + secs(throttled_from));
        let worker = backlog.worker().tasks_per_second(10.0).handler(move |input: Value, _| {
            record.record(&input);
            let is_throttled = tokio::time::Instant::now() >= from && !has_throttled.swap(true, Ordering::Relaxed);
            async move { if is_throttled { Err(Failure::retry_after(secs(1), "429")) } else { Ok(()) } }
        });
        let operator = async {
            set_at(rig, id, 5, rate(0.2), None).await;
            sleep_until(rig.began + secs(60)).await;
            rig.edit_item(id, |item| item.back_pressure.scope.operator.overrides = Default::default());
        };
        tokio::join!(backlog.drain(&worker, secs(1)), operator);
        assert!(calls.within(80..140).len() >= 599, "{}", calls.within(80..140).len());
    }
}

#[tokio::test(start_paused = true)]
async fn each_value_of_an_override_has_its_own_end() {
    let (backlog, calls) = (Backlog::on(STARTER, vec![json!({"seconds": 1}); 300]), Calls::new());
    let (rig, id) = (&backlog.rig, backlog.rig.stack.activity.as_str());
    set_at(rig, id, 0, slots(2), None).await;
    set_at(rig, id, 0, rate(1.0), Some(10)).await;
    backlog.drain(&calls.serve(backlog.worker().concurrency(20)), secs(1)).await;
    assert_eq!((calls.within(0..10).len(), calls.most_at_once()), (10, 2));
    assert!(calls.within(10..20).len() > 17);
}

#[tokio::test(start_paused = true)]
async fn late_timers_do_not_lower_a_high_rate_under_an_override() {
    let (rig, calls) = (Rig::new(), Calls::new());
    rig.start_many(4_000, &json!({}));
    set_at(&rig, rig.stack.activity.as_str(), 0, slots(1_000), None).await;
    // Tokio's timers end on the next whole millisecond.
    rig.invoke(calls.serve(rig.worker().table("limits").tasks_per_second(700.0).max_pollers(100))).await.unwrap();
    // No second may hold more than 700 starts, so each of the three can lose that millisecond.
    assert!((2_097..=2_100).contains(&calls.within(1..4).len()), "{}", calls.within(1..4).len());
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_keeps_the_gap_of_a_slow_pace() {
    let (backlog, calls) = (Backlog::of(100), Calls::new());
    set_pace(&backlog.rig, backlog.rig.stack.activity.as_str(), 1.0 / 45.0);
    // The first invocation's last poll is at 60 s, as the second begins. Each call raises the pace a little.
    backlog.drain(&calls.serve(backlog.worker().task_time(secs(170))), secs(61)).await;
    let first = calls.within(0..100);
    assert!(first.len() >= 3 && shortest_gap(&first[..3]) >= secs(18), "{first:?}");
}

#[tokio::test(start_paused = true)]
async fn absurd_costs_hold_the_queue_for_ten_minutes_in_all_and_resume_clears_them() {
    for (resumed_at, goes_on_by) in [(None, 680), (Some(100), 130)] {
        let (backlog, calls) = (Backlog::of(9_000), Calls::new());
        let (rig, record, began) = (&backlog.rig, calls.clone(), backlog.rig.began);
        let worker =
            backlog.worker().units_per_minute(60_000.0).units_key("/tokens").handler(move |input: Value, _| {
                record.record(&input);
                async move {
                    sleep(secs(3)).await;
                    Ok(json!({"tokens": if (10..13).contains(&began.elapsed().as_secs()) { 1.8e12 } else { 100.0 }}))
                }
            });
        let operator = async {
            let Some(second) = resumed_at else { return };
            sleep(secs(second)).await;
            rig.resume(rig.stack.activity.as_str());
        };
        tokio::join!(backlog.drain(&worker, secs(goes_on_by)), operator);
        let [held, later] = [14..100, goes_on_by..goes_on_by + 10].map(|seconds| calls.within(seconds).len());
        assert!(held == 0 && later >= 95, "{held} {later}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pointer_that_finds_no_units_stops_the_claiming_until_it_is_changed() {
    let (rig, calls) = (Rig::new(), Calls::new());
    rig.start_many(30, &json!({"usage": {"input_tokens": 90, "output_tokens": 10}}));
    let worker = calls.serve(rig.worker().table("limits").units_per_minute(6_000.0).units_key("/usage/total_tokens"));
    for _ in 0..2 {
        let error = rig.invoke(worker.clone()).await.unwrap_err();
        assert_eq!((error.kind(), calls.all().len()), (ErrorKind::InvalidSettings, 10));
        assert_mentions(error, &["WORKER_UNITS_KEY", "/usage/total_tokens"]);
    }
    let mended = worker.units_key("/usage/input_tokens, /usage/output_tokens, /usage/cached_tokens");
    assert_eq!(rig.invoke(mended).await.unwrap().succeeded, 20);
    assert!(shortest_gap(&calls.all()[10..]) >= secs(0.99));
}

#[tokio::test(start_paused = true)]
async fn the_table_gets_a_new_detail_under_the_same_reason() {
    let (rig, calls) = (Rig::new(), Calls::new());
    let id = rig.stack.activity.as_str();
    rig.start_many(9, &json!({"seconds": 100}));
    let operator = async {
        set_at(&rig, id, 30, slots(2), None).await;
        assert_eq!(rig.item(id)["holdup"]["detail"], "all 3 slots are in use");
        sleep(secs(30)).await;
        assert_eq!(rig.item(id)["holdup"]["detail"], "all 2 slots are in use");
    };
    tokio::join!(rig.invoke(calls.serve(rig.worker().table("limits").concurrency(3))), operator).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_was_a_standby_takes_a_deleted_lease_again() {
    let (backlog, calls) = (Backlog::on(STARTER, vec![json!({"seconds": 1}); 2_000]), Calls::new());
    let rig = &backlog.rig;
    let operator = async {
        sleep(secs(210)).await;
        rig.stack.stand_in.with(|model, _| model.table.by_id.remove(rig.stack.activity.as_str()));
        let before = rig.network.calls(Op::TableWrite).len();
        sleep(secs(29)).await;
        rig.network.calls(Op::TableWrite).len() - before
    };
    let worker = calls.serve(backlog.worker().concurrency(3));
    let ((), writes) = tokio::join!(backlog.drain(&worker, secs(200)), operator);
    assert!(writes < 10 && calls.within(220..239).len() > 50, "{writes} writes");
}

#[tokio::test(start_paused = true)]
async fn a_stored_value_that_no_setting_could_have_is_an_error_that_names_the_item() {
    for (name, value) in [
        ("limit_override", json!({"units_per_minute": 0})),
        ("limit_override", json!({"tasks_per_second": -1})),
        ("limit_override", json!({"concurrency": 0})),
        ("pace", json!({"per_second": 0, "has_long_window": false, "throttled_at": EPOCH})),
    ] {
        let rig = Rig::new();
        let (id, task) = (rig.stack.activity.as_str(), rig.start(json!({})));
        rig.edit_item(id, |_| ());
        rig.stack.stand_in.with(|model, _| model.table.by_id.get_mut(id).unwrap()[name] = value);
        let error = rig.invoke(rig.worker().table("limits").units_key("/n")).await.unwrap_err();
        assert_mentions(error, &[id, &format!("damaged at {name}")]);
        assert_eq!(rig.picked_up(task), None);
    }
}

#[tokio::test(start_paused = true)]
async fn under_a_named_limit_only_the_large_inputs_of_one_call_are_in_hand() {
    let queues = Queues::new(&json!({"tasks_per_second": 0.2}), &[1]);
    let input = json!("x".repeat(250_000)).to_string();
    (0..120).for_each(|_| _ = queues.rig.start_on(&queues.machines[0], &input));
    let worker = queues.worker.clone().concurrency(500).batch_size(500);
    let worker = worker.batch_handler(async |tasks: Vec<(Value, Context)>| Ok(vec![Ok(()); tasks.len()]));
    assert_eq!(queues.rig.invoke(worker).await.unwrap().succeeded, 120);
    let in_hand = queues.rig.stack.stand_in.with(|model, _| {
        let own = model.executions.iter().filter(|it| it.machine.arn == queues.machines[0]);
        let spans = own.map(|it| match it.history[..] {
            [_, (received, Step::Started { .. }), (reported, _)] => (received, reported),
            _ => panic!("{:?}", it.history),
        });
        most_at_once(spans)
    });
    // A call takes 6 MB, which is 23 of them. The next one's are claimed while those are reported.
    assert!(in_hand <= 2 * 23, "{in_hand}");
}

#[tokio::test(start_paused = true)]
async fn the_holder_of_a_named_limit_tries_an_activity_again_that_a_denial_had_stopped() {
    let (queues, calls) = (Queues::new(&json!({"concurrency": 2}), &[1, 1]), Calls::new());
    let executions = [queues.start(0, 0.0), queues.start(1, 0.0)];
    queues.rig.network.spoil(Op::Poll, DENY, 1);
    let error = queues.rig.run_for(calls.serve(queues.worker.clone()), 100).await.unwrap_err();
    assert_mentions(error, &["states:GetActivityTask"]);
    let mut seconds = executions.map(|id| queues.rig.picked_up(id).map(|at| at.as_secs()));
    seconds.sort();
    assert_eq!(seconds, [Some(0), Some(60)]);
}

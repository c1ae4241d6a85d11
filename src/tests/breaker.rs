//! The breaker with requeue: bad releases, runs of bad inputs, and a vendor that hangs.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, SAMPLE, STARTER};
use super::last_polls::SHORT_TIMEOUT;
use super::rig::{Logs, Rig, assert_mentions, secs};
use crate::config::PollMode;
use crate::handler::{Context, Failure};
use crate::model::Stopped;

fn thrown(name: &str) -> Failure {
    Failure::thrown(name, "", "as the test wants")
}

/// Takes 200 ms, and throws what its input names.
async fn picky(input: Value, _: Context) -> Result<(), Failure> {
    sleep(secs(0.2)).await;
    input["throw"].as_str().map_or(Ok(()), |name| Err(thrown(name)))
}

async fn assert_survives_bad_release(hangs: bool, minutes: u32) {
    for (executions, slots) in [(40, 3), (40, 64), (1_000, 3), (1_000, 64)] {
        // Ten hours take long to simulate, and the two machines have the same rules.
        for machine in if minutes > 10 { &[STARTER][..] } else { &[STARTER, SAMPLE] } {
            let backlog = Backlog::on(machine, vec![json!({}); executions]);
            let rolled_back = Instant::now() + secs(minutes * 60);
            let worker = backlog.worker().concurrency(slots).handler(move |_: Value, _| async move {
                let is_bad = Instant::now() < rolled_back;
                sleep(if is_bad && hangs { Duration::MAX } else { secs(0.2) }).await;
                if is_bad { Err(thrown("KeyError")) } else { Ok(()) }
            });
            backlog.drain(&worker, secs(minutes * 60 + 1_800)).await;
            let requeues = backlog.requeues();
            println!("hangs {hangs}, {minutes} min, {executions} executions, {slots} slots: requeues {requeues:?}");
            assert_eq!(backlog.not_succeeded(), 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_that_throws_fails_no_execution() {
    assert_survives_bad_release(false, 10).await;
    assert_survives_bad_release(false, 600).await;
}

#[tokio::test(start_paused = true)]
async fn a_release_that_hangs_fails_no_execution() {
    assert_survives_bad_release(true, 10).await;
    assert_survives_bad_release(true, 600).await;
}

#[tokio::test(start_paused = true)]
async fn a_good_task_behind_30_bad_inputs_starts_within_5_minutes_and_behind_1000_within_an_hour() {
    for (bad, error, longest) in [(30, "KeyError", 300), (1_000, "KeyError", 3_600), (30, "InvalidOrder", 10)] {
        for (slots, rate) in [(3, 5.0), (64, 100_000.0)] {
            let inputs = vec![json!({"throw": error}); bad].into_iter().chain([json!({})]);
            let backlog = Backlog::on(STARTER, inputs);
            let good = backlog.executions[bad];
            let worker = backlog.worker().concurrency(slots).tasks_per_second(rate);
            let is_enough = || backlog.has_succeeded(good) || backlog.rig.elapsed() > secs(longest);
            backlog.drain_until(&worker.breaker_ignore("InvalidOrder").handler(picky), is_enough).await;
            let started = backlog.rig.picked_up(good);
            println!("behind {bad} of {error}, {slots} slots: started after {started:?}");
            assert!(backlog.has_succeeded(good) && started <= Some(secs(longest)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn so_it_does_behind_30_if_the_functions_timeout_leaves_only_seconds_for_polls() {
    for slots in [3, 64] {
        let bad = (0..30).map(|number| json!({"throw": "KeyError", "number": number}));
        let backlog = Backlog::on(STARTER, bad.chain([json!({})]));
        let (rig, worker) = (&backlog.rig, backlog.worker().concurrency(slots).handler(picky));
        while !backlog.has_succeeded(30) && rig.elapsed() < secs(36_000) {
            let invocation = rig.invoke_with(worker.clone(), json!({}), Some(secs(SHORT_TIMEOUT)));
            tokio::join!(invocation, sleep(secs(120))).0.unwrap();
        }
        println!("{slots} slots: started after {:?}", rig.picked_up(30));
        assert!(backlog.has_succeeded(30) && rig.picked_up(30) < Some(secs(900)));
    }
}

#[tokio::test(start_paused = true)]
async fn with_a_quarter_of_the_inputs_bad_the_good_ones_keep_their_pace() {
    for slots in [3, 64] {
        let mut times = Vec::new();
        for failures in [10, 0] {
            let mut random = fastrand::Rng::with_seed(3);
            let is_bad = Vec::from_iter((0..4_000).map(|_| random.u8(..4) == 0));
            let inputs = is_bad.iter().map(|is_bad| if *is_bad { json!({"throw": "KeyError"}) } else { json!({}) });
            let backlog = Backlog::on(STARTER, inputs);
            backlog
                .drain(&backlog.worker().concurrency(slots).breaker_failures(failures).handler(picky), secs(600))
                .await;
            let good = Vec::from_iter((0..4_000).filter(|index| !is_bad[*index]));
            assert!(good.iter().all(|execution| backlog.has_succeeded(*execution)));
            times.push(good.iter().filter_map(|execution| backlog.rig.picked_up(*execution)).max().unwrap());
        }
        let share = times[1].as_secs_f64() / times[0].as_secs_f64();
        println!("a quarter bad, {slots} slots: {:.0}% of the pace without a breaker", share * 100.0);
        assert!(share >= 0.8);
    }
}

#[tokio::test(start_paused = true)]
async fn a_queue_of_only_bad_inputs_is_held_with_its_error_named_until_that_is_ignored() {
    let backlog = Backlog::on(STARTER, vec![json!({"throw": "KeyError"}); 40]);
    let rig = &backlog.rig;
    backlog.drain(&backlog.worker().handler(picky), secs(3_600)).await;
    assert!(backlog.executions.iter().all(|execution| rig.ending(*execution).is_none()));
    let item = rig.stack.stand_in.with(|model, _| model.table.get(rig.stack.activity.as_str()));
    assert_eq!(item["breaker_error"], "KeyError");
    assert!(rig.metrics.lock().unwrap().iter().any(|(_, line)| line.contains("probe failed with KeyError")));

    backlog.drain(&backlog.worker().breaker_ignore("KeyError").handler(picky), secs(7_200)).await;
    assert!(backlog.executions.iter().all(|execution| rig.failure(*execution).0 == "KeyError"));
}

#[tokio::test(start_paused = true)]
async fn quick_failures_among_slow_successes_open_nothing() {
    let rig = Rig::new();
    let logs = Logs::capture();
    for number in 0..2_000 {
        rig.start(if number % 5 == 0 {
            json!({"fail": {"error": "Worker.Panicked"}})
        } else {
            json!({"delay_ms": 6_000})
        });
    }
    let summary = rig.invoke(rig.worker().breaker_failures(10)).await.unwrap();
    assert_eq!((summary.received, logs.with("paused").len()), (2_000, 0));
}

#[tokio::test(start_paused = true)]
async fn tasks_that_are_revoked_after_their_time_open_it() {
    let retry = json!([{"ErrorEquals": ["States.ALL"], "MaxAttempts": 1_000}]);
    for (state_timeout, opens) in [(45, true), (5, false)] {
        let rig = Rig::with_state(json!({"TimeoutSeconds": state_timeout, "Retry": retry}));
        rig.start_many(100, &json!({"delay_ms": 86_400_000}));
        let summary = rig.invoke(rig.worker().concurrency(10).breaker_failures(10)).await.unwrap();
        assert_eq!(summary.stopped == Stopped::Paused, opens);
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_falls_into_a_poll_during_a_pause_is_requeued_or_waits_and_runs_only_if_the_pause_is_long() {
    // Whether it requeues, the pause, and how the second task's first try ends and when.
    for (requeues, pause, error, at) in [
        (true, 300, Some("Worker.Requeued"), 2),
        (true, 5, Some("Worker.Requeued"), 2),
        (false, 50, None, 51),
        (false, 300, None, 2),
    ] {
        let rig = Rig::new();
        let began = rig.began;
        let worker = rig.worker().poll_mode(PollMode::Wait).min_pollers(2).requeue(requeues);
        let worker = worker.handler(move |wait: u32, _| async move {
            match wait {
                0 => Ok(began.elapsed().as_secs()),
                _ => {
                    sleep(secs(1)).await;
                    Err(Failure::retry_after(secs(wait), "429"))
                }
            }
        });
        let first = rig.start(pause);
        let (summary, second) = tokio::join!(rig.invoke(worker), rig.start_after(2, json!(0)));
        match error {
            Some(error) => assert_eq!([rig.failure(first).0, rig.failure(second).0], [error; 2]),
            None => assert_eq!(rig.output(second), at.to_string()),
        }
        assert_eq!(summary.unwrap().requeued, if requeues { 2 } else { 0 });
        if requeues {
            assert_eq!(rig.failure(first).1, "Worker.Retryable: 429");
            assert_mentions(rig.failure(second).1, &["the handler was not called"]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_pause_that_lasts_for_minutes_is_counted_for_the_alarm() {
    for (wait, is_counted) in [(30, false), (300, true)] {
        let rig = Rig::new();
        rig.start(wait);
        let worker = rig.worker().handler(async |wait: u32, _| Err::<(), _>(Failure::retry_after(secs(wait), "429")));
        rig.invoke(worker).await.unwrap();
        assert_eq!(rig.metrics.lock().unwrap().iter().any(|(_, line)| line.contains(r#""Paused":1"#)), is_counted);
    }
}

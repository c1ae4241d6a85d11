//! What the holders note for `status`: the recent rate, what bound it, and the failures.

use serde_json::Value;
use tokio::time::sleep;

use super::backlog::Backlog;
use super::rig::secs;
use crate::handler::Failure;
use crate::lease::Recent;
use crate::worker::Builder;

/// Looks every 47 s, over several hand-overs, and holds the time left against the truth. Returns the last look.
async fn with_steady_tasks(tasks: usize, seconds_each: u32, limit: fn(Builder) -> Builder) -> Recent {
    let backlog = Backlog::of(tasks);
    let worker = limit(backlog.worker()).handler(move |input: Value, _| async move {
        sleep(secs(seconds_each)).await;
        let is_bad = input["number"].as_u64().unwrap().is_multiple_of(50);
        if is_bad { Err(Failure::new("InvalidOrder", "")) } else { Ok(()) }
    });
    let rig = &backlog.rig;
    let look = async {
        let mut looks = Vec::new();
        loop {
            sleep(secs(47)).await;
            let left = backlog.executions.iter().filter(|execution| rig.ending(**execution).is_none()).count();
            if left < tasks / 10 {
                break;
            }
            let recent: Recent =
                serde_json::from_value(rig.item(rig.stack.activity.as_str())["recent"].take()).unwrap();
            looks.push((rig.elapsed(), left as f64 / recent.rate(rig.host(None).clock.now()).unwrap(), recent));
        }
        while backlog.is_running() {
            sleep(secs(1)).await;
        }
        (looks, rig.elapsed())
    };
    let ((mut looks, end), ()) = tokio::join!(look, backlog.drain(&worker, secs(7_200)));
    assert!(looks.len() > 10);
    for (at, seconds_left, _) in &looks {
        let truth = (end - *at).as_secs_f64();
        assert!((seconds_left / truth - 1.0).abs() < 0.25, "at {at:?}: {seconds_left} s, and in truth {truth} s");
    }
    looks.pop().unwrap().2
}

#[tokio::test(start_paused = true)]
async fn the_time_left_is_within_a_quarter_and_the_limit_that_binds_is_named() {
    let by_rate = with_steady_tasks(1_500, 1, |worker| worker.tasks_per_second(2.0)).await;
    let by_slots = with_steady_tasks(600, 4, |worker| worker.concurrency(3)).await;
    assert_eq!([&by_rate, &by_slots].map(|it| it.main_blocked_reason().unwrap().0), ["rate", "concurrency"]);
    assert_eq!(Vec::from_iter(by_rate.failures().0.into_keys()), ["InvalidOrder"]);
}

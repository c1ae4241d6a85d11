//! What `status` says, held against the truth.

use serde_json::json;
use tokio::time::sleep;

use super::backlog::numbered;
use super::observed::{Observed, more_inputs, of_tenant};
use super::rig::secs;
use crate::config::Limits;
use crate::lease::{Pause, ScopeState};
use crate::worker::Builder;

#[tokio::test(start_paused = true)]
async fn the_time_left_is_within_a_quarter_with_steady_arrivals_and_the_limit_is_named() {
    type Case = (usize, u32, fn(Builder) -> Builder, f64, [u32; 3], &'static str);
    let cases: [Case; 4] = [
        (1_500, 1, |worker| worker.tasks_per_second(4.0), 0.7, [75, 290, 470], "at its limit of 4 a second"),
        (20_000, 1, |worker| worker.tasks_per_second(25.0), 0.1, [75, 500, 1_100], "at its limit of 25 a second"),
        (150, 4, |worker| worker.concurrency(3), 5.0, [75, 150, 220], "at its limit of 3 at once"),
        (90, 50, |worker| worker.concurrency(2), 80.0, [900, 1_500, 2_400], "at its limit of 2 at once"),
    ];
    for (tasks, seconds_each, limit, period, seconds, words) in cases {
        let queue = Observed::new(numbered(0..tasks), seconds_each, limit);
        let (looks, end) = queue.observe((period, more_inputs()), seconds, || queue.waiting() <= 1).await;
        for look in looks {
            look.assert_state("draining", &[words]);
            look.assert_ends_at_about(end);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_queue_gets_a_time_soon_after_a_burst() {
    let queue = Observed::new(numbered(0..60), 50, |worker| worker.concurrency(2));
    let (looks, end) = queue.observe((1.0, std::iter::empty()), [240, 700], || queue.waiting() == 0).await;
    looks.iter().for_each(|look| look.assert_ends_at_about(end));
}

#[tokio::test(start_paused = true)]
async fn other_tenants_tasks_that_leave_at_once_do_not_shorten_the_time() {
    let limit = |worker: Builder| worker.group_key("/tenant").group_tasks_per_second(2.0);
    let queue = Observed::new(of_tenant("large", numbered(0..4_000)), 1, limit);
    let others = more_inputs().zip(0..).map(|(input, n)| json!({"tenant": n % 5, "number": input["number"]}));
    let (looks, end) = queue.observe((0.5, others), [310, 700, 1_100], || queue.waiting() <= 1).await;
    for look in looks {
        look.assert_state("draining", &["at a tenant's limit"]);
        look.assert_ends_at_about(end);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_that_grows_gets_no_time() {
    for (period, code) in [(0.3, "growing"), (0.48, "level")] {
        let queue = Observed::new(numbered(0..300), 1, |worker| worker.tasks_per_second(2.0));
        for look in queue.observe((period, more_inputs()), [75, 290], || true).await.0 {
            look.assert_state(code, &["at its limit of 2 a second", "`limit sample --tasks-per-second N "]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_behind_its_breaker_is_counted_and_named_while_others_go_on() {
    let broken = (0..20).map(|number| json!({"tenant": "a b", "number": number, "error": "AuthenticationError"}));
    let queue = Observed::new(broken, 1, |worker| worker.group_key("/tenant").concurrency(2));
    let seconds = [45, 70, 100, 130, 260, 420, 900];
    for look in queue.observe((3.0, of_tenant("fine", more_inputs())), seconds, || true).await.0 {
        look.assert_state("tenant_paused", &["AuthenticationError", "`resume sample --group 'a b' "]);
        let oldest = look.status["oldest"].as_array().unwrap();
        assert_eq!(oldest.len(), 10);
        assert!(oldest.iter().all(|it| it["seconds"] == look.at.as_secs()), "{oldest:?}");
        assert!(oldest.iter().any(|it| it["last_error"] == "AuthenticationError"), "{oldest:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn tasks_that_the_worker_has_claimed_ahead_are_waiting_and_not_running() {
    let inputs = ["a", "b", "c"].into_iter().flat_map(|tenant| of_tenant(tenant, numbered(0..20)));
    let queue = Observed::new(inputs, 10, |worker| worker.group_key("/tenant").concurrency(3));
    for look in queue.looks([25, 65, 125]).await {
        assert_eq!(look.status["running"], 3);
    }
}

#[tokio::test(start_paused = true)]
async fn the_ten_oldest_of_a_large_backlog_are_named_when_no_worker_comes() {
    let mut queue = Observed::new([], 1, |worker| worker);
    let idle = queue.look().await;
    idle.assert_state("ok", &[]);
    assert_eq!([&idle.status["blocked"], &idle.status["seconds_left"]], [&json!(null), &json!(0)]);

    for number in 0..1_000 {
        queue.backlog.add(numbered(number..number + 1));
        sleep(secs(1)).await;
    }
    let look = queue.look().await;
    look.assert_state("no_worker", &["schedule"]);
    let ages = Vec::from_iter(look.status["oldest"].as_array().unwrap().iter().map(|it| it["seconds"].clone()));
    assert_eq!(ages, Vec::from_iter((991..=1_000).rev()));
}

#[tokio::test(start_paused = true)]
async fn failures_are_told_apart_by_what_becomes_of_them() {
    let failing = |error: &'static str| (0..).map(move |number| json!({"number": number, "error": error}));
    let queue = Observed::new([], 1, |worker| worker);
    let (looks, _) = queue.observe((2.0, failing("InvalidOrder")), [100], || true).await;
    looks[0].assert_state("failing", &["InvalidOrder", "`redrive --error InvalidOrder --worker shop-worker`"]);

    let queue = Observed::new(failing("KeyError").take(100), 1, |worker| worker.concurrency(4));
    queue.looks([20, 400]).await.iter().for_each(|look| look.assert_state("breaker", &["KeyError", "`resume sample "]));

    let queue = Observed::new(failing("RateLimitError").take(1), 1, |worker| worker);
    let (looks, _) = queue.observe((3.0, more_inputs()), [900], || true).await;
    looks[0].assert_state("retrying", &["1 task is waiting for a retry, after RateLimitError"]);
}

#[tokio::test(start_paused = true)]
async fn a_burst_on_top_of_a_stream_is_not_called_growth() {
    let queue = Observed::new(numbered(0..700), 1, |worker| worker.tasks_per_second(5.0));
    queue.observe((0.5, more_inputs()), [30, 50], || true).await.0.iter().for_each(|it| it.assert_state("burst", &[]));

    let queue = Observed::new(numbered(0..90), 50, |worker| worker.concurrency(4));
    let (looks, end) = queue.observe((80.0, more_inputs()), [330], || queue.waiting() <= 1).await;
    looks[0].assert_ends_at_about(end);
}

#[tokio::test(start_paused = true)]
async fn after_an_operators_change_the_old_rate_counts_no_longer() {
    type Change = fn(&mut ScopeState, u64);
    let changes: [(Change, &str); 3] = [
        (
            |scope, now| {
                scope.operator.overrides.set(Limits { tasks_per_second: Some(1.0), ..Limits::default() }, None, now)
            },
            "1 a second",
        ),
        (
            |scope, now| scope.operator.overrides.set(Limits { concurrency: Some(2), ..Limits::default() }, None, now),
            "2 at once",
        ),
        (|scope, now| scope.operator.pause = Some(Pause::by_operator(Some(now + 15_000))), "its limit of 8 a second"),
    ];
    for (change, words) in changes {
        let queue = Observed::new(numbered(0..2_500), 1, |worker| worker.tasks_per_second(8.0));
        let rig = &queue.backlog.rig;
        let operate = async {
            sleep(secs(86)).await;
            rig.edit_item(rig.stack.activity.as_str(), |item| {
                change(&mut item.back_pressure.scope, rig.host(None).clock.now());
                item.forget_rate();
            });
        };
        let observe = queue.observe((1.0, std::iter::empty()), [90, 98, 114, 170], || queue.waiting() == 0);
        let ((looks, end), ()) = tokio::join!(observe, operate);
        looks.iter().filter(|it| !it.status["seconds_left"].is_null()).for_each(|it| it.assert_ends_at_about(end));
        assert!(looks.iter().all(|look| !look.text.contains("the API's pace")));
        looks[3].assert_state("draining", &[words]);
    }
}

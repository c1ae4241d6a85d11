//! Limits that an operator changes while workers run.

use serde_json::json;
use tokio::time::sleep_until;

use super::backlog::{Backlog, STARTER};
use super::calls::{Calls, shortest_gap};
use super::rig::{EPOCH, Logs, Rig, assert_mentions, secs};
use crate::config::{Limits, PollMode};

pub(super) fn slots(concurrency: usize) -> Limits {
    Limits { concurrency: Some(concurrency), ..Limits::default() }
}

pub(super) fn rate(tasks_per_second: f64) -> Limits {
    Limits { tasks_per_second: Some(tasks_per_second), ..Limits::default() }
}

/// At this second of the test, and until that one.
pub(super) async fn set_at(rig: &Rig, id: &str, second: u32, limits: Limits, until: Option<u64>) {
    sleep_until(rig.began + secs(second)).await;
    let until = until.map(|second| EPOCH + second * 1_000);
    rig.edit_item(id, |item| {
        item.back_pressure.scope.operator.overrides.set(limits, until, EPOCH + u64::from(second) * 1_000)
    });
}

#[tokio::test(start_paused = true)]
async fn concurrency_follows_within_10_seconds_down_and_up_and_outlasts_hand_overs_and_a_deploy() {
    let backlog = Backlog::on(STARTER, (0..2_500).map(|n| json!({"seconds": 2 + n % 25})));
    let (rig, calls, logs) = (&backlog.rig, Calls::new(), Logs::capture());
    let id = rig.stack.activity.as_str();
    let operator = async {
        set_at(rig, id, 50, slots(2), None).await;
        set_at(rig, id, 700, slots(30), Some(1_000)).await;
    };
    let deploys = async {
        backlog.drain(&calls.serve(backlog.worker().concurrency(8)), secs(300)).await;
        backlog.drain(&calls.serve(backlog.worker().concurrency(5)), secs(1_100)).await;
    };
    tokio::join!(operator, deploys);
    let most = [0..50, 60..700, 700..710, 710..1_000, 1_010..1_200].map(|seconds| calls.most_at_a_start(seconds));
    assert_eq!(most, [8, 2, 30, 30, 5]);
    assert_eq!(calls.all().len(), 2_500 - backlog.not_succeeded(), "a task was cancelled or run twice");
    assert_mentions(&logs.with("an operator has set")[0], &["concurrency 2 (deployed: 8)"]);
}

#[tokio::test(start_paused = true)]
async fn the_rate_follows_within_10_seconds_down_and_up_and_outlasts_hand_overs() {
    for deployed in [Some(5.0), None] {
        let backlog = Backlog::on(STARTER, vec![json!({"seconds": 1}); 12_000]);
        let (rig, calls) = (&backlog.rig, Calls::new());
        let id = rig.stack.activity.as_str();
        let operator = async {
            set_at(rig, id, 20, rate(0.02), None).await;
            set_at(rig, id, 620, rate(20.0), None).await;
        };
        let worker = deployed.into_iter().fold(backlog.worker(), |worker, rate| worker.tasks_per_second(rate));
        let worker = calls.serve(worker);
        tokio::join!(operator, backlog.drain(&worker, secs(840)));
        let (slow, fast) = (calls.within(30..620), calls.within(630..830));
        assert!(shortest_gap(&slow) >= secs(50) && slow.len() >= 9, "{slow:?}");
        assert!(shortest_gap(&fast) >= secs(0.05) && fast.len() >= 3_800, "{}", fast.len());
        assert_eq!(calls.all().len(), 12_000 - backlog.not_succeeded(), "a task was cancelled or run twice");
    }
}

#[tokio::test(start_paused = true)]
async fn tasks_that_fall_into_polls_from_before_the_change_wait_for_the_new_limit() {
    for (limits, gap) in [(slots(1), 5), (rate(0.125), 8)] {
        let (rig, calls) = (Rig::new(), Calls::new());
        let worker = calls.serve(rig.worker().table("limits").poll_mode(PollMode::Wait).min_pollers(8));
        let operator = async {
            set_at(&rig, rig.stack.activity.as_str(), 5, limits, None).await;
            sleep_until(rig.began + secs(15)).await;
            rig.start_many(8, &json!({"seconds": 5}));
        };
        let (summary, ()) = tokio::join!(rig.run_for(worker, 200), operator);
        assert_eq!(summary.unwrap().succeeded, 8);
        assert!(shortest_gap(&calls.all()) >= secs(gap) && calls.within(15..75).len() == 8, "{:?}", calls.all());
    }
}

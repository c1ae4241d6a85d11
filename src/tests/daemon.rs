//! A worker with no deadline, and its graceful stop.

use serde_json::json;

use super::network::{DENY, ERROR_500, Op};
use super::rig::{ALWAYS, Rig, assert_about, secs};
use crate::config::PollMode;
use crate::model::{ErrorKind, Stopped};

#[tokio::test(start_paused = true)]
async fn it_never_goes_idle_and_a_task_has_no_deadline() {
    let rig = Rig::new();
    let (summary, task) =
        tokio::join!(rig.run_for(rig.worker(), 9_000), rig.start_after(4_000, json!({"delay_ms": 4_000_000})));
    let summary = summary.unwrap();
    assert_eq!((summary.stopped, summary.succeeded, summary.releases), (Stopped::Shutdown, 1, 1));
    assert_about(rig.picked_up(task).unwrap(), 4_000);
}

#[tokio::test(start_paused = true)]
async fn a_stop_in_mid_poll_releases_the_poll_or_waits_it_out() {
    for (mode, seconds) in [(PollMode::Release, 10), (PollMode::Wait, 60)] {
        let rig = Rig::new();
        rig.run_for(rig.worker().poll_mode(mode), 10).await.unwrap();
        assert_eq!(rig.open_polls(), 0);
        assert_about(rig.elapsed(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn running_tasks_get_their_time_after_a_stop_and_the_rest_are_reported() {
    let rig = Rig::new();
    let (short, long) = (rig.start(json!({"delay_ms": 129_000})), rig.start(json!({"delay_ms": 131_000})));
    let summary = rig.run_for(rig.worker(), 100).await.unwrap();
    assert_eq!((summary.succeeded, summary.failed, rig.failure(long).0.as_str()), (1, 1, "Worker.Shutdown"));
    assert!(rig.output(short).contains("SUCCESS"));
    assert_about(rig.elapsed(), 130);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_falls_into_a_poll_after_the_stop_gets_its_full_time() {
    let rig = Rig::new();
    let worker = rig.worker().poll_mode(PollMode::Wait);
    let (summary, _) = tokio::join!(rig.run_for(worker, 1), rig.start_after(59, json!({"delay_ms": 29_000})));
    assert_eq!(summary.map(|summary| (summary.polls, summary.succeeded)).unwrap(), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn transient_errors_are_retried_for_ever_and_a_permanent_one_ends_it() {
    let rig = Rig::new();
    rig.network.spoil(Op::Poll, ERROR_500, 500);
    rig.network.spoil(Op::Success, ERROR_500, 500);
    rig.start(json!({}));
    assert_eq!(rig.run_for(rig.worker(), 3_000).await.unwrap().succeeded, 1);

    let rig = Rig::new();
    rig.network.spoil(Op::Poll, DENY, ALWAYS);
    assert_eq!(rig.invoke_with(rig.worker(), json!({}), None).await.unwrap_err().kind(), ErrorKind::PollFailed);
}

#[tokio::test(start_paused = true)]
async fn a_report_that_never_gets_through_does_not_hold_up_the_stop() {
    let rig = Rig::new();
    rig.network.spoil(Op::Success, ERROR_500, ALWAYS);
    rig.start(json!({}));
    assert_eq!(rig.run_for(rig.worker(), 100).await.unwrap_err().summary().unwrap().unreported, 1);
    assert!((secs(132)..secs(135)).contains(&rig.elapsed()), "{:?}", rig.elapsed());
}

//! What a wake-up costs the table, and what it does when the table has no room for it.

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use super::network::{Op, THROTTLE};
use super::rig::{ALWAYS, Rig, secs};
use crate::model::Stopped;

#[tokio::test(start_paused = true)]
async fn fifty_wake_ups_a_second_write_a_kilobyte_each_and_leave_a_large_lease_to_its_holder() {
    let rig = Rig::new();
    let large = json!({"from_a_later_release": "x".repeat(44_000)}).as_object().unwrap().clone();
    rig.stack.stand_in.with(|model, now| model.table.update(now, rig.stack.activity.as_str(), 0, large)).unwrap();
    let worker = rig.watching_worker().table("limits");
    let written = || rig.stack.stand_in.with(|model, _| model.table.writes.units_used);
    let wake_up = async |number: u32| {
        sleep(secs(1.0 + f64::from(number) / 50.0)).await;
        rig.start(json!({}));
        rig.invoke_with(worker.clone(), rig.wake_event(), Some(secs(300))).await.unwrap().stopped
    };
    let crowd = async {
        sleep(secs(0.9)).await;
        let before = written();
        (join_all((0..500).map(wake_up)).await, written() - before)
    };
    rig.start(json!({}));
    let (holder, (stopped, units)) = tokio::join!(rig.invoke(worker.clone()), crowd);
    assert_eq!(holder.unwrap().succeeded, 501);
    assert!(stopped.iter().all(|stopped| *stopped == Stopped::AlreadyAwake));
    assert_eq!(units, 500);
    assert!(rig.network.records().iter().all(|call| call.fault.is_none()));
}

#[tokio::test(start_paused = true)]
async fn a_wake_up_that_is_throttled_gives_up_at_once() {
    let rig = Rig::new();
    rig.network.spoil(Op::TableWrite, THROTTLE, ALWAYS);
    let summary = rig.invoke_with(rig.watching_worker().table("limits"), rig.wake_event(), Some(secs(300))).await;
    assert_eq!((summary.unwrap().stopped, rig.network.records().len()), (Stopped::AlreadyAwake, 1));
    assert!(rig.elapsed() < secs(0.1));
}

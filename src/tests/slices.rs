//! The signal to wrap up.

use serde_json::json;
use tokio::time::sleep;

use super::rig::{Rig, assert_about, secs};
use crate::handler::{Context, Failure};

async fn slice((): (), context: Context) -> Result<[bool; 2], Failure> {
    let at_first = context.should_wrap_up(secs(8));
    context.wrap_up(secs(8)).await;
    Ok([at_first, context.should_wrap_up(secs(8))])
}

#[tokio::test(start_paused = true)]
async fn it_comes_its_lead_before_the_deadline() {
    let rig = Rig::new();
    let task = rig.start(json!(null));
    rig.invoke(rig.worker().handler(slice)).await.unwrap();
    assert_eq!(rig.output(task), "[false,true]");
    assert_about(rig.elapsed(), 300 - 5 - 8);
}

#[tokio::test(start_paused = true)]
async fn in_a_long_running_worker_it_comes_only_after_a_stop() {
    let rig = Rig::new();
    let task = rig.start(json!(null));
    let stop = async {
        sleep(secs(1_000)).await;
        rig.stop.signal();
    };
    tokio::join!(rig.invoke_with(rig.worker().handler(slice), json!({}), None), stop).0.unwrap();
    assert_eq!(rig.output(task), "[false,true]");
    assert_about(rig.elapsed(), 1_000 + 30 - 8);
}

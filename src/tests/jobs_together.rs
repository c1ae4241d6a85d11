//! Jobs where they meet the breaker, the other limits, a slow table and the quotas.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::calls::Calls;
use super::job_rig::{JobRig, failed};
use super::network::{DENY, Effect, Op, THROTTLE};
use super::queues::LIMIT_ID;
use super::rig::{ALWAYS, EPOCH, assert_mentions, secs};
use crate::jobs::Index;
use crate::stand_in::execution::Ending;
use crate::worker::{Activity, Builder};

fn lease(jobs: &JobRig) -> Value {
    jobs.rig.item(jobs.rig.stack.activity.as_str())
}

#[tokio::test(start_paused = true)]
async fn older_jobs_that_end_well_do_not_hide_a_bad_release() {
    let jobs = JobRig::shipped();
    let parents = Vec::from_iter((0..40).map(|number| jobs.start(if number < 20 { 70 + 11 * number } else { 30 })));
    let released = Instant::now() + secs(60);
    let worker = jobs.worker(20).breaker_failures(10);
    tokio::join!(jobs.deployed_for(&worker, 1_200, true), jobs.fail_jobs(300, "KeyError", |job| job.began > released));
    assert_eq!(parents.iter().filter(|parent| !jobs.has_own_output(**parent)).count(), 0);
    assert!(jobs.rig.metrics.lock().unwrap().iter().any(|(_, line)| line.contains("probe failed with KeyError")));
}

#[tokio::test(start_paused = true)]
async fn older_jobs_are_no_probes_and_a_long_probe_holds_the_queue_for_five_minutes() {
    let jobs = JobRig::shipped();
    let worker = jobs.worker(20).breaker_failures(10);
    let old = [(); 8].map(|()| jobs.start(6 * 3_600));
    jobs.deployed_for(&worker, 60, true).await;
    let new = [(); 12].map(|()| jobs.start(6 * 3_600));
    let outage = async {
        jobs.fail_jobs(25, "Outage", |job| !old.contains(&job.parent)).await;
        assert!(lease(&jobs)["breaker_pause"].is_number());
    };
    let ended = Instant::now() + secs(25);
    tokio::join!(jobs.deployed_for(&worker, 900, true), outage);
    let probes = Vec::from_iter(jobs.jobs().into_iter().filter(|job| new.contains(&job.parent) && job.ended.is_none()));
    assert!(probes[0].began < ended + secs(300), "{:?}", probes[0].began - ended);
    let next_round = probes.iter().map(|job| job.began - probes[0].began).find(|gap| *gap > secs(10));
    assert!(next_round.is_some_and(|gap| (secs(295)..secs(365)).contains(&gap)), "{next_round:?}");
}

#[tokio::test(start_paused = true)]
async fn quick_failures_among_long_jobs_open_nothing() {
    let jobs = JobRig::shipped();
    (0..400).for_each(|_| _ = jobs.start(3_600));
    let worker = jobs.worker(64).breaker_failures(10);
    tokio::join!(jobs.deployed_for(&worker, 300, true), jobs.fail_jobs(300, "KeyError", |job| job.parent % 4 == 0));
    assert!(jobs.jobs().iter().filter(|job| job.ended.is_some()).count() > 10);
    assert_eq!((jobs.slots().len(), lease(&jobs)["breaker_pause"].as_u64()), (64, None));
}

fn under_a_named_limit(jobs: &JobRig, worker: Builder) -> Builder {
    let own = Activity::new(jobs.rig.stack.activity.as_str()).state_machine(jobs.machine.as_str());
    worker.state_machine("").activity(own).limits_json(r#"{"vendor": {"tasks_per_second": 5}}"#).limit("vendor")
}

#[tokio::test(start_paused = true)]
async fn a_jobs_throttle_pauses_the_other_queues_of_its_named_limit() {
    let (jobs, calls) = (JobRig::shipped(), Calls::new());
    let [activity, machine, release] = jobs.rig.add_activity("other");
    let worker = calls.serve(under_a_named_limit(&jobs, jobs.worker(1))).throttle_errors("TooMany").watch_arns("");
    let worker = worker.activity(Activity::new(activity.as_str()).release_arn(release.as_str()));
    (0..2_000).for_each(|_| _ = jobs.rig.start_on(&machine, "{}"));
    jobs.start(3_600);
    let throttle = async {
        sleep(secs(20)).await;
        jobs.end(jobs.jobs()[0].id, failed("TooMany"));
    };
    tokio::join!(jobs.deployed_for(&worker, 180, true), throttle);
    let [before, during, after] = [0..20, 30..80, 130..150].map(|seconds| calls.within(seconds).len());
    assert!(before > 80 && during == 0 && after > 80, "{before} {during} {after}");
}

#[tokio::test(start_paused = true)]
async fn jobs_outgrow_an_old_pace_of_their_named_limit() {
    let jobs = JobRig::shipped();
    (0..50).for_each(|_| _ = jobs.start(3_600));
    let pace = json!({"per_second": 0.02, "ceiling": null, "has_long_window": false, "throttled_at": EPOCH});
    jobs.rig.edit_item(LIMIT_ID, |item| item.back_pressure.scope.pacing.pace = serde_json::from_value(pace).unwrap());
    jobs.deployed_for(&under_a_named_limit(&jobs, jobs.worker(50)), 240, true).await;
    assert_eq!(jobs.slots().len(), 50);
}

#[tokio::test(start_paused = true)]
async fn a_failure_whose_report_is_tried_again_counts_once() {
    let jobs = JobRig::shipped();
    jobs.start(3_600);
    let worker = jobs.worker(1).breaker_failures(3);
    jobs.rig.invoke(worker.clone()).await.unwrap();
    jobs.end(jobs.jobs()[0].id, failed("KeyError"));
    jobs.rig.network.spoil(Op::Failure, DENY, ALWAYS);
    for _ in 0..4 {
        sleep(secs(60)).await;
        assert_mentions(jobs.rig.invoke(worker.clone()).await.unwrap_err(), &["SendTaskFailure"]);
    }
    assert_eq!((lease(&jobs)["failures"].as_u64(), lease(&jobs)["breaker_pause"].as_u64()), (Some(1), None));
}

#[tokio::test(start_paused = true)]
async fn jobs_that_a_stalled_table_has_held_back_start_within_the_rate() {
    let jobs = JobRig::shipped();
    (0..40).for_each(|_| _ = jobs.start(3_600));
    let stall = async {
        sleep(secs(2)).await;
        jobs.rig.network.spoil(Op::TableWrite, Effect::Slow(secs(4)), 1);
    };
    tokio::join!(jobs.rig.invoke(jobs.worker(40).tasks_per_second(4.0)), stall).0.unwrap();
    let starts = Vec::from_iter(jobs.jobs().iter().map(|job| job.began));
    assert!(starts.len() == 40 && starts.windows(2).all(|pair| pair[1] - pair[0] >= secs(0.248)));
}

#[tokio::test(start_paused = true)]
async fn jobs_start_though_the_table_takes_two_seconds() {
    let jobs = JobRig::shipped();
    let parents = [(); 3].map(|()| jobs.start(10));
    let slow = |op| if matches!(op, Op::TableRead | Op::TableWrite) { Effect::Slow(secs(2)) } else { Effect::Pass };
    jobs.rig.network.follow(slow);
    jobs.deployed_for(&jobs.worker(3), 120, false).await;
    assert!(parents.iter().all(|parent| jobs.has_own_output(*parent)));
}

/// This many jobs end together, and each wakes a process. Returns the kilobytes written until all are answered.
async fn end_together(count: usize) -> (Arc<JobRig>, u64) {
    let jobs = Arc::new(JobRig::shipped());
    let parents = Vec::from_iter((0..count).map(|_| jobs.start(3_600)));
    jobs.rig.invoke(jobs.worker(count)).await.unwrap();
    jobs.jobs().iter().for_each(|job| jobs.end(job.id, Ending::Succeeded { output: "{}".to_owned() }));
    let written = || jobs.rig.stack.stand_in.with(|model, _| model.table.writes.units_used);
    let written_before = written();
    let invoke = |event: Value| {
        let jobs = jobs.clone();
        async move {
            let mut host = jobs.rig.host(Some(secs(300)));
            let network = jobs.rig.network.clone();
            host.backends.executions = Some(network.clone());
            host.table = Some(network);
            jobs.worker(count).plan().unwrap().invoke(&host, &event.to_string()).await.unwrap();
        }
    };
    JoinSet::from_iter(jobs.new_events(&mut BTreeSet::new()).into_iter().map(invoke)).join_all().await;
    while !jobs.slots().is_empty() {
        sleep(secs(60)).await;
        invoke(json!({})).await;
    }
    assert!(parents.iter().all(|parent| matches!(jobs.rig.ending(*parent), Some(Ending::Succeeded { .. }))));
    let kilobytes = written() - written_before;
    (jobs, kilobytes)
}

#[tokio::test(start_paused = true)]
async fn jobs_that_end_together_keep_to_the_quota_and_their_writes_grow_with_their_number() {
    let (_, few) = end_together(100).await;
    let (jobs, many) = end_together(1_000).await;
    let describes = Vec::from_iter(jobs.rig.network.calls(Op::DescribeJob).iter().map(|call| call.began));
    let most_in = |seconds: u32| {
        let from = |(first, at): (usize, &Instant)| describes.partition_point(|it| *it < *at + secs(seconds)) - first;
        describes.iter().enumerate().map(from).max().unwrap()
    };
    println!("{few} KB for 100 jobs and {many} KB for 1,000; {} and {} describes", most_in(1), most_in(60));
    assert!(many <= 15 * few && most_in(1) <= 250 / 3 && most_in(60) <= (250 + 600) / 3);
}

#[tokio::test(start_paused = true)]
async fn a_wake_up_whose_read_is_throttled_leaves_the_job_to_the_next_sweep() {
    let jobs = JobRig::shipped();
    let parent = jobs.start(10);
    let plan = jobs.worker(1).plan().unwrap();
    let invoke = async |event: Value| jobs.rig.invoke_plan(&plan, &event, Some(secs(300))).await.unwrap();
    invoke(json!({})).await;
    sleep(secs(11)).await;
    jobs.rig.network.spoil(Op::DescribeJob, THROTTLE, 1);
    assert_eq!(invoke(jobs.new_events(&mut BTreeSet::new()).remove(0)).await.jobs_ended, 0);
    assert!(invoke(json!({})).await.jobs_ended == 1 && jobs.has_own_output(parent));
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_a_busy_table_keeps_taken_is_freed_by_a_later_sweep() {
    let jobs = JobRig::shipped();
    let parent = jobs.start(10);
    jobs.rig.invoke(jobs.worker(1)).await.unwrap();
    sleep(secs(60)).await;
    // Freeing the slot is the write that follows the deletion of the job's item.
    let mut is_deleted = false;
    jobs.rig.network.follow(move |op| {
        is_deleted |= op == Op::TableDelete;
        if is_deleted && op == Op::TableWrite { THROTTLE } else { Effect::Pass }
    });
    jobs.rig.invoke(jobs.worker(1)).await.unwrap();
    assert!(jobs.has_own_output(parent));
    assert_eq!(jobs.slots().len(), 1);

    jobs.rig.network.follow(|_| Effect::Pass);
    jobs.deployed_for(&jobs.worker(1), 420, false).await;
    assert_eq!(jobs.slots().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn the_advice_for_a_damaged_index_loses_no_job() {
    let jobs = JobRig::shipped();
    let parents = [30, 400].map(|seconds| jobs.start(seconds));
    jobs.rig.invoke(jobs.worker(2)).await.unwrap();
    let set_jobs = |value: Value| {
        let id = Index::id(&jobs.rig.stack.activity);
        jobs.rig.stack.stand_in.with(|model, _| model.table.by_id.get_mut(&id).unwrap()["jobs"] = value);
    };
    set_jobs(json!("damaged"));
    let error = jobs.rig.invoke(jobs.worker(2)).await.unwrap_err();
    assert_mentions(
        error,
        &["damaged at jobs", "don't delete it", "each of this activity's job:NAME items", "the number 0"],
    );

    let names = jobs.items().into_keys().filter_map(|id| Some(id.strip_prefix("job:")?.to_owned()));
    set_jobs(Value::from_iter(names.map(|name| (name, 0))));
    jobs.deployed_for(&jobs.worker(2), 500, true).await;
    assert!(parents.iter().all(|parent| jobs.has_own_output(*parent)) && jobs.jobs().len() == 2);
}

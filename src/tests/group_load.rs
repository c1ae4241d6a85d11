//! What an activity with groups holds, requeues and remembers under load.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::backlog::{Backlog, STARTER};
use super::job_rig::JobRig;
use super::remote::{Habits, NO_LIMIT, Remote, Signal};
use super::rig::{EPOCH, Logs, secs};
use super::tenants::{Tenants, input, vendor};
use crate::handler::{Context, Failure};
use crate::lease::{MOST_GROUP_STARTS, millis};
use crate::stand_in::execution::Step;
use crate::stand_in::vendor::Limit;

fn with_calls_of(call_time: Duration, tenants: Tenants) -> Tenants {
    let api = Remote::new(Habits { call_time, ..Habits::new(NO_LIMIT, Signal::ErrorName) }, 1);
    Tenants { vendors: vec![api], ..tenants }
}

/// The tasks that a worker has taken and not reported.
fn held(backlog: &Backlog) -> usize {
    backlog.rig.stack.stand_in.with(|model, _| {
        let last_steps = backlog.executions.iter().filter_map(|execution| model.executions[*execution].history.last());
        last_steps.filter(|(_, step)| matches!(step, Step::Started { .. })).count()
    })
}

#[tokio::test(start_paused = true)]
async fn thousands_of_tenants_with_a_slow_rate_all_start_at_once_and_none_starts_again_too_soon() {
    let (logs, tenants) = (Logs::capture(), Tenants::new(MOST_GROUP_STARTS + 10, 1));
    let rig = &tenants.backlog.rig;
    // These come to a later invocation. The first tenants' starts are the ones that are stored in short.
    let second_tasks = async {
        sleep(secs(290)).await;
        (0..10).for_each(|tenant| _ = rig.start(input(tenant * 500, 0)));
        tenants.lease()
    };
    let worker = tenants.worker().group_tasks_per_second(1.0 / 600.0);
    let (lease, ()) = tokio::join!(second_tasks, tenants.backlog.drain(&worker, secs(1_500)));
    assert_eq!(tenants.calls(0..60).len(), MOST_GROUP_STARTS);
    assert_eq!(tenants.calls(60..600).len(), 0);
    assert_eq!(tenants.calls(600..1_500).len(), 20);
    assert_eq!(lease["holdup"]["reason"], "too_many_groups");
    assert!(!logs.with("as many as the worker can keep track of").is_empty());
    assert!(lease.to_string().len() < 150_000, "{} bytes", lease.to_string().len());
}

#[tokio::test(start_paused = true)]
async fn batches_fill_although_the_tenants_come_interleaved() {
    let tenants = Tenants::new(100, 20);
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let record = sizes.clone();
    let worker = tenants.backlog.worker().group_key("/tenant").tasks_per_second(1.0).batch_size(20);
    let worker = worker.batch_handler(move |tasks: Vec<(Value, Context)>| {
        record.lock().unwrap().push(tasks.len());
        async move { Ok(vec![Ok::<_, Failure>(()); tasks.len()]) }
    });
    tenants.backlog.drain(&worker, secs(3_000)).await;
    let mean = 2_000.0 / sizes.lock().unwrap().len() as f64;
    println!(
        "{mean:.1} tasks in a batch, {} requeues, {:?}",
        tenants.backlog.requeues().1,
        tenants.backlog.rig.elapsed()
    );
    assert_eq!(tenants.backlog.not_succeeded(), 0);
    assert!(mean >= 3.0, "{mean}");
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_is_killed_holds_only_what_its_concurrency_could_start_in_a_minute() {
    for (count, most) in [(3, 25), (500, 40)] {
        let tenants = with_calls_of(secs(10), Tenants::new(count, 1_500 / count));
        // Dropping the invocation is what a kill does.
        let killed = tokio::time::timeout(secs(45), tenants.backlog.rig.invoke(tenants.worker().concurrency(3))).await;
        assert!(killed.is_err());
        let held = held(&tenants.backlog);
        println!("{count} tenants: {held} tasks were held");
        assert!((10..=most).contains(&held), "{held} tasks of {count} tenants");
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_whose_slots_are_all_jobs_holds_no_task() {
    let jobs = JobRig::shipped();
    let start = |parent| jobs.rig.start(json!({"parent": parent, "seconds": 600, "tenant": parent % 7}));
    let backlog = Backlog { rig: jobs.rig.clone(), executions: (0..600).map(start).collect() };
    jobs.rig.invoke(jobs.worker(3).group_key("/tenant")).await.unwrap();
    assert!(jobs.rig.elapsed() < secs(5), "it took {:?}", jobs.rig.elapsed());
    assert_eq!(held(&backlog), 3);
    assert!(backlog.requeues().1 <= 10, "{:?}", backlog.requeues());
}

#[tokio::test(start_paused = true)]
async fn an_invocation_returns_while_every_tenants_lock_is_held_by_a_job() {
    let jobs = JobRig::shipped();
    jobs.rig.stack.stand_in.with(|model, _| model.jitter = Some(fastrand::Rng::with_seed(1)));
    let start = |parent| jobs.rig.start(json!({"parent": parent, "seconds": 600, "tenant": parent % 3}));
    let backlog = Backlog { rig: jobs.rig.clone(), executions: (0..90).map(start).collect() };
    let billed = jobs.deployed_for(&jobs.worker(20).group_key("/tenant").group_concurrency(1), 3_600, true).await;
    let awake = billed.iter().sum::<Duration>().as_secs_f64() / 3_600.0;
    println!("awake {awake:.2} of the time, {} requeues a minute", backlog.requeues().1 / 60);
    assert_eq!(jobs.jobs().len(), 18);
    assert!(awake < 0.25, "{awake}");
}

#[tokio::test(start_paused = true)]
#[ignore = "gives figures of docs/reference/measurements.md"]
async fn what_slow_work_behind_a_lock_costs_in_requeues() {
    for (tasks, minutes) in [(100, 60), (2_000, 7), (2_000, 60)] {
        let tenants = with_calls_of(secs(10), Tenants::new(1, tasks));
        tenants.run(&tenants.worker().group_concurrency(1), minutes * 60).await;
        let (done, (_, requeues)) = (tasks - tenants.backlog.not_succeeded(), tenants.backlog.requeues());
        println!("{tasks} tasks, {minutes} minutes: {done} done, {requeues} requeues");
        assert!(done * 10 >= (minutes as usize * 6).min(tasks) * 9);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenants_window_of_a_minute_is_remembered_from_one_invocation_to_the_next() {
    let limit = Limit::FixedWindow { calls: 60, window: secs(60) };
    let tenants = Tenants { vendors: vec![vendor(limit, Signal::ErrorName)], ..Tenants::new(1, 1_800) };
    let stored = async {
        sleep(secs(900)).await;
        tenants.lease()["groups"]["held"].as_object().unwrap().values().next().unwrap().clone()
    };
    let worker = tenants.worker();
    let (group, ()) = tokio::join!(stored, tenants.run(&worker, 1_200));
    let calls = tenants.calls(300..1_200);
    let accepted = calls.iter().filter(|call| call.is_accepted).count();
    println!("{accepted} of 900 calls, and {} rejected", calls.len() - accepted);
    assert_eq!(group["v"][0], 1, "{group}");
    assert!(accepted >= 800 && calls.len() - accepted <= 45, "{accepted} of {}", calls.len());
}

#[tokio::test(start_paused = true)]
async fn resume_lasts_although_the_worker_has_not_stored_the_groups_pause_yet() {
    for group in [Some("0"), None] {
        let trouble = |tenant, at| (tenant == 0 && at < secs(3)).then(|| Failure::retry_after(secs(3_600), "429"));
        let backlog = Backlog::on(STARTER, (0..100).map(|number| input(usize::from(number > 0), number)));
        let tenants = Tenants { trouble, backlog, ..Tenants::new(1, 0) };
        let rig = &tenants.backlog.rig;
        let resume = async {
            sleep(secs(5)).await;
            assert!(tenants.lease()["groups"]["held"].is_null(), "the pause should not be stored yet");
            rig.edit_item(rig.stack.activity.as_str(), |item| {
                item.back_pressure.resume(group, EPOCH + millis(secs(5)))
            });
        };
        let worker = tenants.worker().tasks_per_second(2.0);
        tokio::join!(resume, tenants.backlog.drain(&worker, secs(300)));
        assert_eq!(tenants.backlog.not_succeeded(), 0, "{group:?}");
    }
}

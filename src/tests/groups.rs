//! Groups: each has its turn, its limits, its pace and its breaker.
//! The figures for tenants in docs/reference/measurements.md come from here.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::backlog::{Backlog, STARTER};
use super::job_rig::JobRig;
use super::remote::Signal;
use super::rig::{Logs, Rig, secs};
use super::simulation::most_at_once;
use super::tenants::{Tenants, input, vendor};
use crate::handler::{Context, Failure};
use crate::lease::MOST_GROUPS;
use crate::stand_in::vendor::Limit;

/// What becomes of a backlog at 5 a second, and of other tenants' tasks beside it.
#[derive(Debug)]
struct Beside {
    longest_wait: Duration,
    median_wait_afterwards: Duration,
    /// Until 95% of the backlog is done.
    share_of_limit: f64,
    later_than_ideal: Duration,
    requeues_each: f64,
    /// In any minute.
    most_requeues_a_second: f64,
}

/// The limit is the activity's, or else the group's.
async fn beside_a_backlog(size: usize, is_groups_limit: bool) -> Beside {
    const GAP: usize = 13;
    let tenants = Tenants::new(1, size);
    let (rig, ideal) = (&tenants.backlog.rig, size / 5);
    let worker = tenants.worker();
    let worker = if is_groups_limit { worker.group_tasks_per_second(5.0) } else { worker.tasks_per_second(5.0) };
    let others = async {
        for number in 0..ideal / GAP {
            rig.start(input(1 + number % 5, number));
            sleep(secs(GAP as u32)).await;
        }
    };
    tokio::join!(biased; others, tenants.backlog.drain(&worker, secs(2 * ideal as u32 + 1_200)));
    assert_eq!(tenants.backlog.not_succeeded(), 0);
    let (large, small): (Vec<_>, Vec<_>) = tenants.calls(0..u32::MAX).into_iter().partition(|call| call.tenant == 0);
    assert_eq!((large.len(), small.len()), (size, ideal / GAP));
    let wait = |call: &super::tenants::TenantCall| call.began - secs((call.number * GAP) as u32);
    let mut afterwards = Vec::from_iter(small.iter().filter(|call| call.number * GAP > 90).map(wait));
    afterwards.sort();
    let nearly_done = large[size * 95 / 100].began;
    let shared = if is_groups_limit { 0 } else { small.iter().filter(|call| call.began < nearly_done).count() };
    let mut requeues = tenants.requeues();
    requeues.sort();
    let in_a_minute = |(index, at): (usize, &_)| requeues[index..].partition_point(|later| *later < *at + secs(60));
    let figures = Beside {
        longest_wait: small.iter().map(wait).max().unwrap(),
        median_wait_afterwards: afterwards[afterwards.len() / 2],
        share_of_limit: 0.95 * size as f64 / (5.0 * nearly_done.as_secs_f64() - shared as f64),
        later_than_ideal: large[size - 1].began.saturating_sub(secs(ideal as u32)),
        requeues_each: requeues.len() as f64 / size as f64,
        most_requeues_a_second: requeues.iter().enumerate().map(in_a_minute).max().unwrap() as f64 / 60.0,
    };
    println!("{size} tasks, the group's own limit: {is_groups_limit}, {figures:#.2?}");
    figures
}

#[track_caller]
fn assert_is_passed(figures: &Beside) {
    assert!(figures.longest_wait <= secs(90) && figures.median_wait_afterwards <= secs(5), "{figures:?}");
    assert!(figures.share_of_limit >= 0.9 && figures.later_than_ideal <= secs(900), "{figures:?}");
    assert!(figures.requeues_each <= 15.0 && figures.most_requeues_a_second <= 100.0, "{figures:?}");
}

#[tokio::test(start_paused = true)]
async fn other_tenants_pass_a_backlog_of_5_000() {
    assert_is_passed(&beside_a_backlog(5_000, false).await);
}

#[tokio::test(start_paused = true)]
#[ignore = "takes minutes, and gives the figures of docs/reference/measurements.md"]
async fn other_tenants_pass_backlogs_that_their_own_limits_hold() {
    assert_is_passed(&beside_a_backlog(5_000, true).await);
    assert!(beside_a_backlog(50_000, true).await.share_of_limit >= 0.9);
}

#[tokio::test(start_paused = true)]
async fn one_tenants_throttle_wait_or_revoked_key_leaves_the_others_their_pace() {
    let troubles: [fn(usize, Duration) -> Option<Failure>; 3] = [
        |tenant, _| (tenant == 0).then(|| Signal::ErrorName.failure(Duration::ZERO)),
        |tenant, _| (tenant == 0).then(|| Failure::retry_after(secs(3_600), "429")),
        |tenant, _| (tenant == 0).then(|| Failure::thrown("AuthenticationError", "", "401")),
    ];
    for trouble in troubles {
        let tenants = Tenants { trouble, ..Tenants::new(5, 300) };
        tenants.run(&tenants.worker().group_tasks_per_second(2.0), 120).await;
        let (paces, calls) = (tenants.paces(0..120), tenants.calls(0..120));
        let troubled = calls.iter().filter(|call| call.tenant == 0).count();
        println!("{paces:.2?} of 2 a second, and {troubled} calls for the one in trouble");
        assert!((1..5).all(|tenant| paces[&tenant] >= 1.8) && troubled < 60);
        let lease = tenants.lease();
        assert!(lease["pause"].is_null() && lease["pace"].is_null() && lease["breaker_pause"].is_null(), "{lease}");
        assert!(tenants.backlog.executions.iter().step_by(5).all(|id| tenants.backlog.rig.ending(*id).is_none()));
    }
}

#[tokio::test(start_paused = true)]
async fn twenty_tenants_each_find_their_own_limits() {
    let limit = |tenant: usize| (1 + tenant % 5) as f64;
    for signal in [Signal::RetryAfter(1), Signal::ErrorName] {
        let vendors = (0..20).map(|tenant| vendor(Limit::TokenBucket { per_second: limit(tenant) }, signal)).collect();
        let tenants = Tenants { vendors, ..Tenants::new(20, 0) };
        let rounds = (0..1_100).flat_map(|round| (0..20).filter(move |tenant| round % 5 <= tenant % 5));
        rounds.enumerate().for_each(|(number, tenant)| _ = tenants.backlog.rig.start(input(tenant, number)));
        tenants.run(&tenants.worker(), 180).await;
        let shares = Vec::from_iter(tenants.paces(60..180).into_iter().map(|(tenant, pace)| pace / limit(tenant)));
        let calls = tenants.calls(60..180);
        let rejected = calls.iter().filter(|call| !call.is_accepted).count() as f64 / calls.len() as f64;
        println!("{signal:?}: shares of their limits {shares:.2?}, rejected {rejected:.3}");
        assert!(shares.len() == 20 && shares.iter().all(|share| *share >= 0.8) && rejected <= 0.1);
    }
}

#[tokio::test(start_paused = true)]
async fn two_hundred_tenants_find_the_limit_that_they_share() {
    for (per_second, signal) in [(5.0, Signal::RetryAfter(1)), (20.0, Signal::ErrorName)] {
        let vendors = vec![vendor(Limit::TokenBucket { per_second }, signal)];
        let tenants = Tenants { vendors, ..Tenants::new(200, per_second as usize + 2) };
        tenants.run(&tenants.worker(), 180).await;
        let calls = tenants.calls(60..180);
        let accepted = calls.iter().filter(|call| call.is_accepted).count() as f64;
        let (share, rejected) = (accepted / 120.0 / per_second, 1.0 - accepted / calls.len() as f64);
        println!("{per_second} a second, {signal:?}: used {share:.3}, rejected {rejected:.3}");
        assert!(share >= 0.8 && rejected <= 0.1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_opens_the_activitys_breaker_and_fails_nobody() {
    let trouble = |_, at| (at < secs(400)).then(|| Failure::thrown("ConnectionError", "", ""));
    let tenants = Tenants { trouble, ..Tenants::new(1_000, 1) };
    let during = async {
        sleep(secs(390)).await;
        tenants.lease()
    };
    let worker = tenants.worker();
    let (lease, ()) = tokio::join!(during, tenants.backlog.drain(&worker, secs(3_000)));
    let held = lease["groups"]["held"].as_object().into_iter().flatten();
    assert!(lease["breaker_pause"].is_number(), "{lease}");
    assert_eq!(held.filter(|(_, group)| !group["b"].is_null()).count(), 0);
    // Ten calls open the breaker, and its five rounds begin with ten probes and double.
    assert!(tenants.calls(0..400).len() < 350, "{}", tenants.calls(0..400).len());
    assert_eq!(tenants.backlog.not_succeeded(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_bad_release_that_only_two_tenants_meet_fails_neither() {
    let trouble = |_, at| (at < secs(400)).then(|| Failure::thrown("KeyError", "", ""));
    let mut tenants = Tenants { trouble, ..Tenants::new(1, 40) };
    tenants.backlog.executions.push(tenants.backlog.rig.start(input(1, 40)));
    tenants.backlog.drain(&tenants.worker(), secs(3_000)).await;
    assert_eq!(tenants.backlog.not_succeeded(), 0);
}

/// Two in three fail, once or for the first two minutes, and have the longest names that are kept. Returns the item's
/// largest size.
async fn largest_item_with(groups: usize) -> usize {
    let inputs = (0..groups).map(|number| json!({"tenant": format!("{number:\"<60}"), "fails": number % 3 != 0}));
    let backlog = Backlog::on(STARTER, inputs);
    let (rig, called) = (backlog.rig.clone(), Arc::new(Mutex::new(BTreeSet::new())));
    let worker = backlog.worker().group_key("/tenant").group_tasks_per_second(1.0).handler(move |input: Value, _| {
        let is_first_call = called.lock().unwrap().insert(input["tenant"].to_string());
        let fails = input["fails"] == true && (is_first_call || rig.elapsed() < secs(120));
        async move { if fails { Err(Failure::thrown(&"E".repeat(200), "", "")) } else { Ok(()) } }
    });
    let (largest, most_held) = (Mutex::new(0), Mutex::new(0));
    let look = async {
        while backlog.is_running() {
            sleep(secs(2)).await;
            let item = backlog.rig.item(backlog.rig.stack.activity.as_str());
            let held = item["groups"]["held"].as_object().map_or(0, |held| held.len());
            [(&largest, item.to_string().len()), (&most_held, held)].into_iter().for_each(|(most, now)| {
                let mut most = most.lock().unwrap();
                *most = now.max(*most);
            });
        }
    };
    tokio::join!(look, backlog.drain(&worker, secs(36_000)));
    assert_eq!((backlog.not_succeeded(), most_held.into_inner().unwrap()), (0, MOST_GROUPS));
    largest.into_inner().unwrap()
}

#[tokio::test(start_paused = true)]
async fn past_the_most_groups_the_item_stops_growing_and_nothing_is_lost() {
    let largest = largest_item_with(2_000).await;
    assert!(largest < 200_000, "{largest}");
}

#[tokio::test(start_paused = true)]
#[ignore = "takes minutes, and gives a figure of docs/reference/measurements.md"]
async fn a_hundred_thousand_groups_make_no_larger_item() {
    let largest = largest_item_with(100_000).await;
    println!("the item had at most {largest} bytes");
    assert!(largest < 300_000);
}

#[tokio::test(start_paused = true)]
async fn keys_that_read_alike_are_one_group_and_any_key_stays_text() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    let long = "x".repeat(100_000);
    let odd = "a\"b\r\n{\"level\": \"ERROR\"}";
    let groups = [
        vec![json!({"key": 42}), json!({"key": "42"})],
        vec![json!({"key": true}), json!({"key": "true"})],
        vec![json!({"key": null}), json!({"key": [1]}), json!({"key": {"a": 1}}), json!({}), json!({"key": ""})],
        vec![json!({"key": format!("{long}a")}), json!({"key": format!("{long}a")})],
        vec![json!({"key": format!("{long}b")})],
    ];
    for (group, mut input) in
        groups.iter().enumerate().flat_map(|(group, all)| all.iter().map(move |it| (group, it.clone())))
    {
        input["group"] = json!(group);
        rig.start(input);
    }
    rig.start(json!({"key": odd}));
    let starts = Arc::new(Mutex::new(Vec::new()));
    let (record, began) = (starts.clone(), rig.began);
    let worker = rig.worker().table("limits").requeue(true).group_key("/key").group_concurrency(1);
    let worker = worker.handler(move |input: Value, _| {
        record.lock().unwrap().extend(input["group"].as_u64().map(|group| (group, began.elapsed().as_secs() / 3)));
        async move {
            sleep(secs(3)).await;
            if input["group"].is_null() { Err(Failure::retry_after(secs(3_600), "429")) } else { Ok(()) }
        }
    });
    rig.invoke(worker).await.unwrap();
    let one_by_one = groups.iter().zip(0..).flat_map(|(all, group)| (0..all.len() as u64).map(move |at| (group, at)));
    assert_eq!(BTreeSet::from_iter(starts.lock().unwrap().clone()), BTreeSet::from_iter(one_by_one));
    assert_eq!(logs.with("share one group").len(), 1);
    assert!(logs.with("").iter().any(|line| line["group"] == odd) && logs.with("ERROR").is_empty());
    let item = rig.item(rig.stack.activity.as_str());
    assert_eq!(Vec::from_iter(item["groups"]["held"].as_object().unwrap().values().map(|it| &it["n"])), [odd]);
    let is_dimension = |line: &str| serde_json::from_str::<Value>(line).unwrap()["_aws"].to_string().contains("ERROR");
    assert!(!rig.metrics.lock().unwrap().iter().any(|(_, line)| is_dimension(line)));
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_of_one_is_a_lock_over_jobs() {
    let jobs = JobRig::shipped();
    for parent in 0..9 {
        jobs.rig.start(json!({"parent": parent, "seconds": 200, "tenant": parent % 3}));
    }
    jobs.deployed_for(&jobs.worker(20).group_key("/tenant").group_concurrency(1), 2_400, true).await;
    assert!((0..9).all(|parent| jobs.has_own_output(parent)));
    let at_once = |is_counted: &dyn Fn(usize) -> bool| {
        most_at_once(
            jobs.jobs()
                .iter()
                .filter(|job| is_counted(job.parent))
                .map(|job| (job.began, job.ended.as_ref().unwrap().0)),
        )
    };
    assert_eq!([0, 1, 2].map(|tenant| at_once(&|parent| parent % 3 == tenant)), [1, 1, 1]);
    assert_eq!(at_once(&|_| true), 3);
}

#[tokio::test(start_paused = true)]
async fn a_batch_holds_one_group_and_is_full_where_it_can_be() {
    let rig = Rig::new();
    (0..63).for_each(|number| _ = rig.start(input(number % 3, number)));
    let batches = Arc::new(Mutex::new(Vec::new()));
    let record = batches.clone();
    let worker = rig.worker().group_key("/tenant").batch_size(10).batch_time(secs(3));
    let worker = worker.batch_handler(move |tasks: Vec<(Value, Context)>| {
        let tenants = BTreeSet::from_iter(tasks.iter().map(|(input, _)| input["tenant"].to_string()));
        record.lock().unwrap().push((tenants.len(), tasks.len()));
        async move { Ok(Vec::from_iter(tasks.iter().map(|_| Ok::<_, Failure>(())))) }
    });
    assert_eq!(rig.invoke(worker).await.unwrap().succeeded, 63);
    assert_eq!(*batches.lock().unwrap(), [[(1, 10); 6].as_slice(), &[(1, 1); 3]].concat());
}

#[tokio::test(start_paused = true)]
async fn a_groups_batch_waits_until_all_its_slots_are_free() {
    let rig = Rig::new();
    (0..60).for_each(|number| _ = rig.start(input(number % 3, number)));
    let batches = Arc::new(Mutex::new(Vec::new()));
    let record = batches.clone();
    let worker = rig.worker().requeue(true).group_key("/tenant").concurrency(14).batch_size(10).batch_time(secs(3));
    let worker = worker.batch_handler(move |tasks: Vec<(Value, Context)>| {
        record.lock().unwrap().push((tokio::time::Instant::now(), tasks.len()));
        async move {
            sleep(secs(5)).await;
            Ok(Vec::from_iter(tasks.iter().map(|_| Ok::<_, Failure>(()))))
        }
    });
    assert_eq!(rig.invoke(worker).await.unwrap().succeeded, 60);
    let batches = batches.lock().unwrap();
    assert_eq!(Vec::from_iter(batches.iter().map(|(_, size)| *size)), [10; 6]);
    assert!(batches.windows(2).all(|pair| pair[1].0 - pair[0].0 >= secs(5)));
}

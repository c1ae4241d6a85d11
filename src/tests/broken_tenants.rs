//! Tenants whose every call fails, beside healthy ones. docs/reference/measurements.md has figures from here.

use std::time::Duration;

use tokio::time::sleep;

use super::remote::Signal;
use super::rig::secs;
use super::tenants::{Tenants, Trouble, input};
use crate::handler::Failure;

/// The tenants from this number on are broken.
const FIRST_BROKEN: usize = 1_000_000;
/// After the burst, some healthy tenant has a new task this often.
const GAP: u32 = 2;

const TROUBLES: [(&str, Trouble); 3] = [
    ("a revoked key", |tenant, _| (tenant >= FIRST_BROKEN).then(|| Failure::thrown("AuthenticationError", "", "401"))),
    ("an empty account", |tenant, _| {
        let message = "Error code: 429 - You exceeded your current quota. (insufficient_quota)";
        (tenant >= FIRST_BROKEN).then(|| Failure::thrown("RateLimitError", message, message))
    }),
    ("a long wait", |tenant, _| (tenant >= FIRST_BROKEN).then(|| Failure::retry_after(secs(60), "429"))),
];

/// Until some tenants have been tried, this looks like a limit that all of them share.
const ALWAYS_THROTTLED: (&str, Trouble) =
    ("a throttle with no wait", |tenant, _| (tenant >= FIRST_BROKEN).then(|| Signal::ErrorName.failure(secs(0))));

/// Each has a number of tenants, and the tasks of each.
#[derive(Clone, Copy, Debug)]
struct Burst {
    healthy: (usize, usize),
    broken: (usize, usize),
    /// Otherwise the healthy tenants' tasks are behind all the others.
    is_mixed: bool,
}

#[derive(Debug)]
struct Figures {
    healthy_lost: usize,
    /// Until the last healthy task of the burst had started.
    sorted_after: Duration,
    /// Of the healthy tasks that came after that.
    median_wait: Duration,
    longest_wait: Duration,
}

async fn beside_broken_tenants(burst: Burst, trouble: Trouble, seconds: u32) -> Figures {
    let tasks =
        |(tenants, each): (usize, usize), first| (0..tenants * each).map(move |number| first + number % tenants);
    let mut owners = Vec::from_iter(tasks(burst.broken, FIRST_BROKEN).chain(tasks(burst.healthy, 0)));
    if burst.is_mixed {
        fastrand::Rng::with_seed(1).shuffle(&mut owners);
    }
    let tenants = Tenants { trouble, ..Tenants::new(1, 0) };
    let (rig, in_burst) = (&tenants.backlog.rig, owners.len());
    let mut healthy = Vec::new();
    for (number, tenant) in owners.into_iter().enumerate() {
        let execution = rig.start(input(tenant, number));
        healthy.extend((tenant < FIRST_BROKEN).then_some(execution));
    }
    let later_tasks = async {
        for number in 0..(seconds / GAP) as usize {
            healthy.push(rig.start(input(number % burst.healthy.0, in_burst + number)));
            sleep(secs(GAP)).await;
        }
    };
    let worker = tenants.worker();
    // A healthy task that was requeued during the burst can be away for five minutes.
    tokio::join!(biased; later_tasks, tenants.run(&worker, seconds + 330));

    let calls = tenants.calls(0..u32::MAX).into_iter().filter(|call| call.tenant < FIRST_BROKEN);
    let (first, later): (Vec<_>, Vec<_>) = calls.partition(|call| call.number < in_burst);
    let sorted_after = first.iter().map(|call| call.began).max().unwrap_or(Duration::MAX);
    let times = later.iter().map(|call| (secs((call.number - in_burst) as u32 * GAP), call.began));
    let mut waits = Vec::from_iter(times.filter(|(came, _)| *came > sorted_after).map(|(came, began)| began - came));
    waits.sort();
    Figures {
        healthy_lost: healthy.iter().filter(|execution| !tenants.backlog.has_succeeded(**execution)).count(),
        sorted_after,
        median_wait: waits.get(waits.len() / 2).copied().unwrap_or(Duration::MAX),
        longest_wait: waits.last().copied().unwrap_or(Duration::MAX),
    }
}

async fn assert_healthy_tenants_run(bursts: &[Burst], troubles: &[(&str, Trouble)], seconds: u32) {
    let mut failed = Vec::new();
    for burst in bursts {
        for (name, trouble) in troubles {
            let figures = beside_broken_tenants(*burst, *trouble, seconds).await;
            println!("{burst:?}, {name}: {figures:.2?}");
            let Figures { healthy_lost, sorted_after, median_wait, longest_wait } = figures;
            if healthy_lost > 0 || sorted_after > secs(seconds) || median_wait >= secs(5) || longest_wait > secs(90) {
                failed.push((burst, name));
            }
        }
    }
    assert!(failed.is_empty(), "{failed:?}");
}

#[tokio::test(start_paused = true)]
async fn three_broken_tenants_stop_no_healthy_one() {
    let burst = Burst { healthy: (50, 15), broken: (3, 100), is_mixed: false };
    assert_healthy_tenants_run(&[burst], &[&TROUBLES[..], &[ALWAYS_THROTTLED]].concat(), 120).await;
}

#[tokio::test(start_paused = true)]
async fn nor_do_nine_in_ten() {
    let bursts = [true, false].map(|is_mixed| Burst { healthy: (10, 5), broken: (90, 5), is_mixed });
    assert_healthy_tenants_run(&bursts, &TROUBLES, 300).await;
}

#[tokio::test(start_paused = true)]
async fn nor_are_many_revoked_keys_taken_for_an_overload_that_all_share() {
    let burst = Burst { healthy: (10, 20), broken: (90, 20), is_mixed: true };
    assert_healthy_tenants_run(&[burst], &TROUBLES[..1], 120).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "takes minutes, and gives the figures of docs/reference/measurements.md"]
async fn nor_does_any_share_of_any_number() {
    let mut bursts = Vec::new();
    for (tenants, tasks_each) in [(20, 100), (100, 20), (2_000, 2)] {
        for percent in [1, 10, 50, 90] {
            let broken = usize::max(tenants * percent / 100, 1);
            let (healthy, broken) = ((tenants - broken, tasks_each), (broken, tasks_each));
            bursts.extend([true, false].map(|is_mixed| Burst { healthy, broken, is_mixed }));
        }
    }
    assert_healthy_tenants_run(&bursts, &[&TROUBLES[..], &[ALWAYS_THROTTLED]].concat(), 900).await;
}

#[tokio::test(start_paused = true)]
async fn nor_do_those_whose_every_call_is_throttled() {
    let burst = |broken| Burst { healthy: (100 - broken, 20), broken: (broken, 20), is_mixed: true };
    assert_healthy_tenants_run(&[10, 50, 90].map(burst), &[ALWAYS_THROTTLED], 300).await;
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_has_just_succeeded_is_found_behind_hundreds_of_broken_ones() {
    for (name, trouble) in TROUBLES {
        let tenants = Tenants { trouble, ..Tenants::new(1, 1) };
        let (rig, worker) = (&tenants.backlog.rig, tenants.worker());
        let burst = async {
            sleep(secs(59)).await;
            (0..600).for_each(|number| _ = rig.start(input(FIRST_BROKEN + number, number)));
            rig.start(input(0, 1));
        };
        tokio::join!(burst, tenants.run(&worker, 90));
        let healthy = tenants.calls(60..90).into_iter().find(|call| call.tenant == 0);
        println!("{name}: found at {:?}", healthy.map(|call| call.began));
        assert!(healthy.is_some(), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_loses_nothing_however_few_tenants_meet_it() {
    for (count, tasks_each) in [(1, 5), (3, 2), (5, 4), (9, 20), (12, 1), (50, 10)] {
        let trouble = |_, at| (at < secs(1_200)).then(|| Failure::thrown("ConnectionError", "", ""));
        let tenants = Tenants { trouble, ..Tenants::new(count, tasks_each) };
        let during = async {
            sleep(secs(1_100)).await;
            tenants.lease()
        };
        let worker = tenants.worker();
        let (lease, ()) = tokio::join!(during, tenants.backlog.drain(&worker, secs(3_000)));
        let (calls, (_, requeues)) = (tenants.calls(0..1_200).len(), tenants.backlog.requeues());
        println!(
            "{count} tenants: {calls} calls, {requeues} requeues, and all done after {:?}",
            tenants.backlog.rig.elapsed()
        );
        assert_eq!(tenants.backlog.not_succeeded(), 0, "{count} tenants");
        assert_eq!(lease["breaker_pause"].is_number(), count >= 10, "{count} tenants: {lease}");
    }
}

#[tokio::test(start_paused = true)]
async fn between_the_rounds_of_a_long_outage_no_task_is_taken() {
    let trouble = |_, _| Some(Failure::thrown("ConnectionError", "", ""));
    let tenants = Tenants { trouble, ..Tenants::new(50, 40) };
    tenants.run(&tenants.worker(), 5_400).await;
    let began = tenants.backlog.rig.began;
    let mut late = Vec::from_iter(tenants.requeues().into_iter().filter(|at| *at > began + secs(3_600)));
    late.sort();
    let rounds = Vec::from_iter(late.chunk_by(|one, next| *next - *one < secs(240)).map(<[_]>::len));
    println!("the requeues of each round: {rounds:?}");
    assert!(rounds.len() >= 4, "{rounds:?}");
    assert!(rounds.iter().all(|requeues| *requeues <= 800), "{rounds:?}");
}

#[tokio::test(start_paused = true)]
async fn a_slow_rate_is_still_used_to_look_for_a_healthy_tenant() {
    let tenants = Tenants { trouble: TROUBLES[0].1, ..Tenants::new(1, 0) };
    (0..100).for_each(|number| _ = tenants.backlog.rig.start(input(FIRST_BROKEN + number, number)));
    tenants.run(&tenants.worker().tasks_per_second(0.01), 7_200).await;
    assert!(tenants.lease()["breaker_pause"].is_number());
    // The rate allows 36 calls an hour, and pauses of five minutes would leave 12.
    let probes = tenants.calls(3_600..7_200).len();
    assert!(probes >= 27, "{probes}");
}

#[tokio::test(start_paused = true)]
async fn under_a_slow_rate_a_probe_goes_to_a_sound_tenant_that_is_behind_unknown_ones() {
    let tenants = Tenants { trouble: TROUBLES[0].1, ..Tenants::new(1, 1) };
    let (rig, worker) = (&tenants.backlog.rig, tenants.worker().tasks_per_second(0.01));
    let tasks = async {
        sleep(secs(59)).await;
        (0..100).for_each(|number| _ = rig.start(input(FIRST_BROKEN + number, number)));
        sleep(secs(2_400)).await;
        rig.start(input(0, 1))
    };
    let (healthy, ()) = tokio::join!(tasks, tenants.run(&worker, 2_800));
    assert!(tenants.backlog.has_succeeded(healthy));
}

#[tokio::test(start_paused = true)]
async fn broken_tenants_whose_breakers_are_still_closed_do_not_crowd_out_a_healthy_one() {
    for broken in [20, 60] {
        let tenants = Tenants { trouble: TROUBLES[0].1, ..Tenants::new(1, 200) };
        let rig = &tenants.backlog.rig;
        (0..broken * 10).for_each(|number| _ = rig.start(input(FIRST_BROKEN + number % broken, number)));
        tenants.run(&tenants.worker().tasks_per_second(0.2), 900).await;
        // The rate allows 84 calls in this time. A few go to tenants that have yet to fail for the first time.
        let healthy = tenants.calls(480..900).iter().filter(|call| call.tenant == 0).count();
        assert!(healthy >= 30, "{healthy} calls beside {broken} broken tenants");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenants_rounds_of_probes_grow_though_the_activitys_rate_keeps_them_apart() {
    let tenants = Tenants { trouble: TROUBLES[0].1, ..Tenants::new(1, 0) };
    (0..40).for_each(|number| _ = tenants.backlog.rig.start(input(FIRST_BROKEN, number)));
    tenants.run(&tenants.worker().tasks_per_second(0.2), 3_600).await;
    // This half hour has five rounds. If each ended at the first gap, a good task among bad inputs would seldom be tried.
    let probes = tenants.calls(1_800..3_600).len();
    assert!(probes >= 25, "{probes}");
}

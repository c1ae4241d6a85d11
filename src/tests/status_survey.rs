//! How close `status` comes on random queues. docs/reference/measurements.md has the figures.

use serde_json::json;

use super::observed::Observed;
use super::rig::secs;
use super::simulation::survey::seeds;
use crate::worker::Builder;

/// Over its first minute a backlog is still arriving, and the worker is still speeding up.
const FIRST_LOOK: f64 = 90.0;
const LIMITS: [&str; 3] = ["a rate", "a concurrency", "an API's own rate"];

#[derive(Default)]
struct Errors {
    looks: usize,
    of_exact_counts: Vec<f64>,
    of_estimates: Vec<f64>,
    of_times: Vec<f64>,
}

/// A backlog that takes 5 to 40 minutes, while further tasks arrive at up to 70% of the limit.
async fn survey(seed: u64, errors: &mut [Errors; 3]) {
    let mut random = fastrand::Rng::with_seed(seed);
    let kind = seed as usize % LIMITS.len();
    let (slots, seconds_each) = (random.usize(1..20), if kind == 1 { random.u32(1..30) } else { 1 });
    let capacity = if kind == 1 { slots as f64 / f64::from(seconds_each) } else { 0.5 * 20_f64.powf(random.f64()) };
    let (arrivals, seconds) = (capacity * (0.01 + 0.69 * random.f64()), 300.0 + 2_100.0 * random.f64());
    let tasks = ((capacity - arrivals) * seconds) as usize + slots;
    let mut looks = [0; 3].map(|_| (FIRST_LOOK + (0.8 * seconds - FIRST_LOOK) * random.f64()) as u32 / 10 * 10);
    looks.sort_unstable();
    let looks = Vec::from_iter(looks.into_iter().zip(0..).map(|(second, place)| second + 7 * place));
    println!("seed {seed}: {}, {capacity:.2}/s, {arrivals:.2}/s come, {tasks} tasks of {seconds_each} s", LIMITS[kind]);

    let mut inputs = (0..).map(|number| json!({"number": number, "slowness": 0.5 + random.f64()}));
    let limit = |worker: Builder| match kind {
        0 => worker.tasks_per_second(capacity),
        1 => worker.concurrency(slots),
        _ => worker,
    };
    let api_rate = if kind == 2 { capacity } else { f64::MAX };
    let queue = Observed::behind(inputs.by_ref().take(tasks), seconds_each, limit, api_rate);
    let is_over = || queue.waiting() <= 1 || queue.backlog.rig.elapsed() > secs(4.0 * seconds);
    let (looks, end) = queue.observe((1.0 / arrivals, inputs), looks, is_over).await;
    let errors = &mut errors[kind];
    for look in looks.iter().filter(|look| look.waiting > 1) {
        let counted = &look.status["waiting"];
        let error = (counted["tasks"].as_f64().unwrap() / look.waiting as f64 - 1.0).abs();
        errors.looks += 1;
        if counted["estimate"] == true { &mut errors.of_estimates } else { &mut errors.of_exact_counts }.push(error);
        errors.of_times.extend(look.error_of_time_left(end));
    }
}

fn within(errors: &[f64], tolerance: f64) -> usize {
    errors.iter().filter(|error| **error <= tolerance).count()
}

#[test]
fn the_count_and_the_time_left_on_random_queues() {
    let mut errors = <[Errors; 3]>::default();
    let is_chosen = std::env::var("SIMULATION_SEEDS").is_ok();
    for seed in seeds().take(if is_chosen { usize::MAX } else { 9 }) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
        runtime.block_on(survey(seed, &mut errors));
    }
    for (limit, Errors { looks, of_exact_counts, of_estimates, of_times }) in LIMITS.iter().zip(&errors) {
        let worst = |errors: &[f64]| 100.0 * errors.iter().copied().fold(0.0, f64::max);
        println!(
            "{limit}, {looks} looks: {} of {} counts within 5% (worst {:.0}%), {} of {} estimates within 5% \
             (worst {:.0}%), {} of {} times within a quarter (worst {:.0}%)",
            within(of_exact_counts, 0.05),
            of_exact_counts.len(),
            worst(of_exact_counts),
            within(of_estimates, 0.05),
            of_estimates.len(),
            worst(of_estimates),
            within(of_times, 0.25),
            of_times.len(),
            worst(of_times),
        );
    }
    let (looks, close) = errors.iter().fold((0, 0), |all, it| (all.0 + it.looks, all.1 + within(&it.of_times, 0.25)));
    assert!(10 * close >= 8 * looks, "only {close} of {looks} looks had a time that was within a quarter");
}

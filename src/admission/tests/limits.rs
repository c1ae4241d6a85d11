//! The limits and the backoff of an activity without groups.

use std::collections::VecDeque;

use super::bench::{Answer, Bench, EPOCH, FIRST, SECOND, THROTTLED, failed, told_to_wait};
use crate::admission::{Admission, Fault, Outcome, Reason, Refusal, Treatment, Verdict};
use crate::config::Limits;
use crate::lease::{CallSeq, Clock, Holding, Millis, Pace, PauseKind, Phase, SlotsElsewhere, Standing};
use crate::model::Changes;

const REQUEUE: (&str, &str) = ("REQUEUE", "true");
const UNDER_THE_LIMIT: (&str, &str) = ("LIMIT", "api");

#[test]
fn a_slot_is_taken_from_before_the_poll_until_the_task_has_left() {
    let mut bench = Bench::new(1, &[("CONCURRENCY", "2")]);
    let task = bench.start(FIRST, None);
    bench.core.open_poll(FIRST, bench.now.instant);
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Concurrency));
    bench.core.finish(task, &Outcome::Succeeded, None, bench.now);
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Concurrency), "its report is still to be sent");
    bench.core.leave(task, bench.now);
    assert_eq!(bench.why_no_poll(FIRST), None);
}

#[test]
fn open_polls_count_against_max_tasks() {
    let mut bench = Bench::new(1, &[]);
    bench.queue().max_tasks = 2;
    bench.start(FIRST, None);
    bench.core.open_poll(FIRST, bench.now.instant);
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::MaxTasks));
    assert!(!bench.core.is_spent(FIRST, bench.now));
    bench.core.close_poll(FIRST);
    bench.start(FIRST, None);
    assert!(bench.core.is_spent(FIRST, bench.now));
}

#[test]
fn starts_are_spaced_and_a_quiet_spell_earns_no_burst() {
    let mut bench = Bench::new(1, &[("TASKS_PER_SECOND", "4")]);
    bench.pass(60_000);
    bench.start(FIRST, None);
    let [second, third, _] = [(); 3].map(|()| bench.claim(FIRST, None));
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Rate), "a second's worth is waiting");
    assert_eq!([bench.ask(second), bench.ask(third)], [Answer::Wait(Some(250)), Answer::Wait(None)]);
    bench.pass(250);
    assert_eq!([bench.ask(second), bench.ask(third)], [Answer::Start(1), Answer::Wait(Some(250))]);
}

/// The starts of a backlog over ten seconds, in milliseconds, on a host that stands still for 40 in each 500.
fn starts_on_a_stalling_host(mut bench: Bench) -> Vec<Millis> {
    let (mut ready, mut starts) = (VecDeque::new(), Vec::new());
    for time in 0..10_000 {
        while time % 500 < 460 && bench.why_no_poll(FIRST).is_none() {
            ready.push_back(bench.claim(FIRST, None));
        }
        while time % 500 < 460
            && let Some(task) = ready.pop_front_if(|first| bench.ask(*first) == Answer::Start(1))
        {
            bench.end(task, &Outcome::Nothing);
            starts.push(time);
        }
        bench.pass(1);
    }
    starts
}

#[test]
fn late_starts_are_caught_up_but_no_second_has_more_than_the_rate() {
    let starts = starts_on_a_stalling_host(Bench::new(1, &[("TASKS_PER_SECOND", "50")]));
    assert!(starts.len() >= 485, "{} starts", starts.len());
    assert_eq!(starts.windows(51).map(|run| run[50] - run[0]).min(), Some(1_000));
}

#[test]
fn a_learned_pace_holds_on_a_stalling_host_too() {
    let mut bench = Bench::new(1, &[]);
    let phase = Phase::Cruise { calls_left: 1_000.0 };
    bench.state().pacing.pace = Some(Pace { per_second: 50.0, phase, throttled_at: EPOCH, ..Pace::default() });
    let starts = starts_on_a_stalling_host(bench).len();
    assert!((495..=500).contains(&starts), "{starts} starts");
}

#[test]
fn a_lowered_rate_holds_for_a_task_that_waits_already() {
    let mut bench = Bench::new(1, &[("TASKS_PER_SECOND", "4")]);
    bench.start(FIRST, None);
    let waiting = bench.claim(FIRST, None);
    let slower = Limits { tasks_per_second: Some(0.5), ..Limits::default() };
    bench.state().operator.overrides.set(slower, None, EPOCH);
    bench.pass(250);
    assert_eq!(bench.ask(waiting), Answer::Wait(Some(1_750)));
}

#[test]
fn a_start_that_one_limiter_refuses_takes_nothing_from_the_other() {
    let limits = ("LIMITS", r#"{"api": {"concurrency": 1}}"#);
    let mut bench = Bench::new(2, &[limits, UNDER_THE_LIMIT, REQUEUE, ("TASKS_PER_SECOND", "0.1")]);
    let first = bench.start(FIRST, None);
    let second = bench.claim(SECOND, None);
    assert_eq!(bench.ask(second), Answer::Wait(Some(60_000)));
    bench.pass(300);
    bench.end(first, &Outcome::Succeeded);
    assert_eq!(bench.ask(second), Answer::Start(1), "its own rate has counted no start yet");
}

#[test]
fn the_activities_of_a_named_limit_take_turns_and_each_has_one_call_ready() {
    let mut bench = Bench::new(2, &[("LIMITS", r#"{"api": {"concurrency": 1}}"#), UNDER_THE_LIMIT, REQUEUE]);
    let running = bench.start(FIRST, None);
    let [again, other] = [FIRST, SECOND].map(|queue| bench.claim(queue, None));
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::NamedLimit));
    bench.end(running, &Outcome::Succeeded);
    assert_eq!([bench.ask(again), bench.ask(other)], [Answer::Wait(Some(60_000)), Answer::Start(1)]);
    bench.end(other, &Outcome::Succeeded);
    assert_eq!(bench.ask(again), Answer::Start(1));
    bench.end(again, &Outcome::Succeeded);
    let third = bench.claim(FIRST, None);
    assert_eq!(bench.ask(third), Answer::Wait(Some(250)), "the other queue's next task is expected");
    bench.pass(250);
    assert_eq!(bench.ask(third), Answer::Start(1));
}

#[test]
fn under_a_slow_named_limit_a_poll_opens_shortly_before_the_next_start() {
    let mut bench = Bench::new(1, &[("LIMITS", r#"{"api": {"tasks_per_second": 0.01}}"#), UNDER_THE_LIMIT, REQUEUE]);
    bench.run(None, &Outcome::Succeeded);
    let blocked = bench.core.check_poll(FIRST, bench.now).unwrap_err();
    assert_eq!((blocked.reason, bench.in_millis(blocked.until)), (Reason::NamedLimit, Some(90_000)));
}

#[test]
fn a_batch_starts_when_it_is_full_or_due() {
    let mut bench = Bench::new(1, &[("BATCH_SIZE", "3")]);
    let [first, second] = [(); 2].map(|()| bench.claim(FIRST, None));
    assert_eq!(bench.ask(first), Answer::Wait(Some(1_000)));
    let [_, fourth] = [(); 2].map(|()| bench.claim(FIRST, None));
    assert_eq!([bench.ask(first), bench.ask(second)], [Answer::Start(3), Answer::Start(0)]);
    bench.pass(1_000);
    assert_eq!(bench.ask(fourth), Answer::Start(1));
}

#[test]
fn a_batch_is_full_by_its_bytes_too() {
    let mut bench = Bench::new(1, &[("BATCH_SIZE", "10")]);
    let tasks = [(); 3].map(|()| bench.arrive(FIRST, None, None, 10).0);
    tasks.iter().for_each(|task| bench.core.mark_ready(*task, crate::model::MAX_BATCH_BYTES / 2, bench.now));
    assert_eq!([bench.ask(tasks[0]), bench.ask(tasks[2])], [Answer::Start(2), Answer::Wait(Some(1_000))]);
}

#[test]
fn the_breaker_doubles_its_pause_and_its_round_until_a_probe_succeeds() {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "2"), REQUEUE]);
    assert_eq!((bench.run(None, &failed()), bench.pause()), (Verdict::AsItIs, None));
    bench.run(None, &failed());
    assert_eq!((bench.why_no_poll(FIRST), bench.pause()), (Some(Reason::Breaker), Some(5_000)));
    bench.pass(5_000);
    assert_eq!((bench.run(None, &failed()), bench.pause()), (Verdict::Requeue, Some(10_000)));
    bench.pass(10_000);
    let [good, _other] = [(); 2].map(|()| bench.start(FIRST, None));
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Breaker));
    bench.end(good, &Outcome::Succeeded);
    assert_eq!(bench.why_no_poll(FIRST), None);
}

/// Its breaker is open, and its next round is of two probes.
fn before_a_round_of_two() -> Bench {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "1"), REQUEUE]);
    for pause in [5_000, 10_000] {
        bench.run(None, &failed());
        bench.pass(pause);
    }
    bench
}

#[test]
fn a_round_that_gets_no_further_task_ends_and_does_not_grow() {
    let mut bench = before_a_round_of_two();
    bench.run(None, &failed());
    let ends = bench.core.end_failed_round(FIRST, true, bench.now);
    assert_eq!((bench.in_millis(ends), bench.pause()), (Some(2_000), None));
    bench.pass(2_000);
    bench.core.end_failed_round(FIRST, true, bench.now);
    assert_eq!((bench.pause(), bench.state().backoff.round_size()), (Some(20_000), 2));
}

#[test]
fn after_a_probe_that_hangs_the_round_ends_and_the_next_is_of_one() {
    let mut bench = before_a_round_of_two();
    bench.run(None, &Outcome::Hung);
    assert_eq!((bench.pause(), bench.state().backoff.round_size()), (Some(20_000), 1));
}

#[test]
fn a_probe_that_runs_out_of_time_is_requeued_though_the_breaker_has_closed() {
    let mut bench = before_a_round_of_two();
    let [slow, good] = [(); 2].map(|()| bench.start(FIRST, None));
    bench.end(good, &Outcome::Succeeded);
    let out_of_time = Outcome::Failed {
        error: "Worker.DeadlineExceeded".to_owned(),
        fault: Fault::OutOfTime,
        treatment: Treatment::Counted,
    };
    assert_eq!(bench.end(slow, &out_of_time), Verdict::Requeue);
}

#[test]
fn an_earlier_holders_probe_that_fails_during_the_pause_begins_no_round() {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "1"), REQUEUE]);
    bench.run(None, &failed());
    bench.state().backoff.record_failed_probe(PauseKind::Breaker, String::new(), 1, EPOCH + 1);
    bench.pass(5_000);
    bench.core.end_failed_round(FIRST, true, bench.now);
    assert_eq!(bench.why_no_poll(FIRST), None);
}

#[test]
fn a_throttled_batch_of_probes_counts_each_of_its_tasks_once() {
    let mut bench = Bench::new(1, &[("BATCH_SIZE", "3"), REQUEUE]);
    bench.state().backoff.begin(PauseKind::Api, String::new(), 8, EPOCH);
    bench.pass(1_000);
    let tasks = [(); 3].map(|()| bench.arrive(FIRST, None, None, 10).0);
    tasks.iter().for_each(|task| bench.core.mark_ready(*task, 10, bench.now));
    assert_eq!(bench.ask(tasks[0]), Answer::Start(3));
    tasks.iter().for_each(|task| _ = bench.end(*task, &THROTTLED));
    let now = bench.now.wall;
    assert_eq!(bench.pause(), None);
    assert_eq!([4, 5].map(|probes| bench.state().backoff.has_room(probes, now)), [true, false]);
}

#[test]
fn a_throttle_is_requeued_and_its_wait_holds_for_every_queue_of_the_limit() {
    let limits = ("LIMITS", r#"{"api": {"concurrency": 9}}"#);
    let mut bench = Bench::new(2, &[limits, UNDER_THE_LIMIT, REQUEUE, ("BREAKER_FAILURES", "1")]);
    assert_eq!(bench.run(None, &told_to_wait(30)), Verdict::Requeue);
    assert_eq!((bench.pause(), bench.why_no_poll(SECOND)), (Some(30_000), Some(Reason::Paused)));
    assert!(!bench.state().is_breaker_open());
}

#[test]
fn a_ready_task_waits_for_a_short_pause_and_for_a_long_one_is_requeued_or_else_starts_anyway() {
    for (requeues, seconds, expected) in [
        ("true", 10, Answer::Wait(Some(10_000))),
        ("true", 11, Answer::Refused(Refusal::Paused)),
        ("false", 65, Answer::Wait(Some(65_000))),
        ("false", 66, Answer::Start(1)),
    ] {
        let mut bench = Bench::new(1, &[("REQUEUE", requeues)]);
        let [first, second] = [(); 2].map(|()| bench.claim(FIRST, None));
        bench.ask(first);
        bench.end(first, &told_to_wait(seconds));
        assert_eq!(bench.ask(second), expected, "requeue {requeues}, {seconds} s");
    }
}

#[test]
fn a_handler_that_cannot_be_called_pauses_the_queue_until_a_call_gets_through() {
    let mut bench = Bench::new(1, &[REQUEUE]);
    for pause in [5_000, 10_000] {
        assert_eq!(bench.run(None, &Outcome::Unavailable { why: "denied".to_owned() }), Verdict::Requeue);
        assert_eq!(bench.pause(), Some(pause));
        bench.pass(pause);
    }
    bench.run(None, &failed());
    assert_eq!(bench.state().backoff.cause(), None);
}

#[test]
fn a_paced_call_that_is_throttled_after_a_resume_sets_a_new_pace() {
    let mut bench = Bench::new(1, &[REQUEUE]);
    bench.run(None, &told_to_wait(2));
    bench.pass(2_000);
    let paced = bench.start(FIRST, None);
    bench.state().resume(EPOCH);
    bench.end(paced, &told_to_wait(2));
    assert_eq!(bench.core.learned_rate(FIRST), Some(0.5));
}

#[test]
fn an_output_puts_its_cost_in_place_of_the_mean() {
    let mut bench = Bench::new(1, &[("UNITS_PER_MINUTE", "60"), ("UNITS_KEY", "/units")]);
    let first = bench.start(FIRST, None);
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Units), "there is no mean yet");
    bench.core.finish(first, &Outcome::Succeeded, Some(10.0), bench.now);
    bench.pass(9_000);
    let second = bench.claim(FIRST, None);
    assert_eq!(bench.ask(second), Answer::Wait(Some(1_000)));
    bench.pass(1_000);
    assert_eq!(bench.ask(second), Answer::Start(1));
    assert_eq!(bench.state().units.account.spent, 20.0);
    bench.core.finish(second, &Outcome::Succeeded, Some(4.0), bench.now);
    assert_eq!((bench.state().units.account.spent, bench.state().units.mean()), (14.0, Some(7.0)));
}

#[test]
fn no_task_is_told_to_wait_for_a_time_that_has_come() {
    let mut bench = Bench::new(1, &[("CONCURRENCY", "1")]);
    let task = bench.claim(FIRST, None);
    let elsewhere = SlotsElsewhere { all: 1, of_lapsed_holders: 1, lapsed_until: Some(EPOCH + 500) };
    let holding = Holding { may_poll: true, lapses: EPOCH + 60_000, renewed_slots: 1, elsewhere };
    bench.core.set_standing(FIRST.into(), Standing::Holder(holding));
    assert_eq!(bench.ask(task), Answer::Wait(Some(500)));
    bench.pass(500);
    assert_eq!(bench.ask(task), Answer::Wait(None), "it would spin until the lease is looked at again");
}

#[test]
fn under_a_rate_nothing_starts_without_the_lease() {
    for (settings, expected) in
        [(&[("TASKS_PER_SECOND", "4")][..], Answer::Refused(Refusal::LeaseLost)), (&[], Answer::Start(1))]
    {
        let mut bench = Bench::new(1, settings);
        let task = bench.claim(FIRST, None);
        bench.core.set_standing(FIRST.into(), Standing::NotHolder);
        assert_eq!((bench.ask(task), bench.why_no_poll(FIRST)), (expected, Some(Reason::NotHolder)));
    }
}

#[test]
fn a_panic_under_the_lock_shows_and_leaves_the_core_usable() {
    let admission = Admission::new(Bench::new(1, &[]).core, Clock::System, Changes::default());
    assert!(!admission.has_panicked());
    let panics = std::panic::AssertUnwindSafe(|| {
        let _core = admission.lock();
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(std::panic::catch_unwind::<_, ()>(panics).is_err());
    assert!(admission.has_panicked());
    assert!(!admission.lock().holds_tasks(FIRST));
}

#[test]
#[cfg(debug_assertions)]
#[should_panic(expected = "the activity should count a slot for each task in a call")]
fn a_counter_that_is_wrong_is_noticed() {
    let mut bench = Bench::new(1, &[]);
    bench.queue().limiter.slots_taken += 1;
    bench.claim(FIRST, None);
}

#[test]
fn a_failure_before_the_start_counts_too() {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "1")]);
    let task = bench.claim(FIRST, None);
    bench.end(task, &failed());
    assert_eq!(bench.pause(), Some(5_000));
}

#[test]
fn an_absurd_cost_stays_out_of_the_mean() {
    let mut bench = Bench::new(1, &[("UNITS_PER_MINUTE", "60"), ("UNITS_KEY", "/units")]);
    let task = bench.start(FIRST, None);
    bench.core.finish(task, &Outcome::Succeeded, Some(601.0), bench.now);
    assert_eq!(bench.state().units.mean(), None);
}

#[test]
fn catching_up_after_a_late_start_waits_for_the_end_of_that_starts_second() {
    let mut bench = Bench::new(1, &[("TASKS_PER_SECOND", "2")]);
    let mut waits = Vec::new();
    for lateness in [0, 40, 0, 0] {
        let task = bench.arrive(FIRST, None, None, 10).0;
        if let Answer::Wait(Some(wait)) = bench.ask(task) {
            waits.push(wait);
            bench.pass(wait as Millis + lateness);
            assert_eq!(bench.ask(task), Answer::Start(1));
        }
    }
    assert_eq!(waits, [500, 460, 540]);
}

#[test]
fn only_at_a_slow_pace_is_a_call_that_is_a_poll_late_still_limited_by_it() {
    for (per_second, gap, expected) in [(1.6, 625, true), (2.0, 500, false)] {
        let mut bench = Bench::new(1, &[]);
        bench.state().pacing.pace = Some(Pace { per_second, throttled_at: EPOCH, ..Pace::default() });
        bench.start(FIRST, None);
        let due = bench.now.instant + std::time::Duration::from_millis(gap + 200);
        assert_eq!(bench.queue().limiter.is_pace_limited(due), expected, "{per_second}");
    }
}

#[test]
fn it_says_whether_tasks_or_jobs_have_the_slots() {
    let mut bench = Bench::new(1, &[("CONCURRENCY", "1")]);
    assert_eq!(bench.core.explain(FIRST, Reason::Concurrency, bench.now), "all 1 slots are in use");
    bench.core.set_open_jobs(FIRST, &[(CallSeq::new(EPOCH, 0), None)].into(), bench.now);
    assert_eq!(bench.core.explain(FIRST, Reason::Concurrency, bench.now), "1 open jobs are using all the slots");
}

#[test]
fn each_task_has_a_number_of_its_own_and_its_permit_gives_its_slot_back() {
    let bench = Bench::new(1, &[]);
    let admission = Admission::new(bench.core, Clock::System, Changes::default());
    let permits = [(); 2].map(|()| admission.open_poll(FIRST, bench.now.instant).into_task("{}", None).0);
    assert_ne!(permits[0].ticket().number(), permits[1].ticket().number());
    drop(permits);
    assert!(!admission.lock().holds_tasks(FIRST));
}

#[test]
fn a_batch_is_full_at_the_size_that_the_api_accepts() {
    let mut bench = Bench::new(1, &[("BATCH_SIZE", "10")]);
    bench.state().pacing.pace =
        Some(Pace { per_second: 50.0, throttled_at: EPOCH, batch_size: Some(2), ..Pace::default() });
    let [first, ..] = [(); 3].map(|()| bench.claim(FIRST, None));
    assert_eq!(bench.ask(first), Answer::Start(2));
}

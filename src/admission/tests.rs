//! The core by itself. It is given the time, so these need no runtime and wait for no clock.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::core::{Step, TaskId};
use super::{Admission, Budget, Core, Fault, Limiter, Outcome, Reason, Verdict, rows};
use crate::config::{Config, Limits, Policy, Settings};
use crate::lease::{
    BackPressure, Clock, Crashes, Digest, GroupKey, GroupSlots, GroupStarts, GroupsElsewhere, Holding, Millis, Needs,
    Now, Pace, PauseKind, Place, Round, SlotsElsewhere, Standing,
};
use crate::model::{Changes, Lifetime};

const EPOCH: Millis = 1_800_000_000_000;

struct Bench {
    core: Core,
    now: Now,
}

#[derive(Debug, PartialEq)]
enum Told {
    /// With this many tasks in its call, or 0 if another has started it.
    Start(usize),
    /// For this many milliseconds, if that is known.
    Wait(Option<u128>),
    Refused,
}

impl Bench {
    /// `settings` are variables without `WORKER_`. Each of the queues has them, and all are under any named limit.
    fn new(queues: usize, settings: &[(&str, &str)]) -> Self {
        let arn = |queue| format!("arn:aws:states:us-east-1:123456789012:activity:queue-{queue}");
        let mut all =
            Settings::from_iter(settings.iter().map(|(name, value)| (format!("WORKER_{name}"), value.to_string())));
        all.insert("WORKER_ACTIVITY_ARN".to_owned(), Vec::from_iter((0..queues).map(arn)).join(","));
        let (config, problems) = Config::read(&all, &[]);
        assert_eq!(problems, [""; 0]);
        let now = Now { instant: Instant::now(), wall: EPOCH };
        let mut core = Core::default();
        for (index, spec) in config.activities.iter().enumerate() {
            let limiters = Vec::from_iter([index].into_iter().chain(spec.limit.as_ref().map(|_| queues)));
            let budget = Budget::new(spec, config.reserve, Lifetime::LongRunning);
            core.add_queue(spec.clone().into(), limiters, budget, u64::MAX);
            core.limiters.push(Limiter::of_activity(spec, now));
            core.follow_policy(index, &Policy::new(spec, None));
        }
        core.add_lobbies(now);
        core.limiters.extend(config.limits.iter().map(|limit| Limiter::shared(&limit.name, limit.limits, now)));
        Self { core, now }
    }

    fn pass(&mut self, millis: Millis) {
        self.now = Now { instant: self.now.instant + Duration::from_millis(millis), wall: self.now.wall + millis };
        self.core.limiters.iter_mut().for_each(|limiter| _ = limiter.follow(self.now));
    }

    fn why_no_poll(&self, queue: usize) -> Option<Reason> {
        self.core.check_poll(queue, self.now).err().map(|blocked| blocked.reason)
    }

    /// A poll brings a task with an input of its own, which joins the line.
    #[track_caller]
    fn claim(&mut self, queue: usize) -> TaskId {
        self.claim_input(queue, Digest::of(&format!("{queue} {}", self.core.queues[queue].received)))
    }

    #[track_caller]
    fn claim_input(&mut self, queue: usize, input: Digest) -> TaskId {
        assert_eq!(self.why_no_poll(queue), None);
        self.core.queues[queue].polls += 1;
        let (task, _) = self.core.receive(queue, input, None, 10, self.now);
        self.core.join_line(task, 10, self.now);
        task
    }

    fn ask(&mut self, task: TaskId) -> Told {
        match self.core.ask(task, None, true, self.now) {
            Step::Start { tasks, .. } => Told::Start(tasks.len()),
            Step::Wait { until, .. } => Told::Wait(until.map(|at| (at - self.now.instant).as_millis())),
            Step::Refuse(_) => Told::Refused,
        }
    }

    #[track_caller]
    fn start(&mut self, queue: usize) -> TaskId {
        let task = self.claim(queue);
        assert_eq!(self.ask(task), Told::Start(1));
        task
    }

    fn end(&mut self, task: TaskId, outcome: &Outcome) -> Verdict {
        let verdict = self.core.finish(task, outcome, None, self.now);
        self.core.leave(task, self.now);
        verdict
    }

    #[track_caller]
    fn run(&mut self, outcome: &Outcome) -> Verdict {
        let task = self.start(0);
        self.end(task, outcome)
    }

    fn pause(&self) -> Option<Millis> {
        self.core.state(0, self.now).pause.map(|pause| pause.end() - self.now.wall)
    }
}

fn failed() -> Outcome {
    Outcome::Failed { error: "KeyError".to_owned(), fault: Fault::Other }
}

#[test]
fn a_slot_is_taken_from_before_the_poll_until_the_task_has_left() {
    let mut bench = Bench::new(1, &[("CONCURRENCY", "2")]);
    let task = bench.start(0);
    bench.core.queues[0].polls += 1;
    assert_eq!(bench.why_no_poll(0), Some(Reason::Concurrency));
    bench.core.finish(task, &Outcome::Succeeded, None, bench.now);
    assert_eq!(bench.why_no_poll(0), Some(Reason::Concurrency), "its report is still to be sent");
    bench.core.leave(task, bench.now);
    assert_eq!(bench.why_no_poll(0), None);
}

#[test]
fn starts_are_spaced_and_a_quiet_spell_earns_no_burst() {
    let mut bench = Bench::new(1, &[("TASKS_PER_SECOND", "4")]);
    bench.pass(60_000);
    bench.start(0);
    let [second, third] = [bench.claim(0), bench.claim(0)];
    assert_eq!([bench.ask(second), bench.ask(third)], [Told::Wait(Some(250)), Told::Wait(None)]);
    bench.pass(250);
    assert_eq!([bench.ask(second), bench.ask(third)], [Told::Start(1), Told::Wait(Some(250))]);
}

/// The starts of a backlog over ten seconds, in milliseconds, on a host that stands still for 40 in each 500.
fn starts_on_a_stalling_host(mut bench: Bench) -> Vec<Millis> {
    let (mut line, mut starts) = (VecDeque::new(), Vec::new());
    for time in 0..10_000 {
        while time % 500 < 460 && bench.why_no_poll(0).is_none() {
            line.push_back(bench.claim(0));
        }
        while time % 500 < 460
            && let Some(task) = line.pop_front_if(|first| bench.ask(*first) == Told::Start(1))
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
    bench.core.limiters[0].state.pace = Some(Pace { per_second: 50.0, throttled_at: EPOCH, ..Pace::default() });
    let starts = starts_on_a_stalling_host(bench).len();
    assert!((495..=500).contains(&starts), "{starts} starts");
}

#[test]
fn a_lowered_rate_holds_for_a_task_that_waits_already() {
    let mut bench = Bench::new(1, &[("TASKS_PER_SECOND", "4")]);
    bench.start(0);
    let waiting = bench.claim(0);
    let slower = Limits { tasks_per_second: Some(0.5), ..Limits::default() };
    bench.core.limiters[0].state.overrides.set(slower, None, bench.now.wall);
    bench.pass(250);
    assert_eq!(bench.ask(waiting), Told::Wait(Some(1_750)));
}

#[test]
fn a_start_that_one_limiter_refuses_takes_nothing_from_the_other() {
    let limits = ("LIMITS", r#"{"vendor": {"concurrency": 1}}"#);
    let mut bench = Bench::new(2, &[limits, ("LIMIT", "vendor"), ("REQUEUE", "true"), ("TASKS_PER_SECOND", "0.1")]);
    let first = bench.start(0);
    let second = bench.claim(1);
    assert!(matches!(bench.ask(second), Told::Wait(_)));
    bench.pass(300);
    bench.end(first, &Outcome::Succeeded);
    assert_eq!(bench.ask(second), Told::Start(1), "its own rate has counted no start yet");
}

#[test]
fn a_batch_starts_when_it_is_full_or_due() {
    let mut bench = Bench::new(1, &[("BATCH_SIZE", "3")]);
    let [first, second] = [bench.claim(0), bench.claim(0)];
    assert_eq!(bench.ask(first), Told::Wait(Some(1_000)));
    bench.claim(0);
    let fourth = bench.claim(0);
    assert_eq!([bench.ask(first), bench.ask(second)], [Told::Start(3), Told::Start(0)]);
    bench.pass(1_000);
    assert_eq!(bench.ask(fourth), Told::Start(1));
}

#[test]
fn the_breaker_doubles_its_pause_and_its_round_until_a_probe_succeeds() {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "2"), ("REQUEUE", "true")]);
    assert_eq!((bench.run(&failed()), bench.pause()), (Verdict::AsItIs, None));
    bench.run(&failed());
    assert_eq!((bench.why_no_poll(0), bench.pause()), (Some(Reason::Breaker), Some(5_000)));
    bench.pass(5_000);
    assert_eq!((bench.run(&failed()), bench.pause()), (Verdict::Requeue, Some(10_000)));
    bench.pass(10_000);
    let [good, _other] = [bench.start(0), bench.start(0)];
    assert_eq!(bench.why_no_poll(0), Some(Reason::Breaker));
    bench.end(good, &Outcome::Succeeded);
    assert_eq!(bench.why_no_poll(0), None);
}

#[test]
fn an_earlier_holders_probe_that_fails_during_the_pause_begins_no_round() {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "1"), ("REQUEUE", "true")]);
    bench.run(&failed());
    let (kind, cause) = (PauseKind::Breaker, String::new());
    let late = Round { kind, cause, began: EPOCH + 1, last_failure: EPOCH + 1, failed_tasks: 1, has_hung: false };
    bench.core.limiters[0].state.round = Some(late);
    bench.pass(5_000);
    bench.core.end_failed_round(0, true, bench.now);
    assert_eq!(bench.why_no_poll(0), None);
}

#[test]
fn jobs_and_tasks_open_the_same_breaker_and_a_job_counts_once() {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "2")]);
    let job = Place::new(EPOCH, 0);
    assert!(bench.core.limiters[0].hear_of_job(&failed(), job, None, None, bench.now).is_some());
    assert!(bench.core.limiters[0].hear_of_job(&failed(), job, None, None, bench.now).is_none());
    assert_eq!(bench.pause(), None);
    bench.pass(1);
    bench.run(&failed());
    assert_eq!(bench.pause(), Some(5_000));
}

#[test]
fn a_throttle_is_requeued_and_its_wait_holds_for_every_queue_of_the_limit() {
    let limits = ("LIMITS", r#"{"vendor": {"concurrency": 9}}"#);
    let mut bench = Bench::new(2, &[limits, ("LIMIT", "vendor"), ("REQUEUE", "true"), ("BREAKER_FAILURES", "1")]);
    assert_eq!(bench.run(&Outcome::Throttled { wait: Some(Duration::from_secs(30)) }), Verdict::Requeue);
    assert_eq!((bench.pause(), bench.why_no_poll(1)), (Some(30_000), Some(Reason::Paused)));
    assert!(!bench.core.limiters[0].is_breaker_open());
}

fn throttled() -> Outcome {
    Outcome::Throttled { wait: Some(Duration::from_secs(2)) }
}

impl Bench {
    #[track_caller]
    fn run_input(&mut self, input: &str, outcome: &Outcome) {
        let task = self.claim_input(0, Digest::of(input));
        assert_eq!(self.ask(task), Told::Start(1));
        self.end(task, outcome);
    }

    fn is_refused(&mut self, input: &str) -> bool {
        self.core.queues[0].polls += 1;
        let (task, refusal) = self.core.receive(0, Digest::of(input), None, 10, self.now);
        self.core.leave(task, self.now);
        refusal.is_some()
    }
}

#[test]
fn an_input_pauses_the_queue_once_and_then_waits_by_itself() {
    let mut bench = Bench::new(1, &[("REQUEUE", "true")]);
    bench.run_input("large", &throttled());
    assert_eq!(bench.pause(), Some(2_000));
    for own_wait in [5_000, 10_000] {
        bench.pass(2_000);
        let pace = bench.core.limiters[0].state.pace.clone();
        bench.run_input("large", &throttled());
        assert_eq!((bench.pause(), &bench.core.limiters[0].state.pace), (None, &pace));
        bench.pass(own_wait - 1);
        assert!(bench.is_refused("large") && !bench.is_refused("other"));
        bench.pass(1);
        assert!(!bench.is_refused("large"));
    }
}

#[test]
fn a_paced_call_that_is_throttled_after_a_resume_sets_a_new_pace() {
    let mut bench = Bench::new(1, &[("REQUEUE", "true")]);
    bench.run(&throttled());
    bench.pass(2_000);
    let paced = bench.start(0);
    bench.core.limiters[0].state = BackPressure::default();
    bench.end(paced, &throttled());
    assert_eq!(bench.core.state(0, bench.now).pace, Some(0.5));
}

#[test]
fn an_input_that_the_vendor_has_taken_stays_evidence() {
    let mut bench = Bench::new(1, &[("REQUEUE", "true")]);
    bench.run_input("same", &Outcome::Succeeded);
    for _ in 0..2 {
        bench.pass(5_000);
        bench.run_input("same", &throttled());
        assert_eq!(bench.pause(), Some(2_000));
    }
}

#[test]
fn while_every_call_is_throttled_the_rounds_grow_and_one_success_frees_their_inputs() {
    let mut bench = Bench::new(1, &[("REQUEUE", "true")]);
    let mut sizes = Vec::new();
    for input in 0..12 {
        bench.pass(bench.pause().unwrap_or(0).max(2_500));
        bench.run_input(&input.to_string(), &Outcome::Throttled { wait: None });
        sizes.push(bench.core.limiters[0].state.throttle_probes);
    }
    sizes.dedup();
    assert_eq!(sizes, [0, 2, 4, 8]);
    bench.pass(bench.pause().unwrap_or(0) + 2_000);
    bench.run_input("11", &Outcome::Succeeded);
    let state = &bench.core.limiters[0].state;
    assert!(state.throttle_wait.is_none() && state.throttled_inputs.each.len() <= 3, "{state:?}");
}

#[test]
fn a_thousand_inputs_are_remembered_in_full_and_more_in_short_and_none_for_long() {
    let mut bench = Bench::new(1, &[]);
    let call = Place::new(EPOCH, 0);
    for input in 0..1_100 {
        bench.core.limiters[0].hear_of_input(Digest::of(&input.to_string()), &throttled(), call, false, bench.now);
    }
    let remembered = |bench: &Bench| {
        let known = &bench.core.limiters[0].state.throttled_inputs;
        (known.each.len(), known.more.len())
    };
    assert_eq!(remembered(&bench), (1_000, 100));
    assert!((0..1_100).all(|input| bench.core.limiters[0].blame(Digest::of(&input.to_string())).is_some()));
    bench.pass(3_602_000);
    assert_eq!(remembered(&bench), (0, 0));
}

#[test]
fn a_job_whose_input_was_throttled_before_pauses_nothing() {
    let mut bench = Bench::new(1, &[("REQUEUE", "true")]);
    for expected in [Some(2_000), None] {
        bench.pass(10_000);
        let job = Place::new(bench.now.wall, 0);
        bench.core.limiters[0].hear_of_job(&throttled(), job, Some(Digest::of("large")), None, bench.now);
        assert_eq!(bench.pause(), expected);
    }
}

#[test]
fn during_a_watch_a_task_starts_once_it_is_written_down_and_a_suspect_once_it_is_alone() {
    let mut bench = Bench::new(2, &[("REQUEUE", "true")]);
    let [plain, suspect] = ["plain", "suspect"].map(Digest::of);
    let crashes = Crashes { watch_until: EPOCH + 60_000, suspects: [suspect, Digest::of("other")].into() };
    bench.core.follow_crashes(0, &crashes, &[].into(), bench.now);
    let first = bench.claim_input(0, plain);
    assert_eq!(bench.ask(first), Told::Wait(Some(2_000)));
    let second = bench.claim_input(0, suspect);
    bench.core.follow_crashes(0, &crashes, &[plain, suspect].into(), bench.now);
    assert_eq!([bench.ask(first), bench.ask(second)], [Told::Start(1), Told::Wait(Some(65_000))]);
    assert!(bench.is_refused("other"));
    assert_eq!([bench.why_no_poll(0), bench.why_no_poll(1)], [Some(Reason::Crash), None]);
    bench.end(first, &Outcome::Succeeded);
    assert_eq!(bench.ask(second), Told::Start(1));
    bench.end(second, &Outcome::Succeeded);
    let mut needs = Needs::default();
    bench.core.add_watch(0, &mut needs);
    assert_eq!((needs.cleared, bench.why_no_poll(0)), ([suspect].into(), None));
}

#[test]
fn an_output_puts_its_cost_in_place_of_the_mean() {
    let mut bench = Bench::new(1, &[("UNITS_PER_MINUTE", "60"), ("UNITS_KEY", "/units")]);
    let first = bench.start(0);
    assert_eq!(bench.why_no_poll(0), Some(Reason::Units), "there is no mean yet");
    bench.core.finish(first, &Outcome::Succeeded, Some(10.0), bench.now);
    bench.pass(9_000);
    let second = bench.claim(0);
    assert_eq!(bench.ask(second), Told::Wait(Some(1_000)));
}

#[test]
fn no_task_is_told_to_wait_for_a_time_that_has_come() {
    let mut bench = Bench::new(1, &[("CONCURRENCY", "1")]);
    let task = bench.claim(0);
    let elsewhere = SlotsElsewhere { all: 1, of_lapsed_holders: 1, lapsed_until: Some(EPOCH + 500) };
    let holding = Holding { may_poll: true, lapses: EPOCH + 60_000, renewed_slots: 1, elsewhere };
    bench.core.limiters[0].lease = Standing::Holder(holding);
    assert_eq!(bench.ask(task), Told::Wait(Some(500)));
    bench.pass(500);
    assert_eq!(bench.ask(task), Told::Wait(None), "it would spin until the keeper looks again");
}

#[test]
fn under_a_rate_nothing_starts_without_the_lease() {
    let mut bench = Bench::new(1, &[("TASKS_PER_SECOND", "4")]);
    let task = bench.claim(0);
    bench.core.limiters[0].lease = Standing::NotHolder;
    assert_eq!((bench.ask(task), bench.why_no_poll(0)), (Told::Refused, Some(Reason::NotHolder)));
}

/// Each group may start a task every 5 s.
const SLOW_GROUPS: &[(&str, &str)] =
    &[("GROUP_KEY", "/tenant"), ("GROUP_TASKS_PER_SECOND", "0.2"), ("REQUEUE", "true")];

impl Bench {
    /// A poll brings a task of this group, which gets its turn at once and joins the line.
    #[track_caller]
    fn claim_for(&mut self, group: &GroupKey) -> TaskId {
        self.core.queues[0].polls += 1;
        let (task, _) = self.core.receive(0, Digest::of("{}"), Some(group), 10, self.now);
        let turn = self.core.next_turn(0, self.now).ok().flatten().expect("it should be its turn");
        self.core.give_turn(0, turn, self.now);
        self.core.join_line(task, 10, self.now);
        task
    }
}

#[test]
fn a_holder_that_had_to_free_the_lease_twice_leaves_its_groups_true_last_starts() {
    let (mut bench, group) = (Bench::new(1, SLOW_GROUPS), GroupKey::of("acme"));
    let starts = GroupStarts { last: [(group.digest, EPOCH - 60_000)].into(), unseen_until: 0 };
    let as_stored = || Some(GroupsElsewhere { starts: &starts, slots: GroupSlots::default() });
    bench.core.follow_lease_of_groups(0, as_stored(), bench.now);
    let task = bench.claim_for(&group);
    assert_eq!(bench.ask(task), Told::Start(1));
    // Its write comes second, so the next read still names it.
    bench.core.follow_lease_of_groups(0, None, bench.now);
    bench.core.follow_lease_of_groups(0, as_stored(), bench.now);
    let mut needs = Needs::default();
    bench.core.add_groups(0, &mut needs);
    assert_eq!(needs.group_starts, Some([(group.digest, EPOCH)].into()));
}

#[test]
fn no_task_waits_for_its_groups_rate_past_its_latest_start() {
    let (mut bench, group) = (Bench::new(1, SLOW_GROUPS), GroupKey::of("acme"));
    let first = bench.claim_for(&group);
    assert_eq!(bench.ask(first), Told::Start(1));
    bench.pass(4_995);
    let second = bench.claim_for(&group);
    assert_eq!(bench.ask(second), Told::Wait(Some(5)));
    let latest = bench.now.instant + Duration::from_millis(4);
    assert!(matches!(bench.core.ask(second, Some(latest), true, bench.now), Step::Refuse(_)));
}

#[test]
fn a_panic_under_the_lock_shows_and_leaves_the_core_usable() {
    let admission = Admission::new(Bench::new(1, &[]).core, Clock::System, Changes::default());
    let panics = std::panic::AssertUnwindSafe(|| admission.with(|_| std::panic::resume_unwind(Box::new(()))));
    assert!(!admission.has_panicked() && std::panic::catch_unwind::<_, ()>(panics).is_err());
    assert!(admission.has_panicked() && admission.with(|core| core.queues.len()) == 1);
}

/// Against the plain definition, for calls that end in any order.
#[test]
fn the_longest_row_is_that_of_the_failures_after_the_last_success_that_no_running_call_parts() {
    let mut random = fastrand::Rng::with_seed(7);
    let place = |call: usize| Place::new(EPOCH + call as u64, 0);
    for _ in 0..300 {
        let mut state = BackPressure::default();
        let mut order = Vec::from_iter(0..12);
        random.shuffle(&mut order);
        // `r` is running, `s` a success, `f` a failure, and `n` says nothing.
        let mut calls = ['r'; 12];
        for call in order {
            calls[call] = random.choice(['s', 'f', 'f', 'f', 'f', 'n']).unwrap();
            match calls[call] {
                _ if place(call) <= state.horizon => {}
                's' => rows::succeeded(&mut state, place(call)),
                'f' => rows::failed(&mut state, place(call), "KeyError"),
                _ => {}
            }
            let since_success = calls.rsplit(|it| *it == 's').next().unwrap();
            let rows = since_success.split(|it| *it == 'r').map(|row| row.iter().filter(|it| **it == 'f').count());
            let running = Vec::from_iter((0..12).filter(|call| calls[*call] == 'r').map(place));
            rows::join(&mut state, |places| running.iter().any(|it| places.contains(it)));
            assert_eq!(Some(rows::longest(&state) as usize), rows.max(), "{calls:?}");
        }
    }
}

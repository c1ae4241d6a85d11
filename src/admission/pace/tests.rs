//! Each phase of the pace, and the window, with calls that are made by hand.

use std::time::Duration;

use tokio::time::Instant;

use super::{Attempt, History, Pacer, Ramp, Reaction, Rejection};
use crate::lease::{Background, Millis, Now, Pace, Pacing, Phase, ProbeDown, Window, WindowCause};

struct Api {
    pacer: Pacer,
    pacing: Pacing,
    now: Now,
    running: Vec<Attempt>,
    /// Of the calls that start from now on.
    history: History,
}

impl Api {
    fn new() -> Self {
        let now = Now { instant: Instant::now(), wall: 1_000_000 };
        Self { pacer: Pacer::default(), pacing: Pacing::default(), now, running: Vec::new(), history: History::Clean }
    }

    fn paced(per_second: f64, phase: Phase) -> Self {
        let mut api = Self::new();
        api.pacing.pace = Some(Pace { per_second, phase, ..Pace::default() });
        api
    }

    fn pace(&self) -> &Pace {
        self.pacing.pace.as_ref().unwrap()
    }

    fn window(&self) -> Option<usize> {
        self.pacing.window.map(|window| window.calls)
    }

    fn pass(&mut self, millis: Millis) {
        self.now = Now { instant: self.now.instant + Duration::from_millis(millis), wall: self.now.wall + millis };
    }

    fn start(&mut self) {
        let call = Attempt::new(self.now.instant, 1, self.pacing.pace.is_some(), self.history);
        let call = self.pacer.started(&mut self.pacing, call, self.running.len(), false);
        self.running.push(call);
    }

    /// The oldest call succeeds.
    fn succeed(&mut self, end_of_refusal: Option<Millis>) {
        let call = self.running.remove(0);
        let mut others = self.running.iter().map(|call| call.started);
        self.pacer.succeeded(&mut self.pacing, call, Some(&mut others), end_of_refusal, self.now);
    }

    fn reject(&mut self, position: usize, wait: Millis) -> Reaction {
        let call = self.running.remove(position);
        let rejection =
            Rejection { call, wait, may_be_timeout: true, tests_pace: true, has_groups: false, is_in_backoff: false };
        let mut others = self.running.iter().map(|call| call.started);
        self.pacer.rejected(&mut self.pacing, rejection, Some(&mut others), self.now)
    }

    fn start_paced(&mut self) {
        self.pass((1_000.0 / self.pace().per_second).round() as Millis);
        self.start();
    }

    /// Calls at the pace, which succeed at once.
    fn accept(&mut self, calls: usize) {
        for _ in 0..calls {
            self.start_paced();
            self.succeed(None);
        }
    }

    fn throttle(&mut self) -> Reaction {
        self.start_paced();
        self.reject(0, 0)
    }

    /// One more call beside those that are running, which is rejected after 20 ms.
    fn try_one_more(&mut self) {
        self.start();
        self.pass(20);
        self.reject(self.running.len() - 1, 0);
    }
}

#[track_caller]
fn assert_near(value: f64, expected: f64) {
    assert!((value / expected - 1.0).abs() < 0.05, "{value} should be about {expected}");
}

const CRUISE: Phase = Phase::Cruise { calls_left: 1_000.0 };

fn probing_down(length: f64) -> Api {
    Api::paced(5.0, Phase::ProbeDown(ProbeDown { length, back_to: 8.0, ..ProbeDown::default() }))
}

#[test]
fn slow_start_begins_at_what_a_burst_got_through() {
    let mut api = Api::new();
    (0..64).for_each(|_| api.start());
    let reactions = Vec::from_iter((0..59).map(|_| api.reject(5, 0)));
    assert_eq!(reactions.iter().filter(|reaction| **reaction == Reaction::Cut).count(), 1);
    assert_eq!((api.pace().per_second, api.pace().phase), (5.0, Phase::SlowStart { from: 5.0 }));
}

#[test]
fn rejections_that_are_slow_to_come_do_not_lower_the_pace() {
    let mut api = Api::new();
    (0..64).for_each(|_| api.start());
    api.pass(800);
    api.start();
    (0..14).for_each(|_| _ = api.reject(50, 0));
    assert_eq!(api.pace().per_second, 50.0);
}

#[test]
fn a_cut_is_corrected_for_calls_under_way_that_fail_for_an_unknown_reason() {
    let mut api = Api::new();
    (0..10).for_each(|_| api.start());
    api.reject(9, 0);
    api.running.split_off(3).into_iter().for_each(|call| api.pacer.failed(&mut api.pacing, call));
    assert_near(api.pace().per_second, 3.0);
}

#[test]
fn among_random_rejections_slow_start_adds_a_tenth_for_each_call() {
    let mut api = Api::paced(1.0, Phase::SlowStart { from: 0.0 });
    api.pacing.background = Some(Background { calls: 100.0, rejections: 20.0, excess: 0.0 });
    api.accept(2);
    assert_near(api.pace().per_second, 1.21);
}

#[test]
fn slow_start_doubles_the_pace_each_second_while_the_pace_holds_calls_back() {
    let mut api = Api::paced(100.0, Phase::SlowStart { from: 0.0 });
    let end = api.now.wall + 1_000;
    while api.now.wall < end {
        api.accept(1);
    }
    assert_near(api.pace().per_second, 200.0);

    let before = api.pace().per_second;
    api.pacer.started(&mut api.pacing, Attempt::new(api.now.instant, 1, false, History::Clean), 0, false);
    assert_eq!(api.pace().per_second, before);
}

#[test]
fn a_cut_in_slow_start_goes_no_lower_than_a_rate_that_was_accepted() {
    let mut api = Api::paced(20.0, Phase::SlowStart { from: 10.0 });
    assert_eq!(api.throttle(), Reaction::Cut);
    assert_eq!((api.pace().per_second, api.pace().phase), (9.8, Phase::Cruise { calls_left: 20.0 }));
}

#[test]
fn a_cruise_keeps_its_pace_and_leads_to_a_probe_up() {
    let mut api = Api::paced(5.0, Phase::Cruise { calls_left: 20.0 });
    api.accept(19);
    assert!(matches!(api.pace().phase, Phase::Cruise { .. }));
    api.accept(1);
    assert_eq!((api.pace().per_second, api.pace().phase), (5.0, Phase::ProbeUp { from: 5.0 }));
}

#[test]
fn a_cruise_lasts_ten_times_the_wait_that_the_api_asked_for() {
    let mut api = Api::paced(10.0, Phase::SlowStart { from: 10.0 });
    api.start_paced();
    api.reject(0, 30_000);
    assert_eq!(api.pace().phase, Phase::Cruise { calls_left: 300.0 * 9.8 });
}

#[test]
fn a_probe_up_begins_slowly_and_finds_a_doubled_limit_in_about_a_minute() {
    let mut api = Api::paced(10.0, Phase::ProbeUp { from: 10.0 });
    let began = api.now.wall;
    api.accept(100);
    assert!((10.2..10.5).contains(&api.pace().per_second), "{}", api.pace().per_second);
    while api.pace().per_second < 20.0 {
        api.accept(1);
    }
    assert!((40_000..60_000).contains(&(api.now.wall - began)), "{}", api.now.wall - began);
}

#[test]
fn a_cut_in_a_probe_up_takes_off_at_most_a_tenth() {
    let mut api = Api::paced(12.0, Phase::ProbeUp { from: 10.0 });
    api.throttle();
    assert_near(api.pace().per_second, 10.8);
    assert!(matches!(api.pace().phase, Phase::Cruise { .. }));
}

#[test]
fn a_cut_in_a_cruise_begins_a_probe_down() {
    let mut api = Api::paced(10.0, CRUISE);
    api.throttle();
    assert_eq!(api.pace().per_second, 5.0);
    assert_eq!(api.pace().phase, Phase::ProbeDown(ProbeDown { length: 50.0, back_to: 10.0, ..ProbeDown::default() }));
}

#[test]
fn a_probe_down_that_meets_no_rejection_looks_for_the_limit_again() {
    let mut api = probing_down(50.0);
    api.accept(50);
    assert_eq!((api.pace().phase, api.pacing.background), (Phase::SlowStart { from: 5.0 }, None));
}

#[test]
fn a_probe_down_that_meets_rejections_takes_them_for_random_and_undoes_its_cut() {
    let mut api = probing_down(50.0);
    for _ in 0..10 {
        assert_eq!(api.throttle(), Reaction::None);
        api.accept(5);
    }
    assert_eq!(api.pacing.background, Some(Background { calls: 50.0, rejections: 10.0, excess: 0.0 }));
    assert_eq!((api.pace().per_second, api.pace().phase), (8.0, Phase::SlowStart { from: 0.0 }));
}

#[test]
fn a_probe_down_leaves_out_a_call_that_turns_out_to_follow_a_rejection() {
    let mut api = probing_down(50.0);
    api.accept(3);
    (0..2).for_each(|_| api.start_paced());
    (0..2).for_each(|_| _ = api.reject(0, 0));
    let counted = ProbeDown { length: 50.0, back_to: 8.0, calls: 4.0, rejections: 1.0 };
    assert_eq!(api.pace().phase, Phase::ProbeDown(counted));
}

#[test]
fn a_probe_down_is_cut_short_if_it_is_still_above_a_limit() {
    let mut api = probing_down(1_000.0);
    let is_cut = |_: &usize| (api.accept(1), api.throttle()).1 == Reaction::Cut;
    assert_eq!((1..100).find(is_cut), Some(20));
}

#[test]
fn only_rejections_beyond_the_random_share_cut_the_pace() {
    for (accepted_between, is_cut) in [(4, false), (1, true)] {
        let mut api = Api::paced(5.0, CRUISE);
        api.pacing.background = Some(Background { calls: 100.0, rejections: 20.0, excess: 0.0 });
        let has_cut = (0..50).any(|_| (api.accept(accepted_between), api.throttle()).1 == Reaction::Cut);
        assert_eq!(has_cut, is_cut);
    }
}

#[test]
fn an_outage_costs_one_cut_which_a_failed_probe_undoes() {
    let mut api = Api::paced(2.0, Phase::ProbeUp { from: 2.0 });
    let reactions = [(); 3].map(|()| api.throttle());
    assert_eq!(reactions, [Reaction::Cut, Reaction::None, Reaction::AllRejected]);
    assert!(api.pace().per_second < 2.0);
    api.pacer.probe_failed(&mut api.pacing);
    assert_eq!(api.pace().phase, Phase::ProbeUp { from: 2.0 });
    assert_near(api.pace().per_second, 2.0);
}

#[test]
fn a_cut_that_the_api_has_accepted_outlasts_a_later_outage() {
    let mut api = Api::paced(10.0, CRUISE);
    api.throttle();
    api.accept(1);
    api.pacer.probe_failed(&mut api.pacing);
    assert_eq!(api.pace().per_second, 5.0);
}

#[test]
fn a_run_of_rejections_does_not_end_the_probe_down_that_is_to_measure_them() {
    let mut api = Api::paced(1.0, Phase::ProbeDown(ProbeDown { length: 30.0, ..ProbeDown::default() }));
    api.accept(3);
    assert_eq!([(); 3].map(|()| api.throttle())[2], Reaction::AllRejected);
    assert_eq!(api.pace().per_second, 1.0);
}

#[test]
fn what_retries_took_off_the_pace_comes_back_if_their_inputs_turn_out_to_be_bad() {
    for (first_history, pace_afterwards) in [(History::Retry, 10.0), (History::Clean, 5.0)] {
        let mut api = Api::paced(10.0, CRUISE);
        api.history = first_history;
        api.throttle();
        api.history = History::Blamed;
        api.start_paced();
        assert_eq!(api.pace().per_second, pace_afterwards);
    }
}

/// The API takes this many calls, and is back a minute after the first.
fn burst(api: &mut Api, calls: usize) {
    let began = api.now.wall;
    for _ in 0..calls {
        api.pass(100);
        api.start();
        api.succeed(None);
    }
    api.pass(began + 60_000 - api.now.wall);
    api.start();
    api.succeed(Some(api.now.wall));
}

#[test]
fn bursts_that_keep_their_size_at_a_slower_pace_show_a_long_window_and_others_show_outages() {
    for (second_burst, is_window) in [(120, true), (80, false)] {
        let mut api = Api::paced(10.0, CRUISE);
        burst(&mut api, 120);
        assert_near(api.pace().per_second, 3.0);
        burst(&mut api, second_burst);
        assert_eq!(api.pace().has_long_window, is_window);
        assert_eq!(matches!(api.pace().phase, Phase::SlowStart { .. }), !is_window);
        assert_eq!(api.pace().per_second < 2.1, is_window);
    }
}

/// It has four calls running, and has twice rejected a fifth.
fn at_a_cap() -> Api {
    let mut api = Api::new();
    (0..4).for_each(|_| api.start());
    api.try_one_more();
    api.try_one_more();
    assert_eq!(api.window(), None, "the second came within a round");
    api.pass(1_000);
    api.try_one_more();
    api
}

#[test]
fn a_cap_is_tried_again_at_once_and_then_ever_more_seldom() {
    let mut api = at_a_cap();
    let mut holds = Vec::new();
    for _ in 0..6 {
        let mut successes = 0;
        while api.window() == Some(4) {
            api.pass(250);
            api.succeed(None);
            api.start();
            successes += 1;
        }
        holds.push(successes - 1);
        api.try_one_more();
    }
    assert_eq!(holds, [0, 4, 16, 64, 100, 100]);
}

#[test]
fn a_cap_explains_calls_that_are_rejected_together_however_long_that_takes() {
    let mut api = at_a_cap();
    (0..2).for_each(|_| api.start());
    api.pass(200);
    assert_eq!([api.reject(5, 0), api.reject(4, 0)], [Reaction::None, Reaction::None]);
    assert_eq!(api.window(), Some(4));
}

#[test]
fn a_cap_is_forgotten_once_the_api_takes_more() {
    let mut api = at_a_cap();
    api.succeed(None);
    (0..2).for_each(|_| api.start());
    assert_eq!(api.window(), Some(5));
    api.pass(100);
    api.succeed(None);
    assert_eq!(api.window(), None);
}

#[test]
fn a_round_of_timeouts_shrinks_the_window_once_to_half_of_what_got_through() {
    let mut api = Api::new();
    (0..64).for_each(|_| api.start());
    api.pass(1_000);
    (0..12).for_each(|_| api.succeed(None));
    api.pass(2_000);
    (0..52).for_each(|_| _ = api.reject(0, 0));
    assert_eq!((api.window(), api.pacing.pace), (Some(6), None));
}

#[test]
fn a_timeout_that_a_later_call_has_overtaken_shrinks_nothing() {
    let mut api = Api::new();
    api.start();
    api.pass(10);
    api.start();
    api.running.swap(0, 1);
    api.pass(1_000);
    api.succeed(None);
    api.pass(2_000);
    api.reject(0, 0);
    assert_eq!(api.window(), None);
}

#[test]
fn after_timeouts_the_window_grows_while_calls_take_well_under_half_of_the_timeout() {
    for (call_time, window) in [(1_000, 5), (4_500, 4)] {
        let mut api = Api::new();
        api.pacing.window =
            Some(Window { calls: 4, hold: 9, cause: WindowCause::Timeouts { after: 10_000 }, rejected_at: 0 });
        (0..4).for_each(|_| api.start());
        api.running.reverse();
        api.pass(call_time);
        api.succeed(None);
        assert_eq!(api.window(), Some(window));
    }
}

#[test]
fn a_ramp_doubles_each_second_and_follows_each_recent_pause_once() {
    let (mut ramp, began) = (Ramp::default(), Instant::now());
    let after = |seconds: u64| began + Duration::from_secs(seconds);
    ramp.started(1_000, began, 500_000);
    assert_eq!(ramp.rate(began, None), None, "that pause ended long ago");
    ramp.started(499_000, began, 500_000);
    ramp.started(499_000, after(1), 501_000);
    assert_eq!([0, 3, 10].map(|seconds| ramp.rate(after(seconds), None)), [Some(2.0), Some(16.0), None]);
    assert_eq!(ramp.rate(began, Some(50.0)), Some(25.0));
}

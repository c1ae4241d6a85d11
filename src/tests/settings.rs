//! Settings, as people write them.

use super::rig::{assert_mentions, secs};
use crate::admission::Budget;
use crate::config::{Config, PollMode};
use crate::model::{Error, ErrorKind, Lifetime};
use crate::worker::{Activity, Worker};

const ACTIVITY: &str = "arn:aws:states:eu-west-1:123456789012:activity:a";
const RELEASE: &str = "arn:aws:states:eu-west-1:123456789012:stateMachine:r";

fn read(settings: &[(&str, &str)]) -> Result<Config, Error> {
    let builder = Worker::builder().activity_arn(ACTIVITY).handler(async |(): (), _| Ok(()));
    Ok(settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value)).plan()?.config.clone())
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let whole = read(&[]).unwrap();
    let config = &whole.activities[0];
    assert_eq!((config.concurrency, config.min_pollers, config.max_pollers), (64, 1, 16));
    assert_eq!((config.poll_time, config.task_time, whole.reserve), (secs(5), secs(30), secs(5)));
    assert_eq!(
        (config.poll_mode, crate::config::Policy::new(config, None).heartbeat, whole.warnings.len()),
        (PollMode::Wait, Some(secs(10)), 0)
    );
    assert_eq!(read(&[("WORKER_RELEASE_ARN", RELEASE)]).unwrap().activities[0].poll_mode, PollMode::Release);
    assert_eq!(read(&[("WORKER_MIN_POLLERS", "100")]).unwrap().activities[0].max_pollers, 100);
}

#[test]
fn blanks_line_ends_and_letter_case_change_nothing() {
    let clean = read(&[("WORKER_POLL_MODE", "hang-up"), ("WORKER_POLL_SECONDS", "2.5")]).unwrap();
    let messy = read(&[
        ("WORKER_ACTIVITY_ARN", &format!(" {ACTIVITY} ,\r\n")),
        ("WORKER_POLL_MODE", " Hang_Up\r"),
        ("WORKER_POLL_SECONDS", "2.50 "),
        ("WORKER_RELEASE_ARN", ""),
        ("WORKER_CONCURRENCY", "  "),
    ]);
    assert_eq!((messy.unwrap(), clean.activities[0].poll_time), (clean.clone(), secs(2.5)));
    assert_mentions(&clean.warnings[0], &["can leave a task unanswered"]);
}

#[test]
fn all_problems_are_reported_together_with_value_and_fix() {
    let error = read(&[
        ("WORKER_ACTIVITY_ARN", RELEASE),
        ("WORKER_CONCURRENCY", "0"),
        ("WORKER_MIN_POLLERS", "8"),
        ("WORKER_MAX_POLLERS", "4"),
        ("WORKER_POLL_MODE", "release"),
        ("WORKER_POLL_SECONDS", "NaN"),
        ("WORKER_TASK_SECONDS", "30s"),
        ("WORKER_RESERVE_SECONDS", "0.5"),
        ("WORKER_HEARTBEAT_SECONDS", "-1"),
    ])
    .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidSettings);
    assert_mentions(
        error,
        &[
            "arn:aws:states:REGION:ACCOUNT:activity:NAME",
            r#"WORKER_CONCURRENCY is "0": use a whole number from 1"#,
            r#"WORKER_MAX_POLLERS is "4": raise it"#,
            r#"WORKER_POLL_SECONDS is "NaN""#,
            r#"WORKER_TASK_SECONDS is "30s""#,
            r#"WORKER_RESERVE_SECONDS is "0.5""#,
            r#"WORKER_HEARTBEAT_SECONDS is "-1""#,
        ],
    );
}

#[test]
fn a_missing_or_repeated_arn_and_a_missing_handler_are_refused() {
    assert_mentions(read(&[("WORKER_ACTIVITY_ARN", "")]).unwrap_err(), &["WORKER_ACTIVITY_ARN is not set"]);
    assert_mentions(read(&[("WORKER_POLL_MODE", "release")]).unwrap_err(), &["WORKER_RELEASE_ARN is not set"]);
    assert_mentions(read(&[("WORKER_ACTIVITY_ARN", ",")]).unwrap_err(), &["holds no ARN"]);
    assert_mentions(read(&[("WORKER_ACTIVITY_ARN", &format!("{ACTIVITY},{ACTIVITY}"))]).unwrap_err(), &["only once"]);
    assert_mentions(Worker::builder().activity_arn(ACTIVITY).build().unwrap_err(), &["has no handler"]);
}

#[test]
fn a_near_miss_of_a_limit_that_is_unset_is_refused_and_any_other_name_gets_a_warning() {
    for (written, meant) in [
        ("WORKER_TASK_PER_SECOND", "WORKER_TASKS_PER_SECOND"),
        ("WORKER_TASKS_PER_MINUTE", "WORKER_TASKS_PER_SECOND"),
        ("WORKER_CONCURENCY", "WORKER_CONCURRENCY"),
        ("worker_concurrency", "WORKER_CONCURRENCY"),
        ("WORKER_UNITS_PER_MIN", "WORKER_UNITS_PER_MINUTE"),
        ("WORKER_LIMTI", "WORKER_LIMIT"),
    ] {
        assert_mentions(read(&[(written, "1")]).unwrap_err(), &[written, &format!("write {meant},")]);
    }
    for settings in [
        &[("WORKER_CONCURENCY", "8"), ("WORKER_CONCURRENCY", "8")][..],
        &[("WORKER_CONCURENCY", "")],
        &[("WORKER_CURRENCY_CODE", "EUR")],
        &[("WORKER_TASKS_TABLE", "tasks")],
        &[("WORKER_LIST", "a")],
    ] {
        assert_mentions(&read(settings).unwrap().warnings[0], &[settings[0].0, "not a setting"]);
    }
}

#[test]
fn a_limit_that_no_activity_is_under_is_refused() {
    let unused = read(&[("WORKER_LIMITS", r#"{"vendor": {"concurrency": 1}}"#)]);
    assert_mentions(unused.unwrap_err(), &[r#"set WORKER_LIMIT to "vendor""#]);

    let worker =
        Worker::builder().activity_arn(format!("{ACTIVITY}, {ACTIVITY}-orders")).handler(async |(): (), _| Ok(()));
    let mistyped = worker.clone().activity(Activity::new("a-order").concurrency(2));
    assert_mentions(mistyped.build().unwrap_err(), &[r#""a-order" applies to nothing"#, "write a-orders"]);
    worker.handler_for("of-another-deployment", async |(): (), _| Ok(())).build().unwrap();
}

#[test]
fn in_lambda_a_limit_that_is_set_needs_a_table_or_off() {
    let named = [("WORKER_LIMITS", r#"{"v": {}}"#), ("WORKER_LIMIT", "v"), ("WORKER_REQUEUE", "true")];
    let units = [("WORKER_UNITS_PER_MINUTE", "9"), ("WORKER_UNITS_KEY", "/n")];
    for limit in [&[("WORKER_CONCURRENCY", "3")][..], &[("WORKER_TASKS_PER_SECOND", "3")], &units, &named] {
        let verdict = |table| read(&[limit, &[("WORKER_TABLE", table)]].concat()).unwrap().require_table_for_limits();
        assert_mentions(verdict("").unwrap_err(), &["WORKER_TABLE=off"]);
        assert_eq!([verdict("limits"), verdict(" Off ")], [Ok(()), Ok(())]);
    }
    assert_eq!(read(&[]).unwrap().require_table_for_limits(), Ok(()));
    assert_eq!(read(&[("WORKER_TABLE", "off")]).unwrap().table, None);
}

#[test]
fn pointers_to_units_are_parted_by_commas() {
    let pointers =
        |text| read(&[("WORKER_UNITS_KEY", text)]).map(|config| config.activities[0].units_key.clone().unwrap());
    assert_eq!(pointers("/usage/in , /usage/out,\r\n").unwrap(), ["/usage/in", "/usage/out"]);
    assert_eq!(pointers("/a,b").unwrap(), ["/a,b"]);
    for bad in ["/usage/in,usage/out", ","] {
        assert_mentions(pointers(bad).unwrap_err(), &["starts with a slash"]);
    }
}

#[test]
fn a_rate_is_a_positive_number() {
    assert_eq!(read(&[("WORKER_TASKS_PER_SECOND", " .5 ")]).unwrap().activities[0].tasks_per_second, Some(0.5));
    for bad in ["0", "-1", "inf", "5/s"] {
        assert_mentions(read(&[("WORKER_TASKS_PER_SECOND", bad)]).unwrap_err(), &[bad, "no limit"]);
    }
}

#[test]
fn watching_and_metrics_settings_are_checked() {
    let own = read(&[("WORKER_RELEASE_ARN", RELEASE), ("WORKER_WATCH_ARNS", RELEASE)]);
    assert_mentions(own.unwrap_err(), &["starts that state machine itself"]);
    let machines = |count| Vec::from_iter((0..count).map(|n| format!("{RELEASE}{n}"))).join(", ");
    assert_eq!(read(&[("WORKER_WATCH_ARNS", &machines(30))]).unwrap().watched.len(), 30);
    assert_mentions(read(&[("WORKER_WATCH_ARNS", &machines(31))]).unwrap_err(), &["at most 30"]);
    assert_eq!(read(&[("WORKER_METRICS_NAMESPACE", " Off\r")]).unwrap().metrics_namespace, None);
    for bad in ["AWS/States", "a\"b", &"a".repeat(256)] {
        assert_mentions(read(&[("WORKER_METRICS_NAMESPACE", bad)]).unwrap_err(), &["use off, or up to 255"]);
    }
}

#[test]
fn in_lambda_the_defaults_of_many_activities_shrink_to_fit_and_what_is_set_stays() {
    let config = |count: usize, first_concurrency: Option<usize>, has_lambdas_limits| {
        let arn = |number| format!("arn:aws:states:us-east-1:123456789012:activity:a{number}");
        let entry =
            |number| serde_json::json!({"arn": arn(number), "concurrency": first_concurrency.filter(|_| number == 0)});
        let list = serde_json::Value::from_iter((0..count).map(entry));
        let mut builder = crate::worker::Worker::builder().activities_json(list.to_string()).function("theirs");
        builder.has_lambdas_limits = has_lambdas_limits;
        builder.config().0
    };
    let slots = |config: crate::config::Config| {
        config.require_fit_in_lambda().ok().map(|()| [0, 1].map(|index| config.activities[index].concurrency))
    };
    assert_eq!(slots(config(8, None, true)), Some([64, 64]));
    assert_eq!(slots(config(9, None, true)), Some([62, 62]));
    assert_eq!(slots(config(25, Some(300), true)), Some([300, 12]));
    assert_eq!(slots(config(25, Some(700), true)), None);
    assert_eq!(config(25, None, false).activities[1].concurrency, 64);
}

/// The deployments get the same file in the end-to-end tests.
#[tokio::test]
async fn the_good_settings_are_taken_and_the_bad_ones_refused() {
    for line in include_str!("../../tests/inputs/settings.jsonl").lines() {
        let mut case: serde_json::Value = serde_json::from_str(line).unwrap();
        let mut entry = case["activity"].take();
        entry["arn"] = ACTIVITY.into();
        entry["name"] = "quote".into();
        let mut worker =
            Worker::builder().activities_json(format!("[{entry}]")).table("limits").set("WORKER_ECHO", true);
        worker = worker.limits_json(case.get("limits").map(ToString::to_string).unwrap_or_default());
        (worker.has_echo, worker.has_lambdas_limits) = (true, true);
        let verdict = worker.plan().and_then(|plan| {
            let spec = &plan.config.activities[0];
            let now = tokio::time::Instant::now();
            Budget::new(spec, plan.config.reserve, Lifetime::from_now(Some(secs(300)))).require_one_poll(spec, now)?;
            plan.require_fit_in_lambda()
        });
        assert_eq!(verdict.is_ok(), case["good"] == true, "{}: {verdict:?}", case["why"]);
    }
}

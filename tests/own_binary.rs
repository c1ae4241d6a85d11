//! A user's binary has the commands, with the handlers and settings of its code. This program is both that binary and
//! its test.

mod common;

use std::process::{Command, ExitCode};

use common::{Local, isolated, run};
use serde_json::{Value, json};
use sfn_activity_worker::{Activity, Builder, Context, Failure, Worker};

const IS_THE_WORKER: &str = "IS_THE_WORKER";

async fn quote(input: Value, _: Context) -> Result<u32, Failure> {
    let items = input["items"].as_str().unwrap_or("1");
    Ok(items.parse::<u32>()? * 250)
}

fn worker() -> Builder {
    let quote = Activity::new("quote").handler(quote).concurrency(3);
    Worker::from_env().activity(quote).activity(Activity::new("buy").handler(async |_: Value, _| Ok("bought")))
}

fn own(arguments: &[&str]) -> Command {
    let mut command = isolated(std::env::current_exe().unwrap());
    command.env(IS_THE_WORKER, "1").args(arguments);
    command
}

#[tokio::main]
async fn main() -> ExitCode {
    if std::env::var_os(IS_THE_WORKER).is_some() {
        return worker().main().await;
    }
    the_demo_runs_its_handlers();
    limit_and_status_go_by_its_code();
    rust_log_shows_the_cause_of_an_error_with_no_name();
    ExitCode::SUCCESS
}

fn the_demo_runs_its_handlers() {
    run(&mut own(&["demo", "-"]), r#"{"items": "2"}"#).assert_prints(&["500"]);
    run(&mut own(&["demo", "-", "--activity", "buy"]), "{}").assert_prints(&["bought"]);
    let invoked =
        run(&mut own(&["invoke", "events/schedule.json", "--local", "--tasks", "-", "--activity", "buy"]), "{}");
    assert_eq!(invoked.summary()["activities"]["buy"]["succeeded"], 1);
}

fn limit_and_status_go_by_its_code() {
    let local = Local::start(&["--activity", "quote", "--activity", "buy"]);
    let operate = |arguments: &[&str]| {
        run(own(arguments).envs(&local.settings).envs([("WORKER_TABLE", "limits"), ("WORKER_CONCURRENCY", "9")]), "")
    };
    operate(&["limit", "quote", "--concurrency", "2"]).assert_prints(&["concurrency 2 (deployed: 3)"]);
    let status = operate(&["status", "--json"]).summary();
    let slots = status["activities"].as_array().unwrap().iter().map(|it| it["deployed"]["concurrency"].clone());
    assert_eq!(Value::from_iter(slots), json!([3, 9]));
}

fn rust_log_shows_the_cause_of_an_error_with_no_name() {
    let logs = |level: &str| run(own(&["demo", "-"]).env("RUST_LOG", level), r#"{"items": "many"}"#).stderr;
    assert!(logs("warn, sfn_activity_worker=debug").contains("invalid digit"));
    assert!(logs("info").contains("task failed") && !logs("info").contains("invalid digit"));
    assert!(!logs("error").contains("task failed") && logs("a=b=c").contains("RUST_LOG is ignored"));
}

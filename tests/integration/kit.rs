//! The test kit, through the public interface alone.

use std::time::Duration;

use serde_json::json;
use sfn_activity_worker::testing::{Outcome, TestKit};
use sfn_activity_worker::{Context, ErrorKind, Failure, Limit, Worker};

async fn nap(seconds: u64, _: Context) -> Result<u64, Failure> {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    Ok(seconds)
}

#[tokio::test(start_paused = true)]
async fn long_handlers_and_deadlines_pass_at_once_on_a_paused_clock() {
    let kit = TestKit::new(Worker::builder().handler(nap)).unwrap();
    assert_eq!(kit.run(200).await.unwrap(), Outcome::Succeeded(json!(200)));
    assert_eq!(kit.run(400).await.unwrap().error(), Some("Worker.DeadlineExceeded"));

    let patient = TestKit::new(Worker::builder().handler(nap).task_time(Duration::from_secs(400))).unwrap();
    assert_eq!(patient.run(400).await.unwrap(), Outcome::Succeeded(json!(400)));
}

#[tokio::test(start_paused = true)]
async fn a_stopped_execution_is_revoked() {
    let kit = TestKit::new(Worker::builder().handler(nap)).unwrap();
    let execution = kit.start(100);
    assert_eq!(execution.outcome(), Outcome::Running);
    let stop = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        execution.stop();
    };
    let (summary, ()) = tokio::join!(kit.invoke(json!({}), Duration::from_secs(300)), stop);
    assert_eq!((summary.unwrap().revoked, execution.outcome()), (1, Outcome::Stopped));
}

#[tokio::test]
async fn each_named_handler_gets_an_activity() {
    let builder = Worker::builder()
        .handler_for("double", async |n: u32, _| Ok(n * 2))
        .handler_for("arn:aws:states:eu-west-1:111111111111:activity:square", async |n: u32, _| Ok(n * n));
    let kit = TestKit::new(builder).unwrap();
    let (doubled, squared) = (kit.start_on("double", 5), kit.start_on("square", 5));
    kit.invoke(json!({}), Duration::MAX).await.unwrap();
    assert_eq!([doubled.outcome(), squared.outcome()], [10, 25].map(|n| Outcome::Succeeded(json!(n))));
}

#[tokio::test]
async fn bad_settings_are_refused_as_in_production() {
    let error = TestKit::new(Worker::builder().handler(nap).concurrency(0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidSettings);
}

#[tokio::test(start_paused = true)]
async fn overlapping_invocations_pass_the_limit_unless_they_share_a_table() {
    for (table, seconds) in [("", 20), ("limits", 40)] {
        let kit = TestKit::new(Worker::builder().handler(nap).concurrency(3).table(table)).unwrap();
        let (executions, began) = ([10; 12].map(|seconds| kit.start(seconds)), tokio::time::Instant::now());
        let tick = || kit.invoke(json!({}), Duration::from_secs(300));
        tokio::try_join!(tick(), tick()).unwrap();
        assert!(executions.iter().all(|execution| execution.outcome() == Outcome::Succeeded(json!(10))));
        assert_eq!(began.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn with_the_real_state_a_task_fails_once_and_then_succeeds() {
    let has_failed = std::sync::atomic::AtomicBool::new(false);
    let flaky = move |_: serde_json::Value, _| {
        let has_failed = has_failed.swap(true, std::sync::atomic::Ordering::Relaxed);
        std::future::ready(if has_failed {
            Ok("done")
        } else {
            Err(Failure::retry_after(Duration::from_secs(60), "busy"))
        })
    };
    let definition = include_str!("../../statemachines/sample.asl.json");
    let kit = TestKit::new(Worker::builder().handler(flaky)).unwrap().with_state(definition, "Work").unwrap();
    let execution = kit.start(json!({}));
    assert_eq!(kit.finish(&execution).await.unwrap(), Outcome::Succeeded(json!("done")));
    let attempts = Vec::from_iter(execution.attempts().into_iter().map(|attempt| attempt.error.zip(attempt.cause)));
    assert_eq!(attempts, [Some(("Worker.Requeued".to_owned(), "Worker.Retryable: busy".to_owned())), None]);
    assert!(kit.with_state(definition, "AddKey").unwrap_err().to_string().contains("no Task named"));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_fails_what_cannot_finish_in_its_time() {
    let kit = TestKit::new(Worker::builder().handler(nap)).unwrap();
    let [short, long] = [20, 100].map(|seconds| kit.start(seconds));
    kit.run_until(tokio::time::sleep(Duration::from_secs(1))).await.unwrap();
    assert_eq!((short.outcome(), long.outcome().error()), (Outcome::Succeeded(json!(20)), Some("Worker.Shutdown")));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_blocks_past_its_deadline_does_not_pass() {
    async fn block((): (), context: Context) -> Result<(), Failure> {
        context.wrap_up(Duration::from_millis(50)).await;
        std::thread::sleep(Duration::from_millis(200));
        Ok(())
    }
    let kit = TestKit::new(Worker::builder().handler(block)).unwrap();
    let execution = kit.start(());
    assert_eq!(kit.finish(&execution).await.unwrap_err().kind(), ErrorKind::HandlerBlocked);
    assert_eq!(execution.outcome().error(), Some("Worker.DeadlineExceeded"));
}

#[tokio::test(start_paused = true)]
async fn large_payloads_pass_through_the_kits_s3_and_so_does_a_deferred_answer() {
    let large = json!("x".repeat(sfn_activity_worker::MAX_PAYLOAD_BYTES));
    let (sender, tokens) = std::sync::mpsc::channel();
    let kit =
        TestKit::new(Worker::builder().payload_bucket("s3://shop").handler(move |input: String, context: Context| {
            sender.send((input, context.token().clone())).unwrap();
            async { Ok(sfn_activity_worker::Reply::<()>::Deferred) }
        }));
    let kit = kit.unwrap();
    let execution = kit.start(kit.store(&large));
    assert_eq!(kit.finish(&execution).await.unwrap(), Outcome::Running);
    let (input, token) = tokens.recv().unwrap();
    kit.callbacks().succeed(&token, input).await.unwrap();
    assert!(matches!(execution.outcome(), Outcome::Succeeded(pointer) if kit.load(&pointer) == Some(large)));
}

#[tokio::test(start_paused = true)]
async fn a_handlers_metrics_and_the_workers_can_be_asserted() {
    async fn count(rows: u32, context: Context) -> Result<(), Failure> {
        context.metric("Rows", rows.into(), sfn_activity_worker::Unit::Count);
        Ok(())
    }
    let kit = TestKit::new(Worker::builder().handler(count)).unwrap();
    for rows in [3, 4] {
        kit.run(rows).await.unwrap();
    }
    assert_eq!(
        [kit.metric("Rows"), kit.metric("Succeeded"), kit.metric("Failed")],
        [vec![3.0, 4.0], vec![1.0; 2], vec![]]
    );

    let direct = sfn_activity_worker::testing::TestContext::new();
    count(5, direct.context()).await.unwrap();
    assert_eq!(direct.metric("Rows"), [5.0]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_the_queue_of_a_running_worker_until_resume_with_a_table_and_without() {
    for table in ["", "limits"] {
        let kit = TestKit::new(Worker::builder().table(table).handler(nap)).unwrap();
        kit.pause("test");
        let execution = kit.start(1);
        assert_eq!(kit.finish(&execution).await.unwrap(), Outcome::Running);
        let operator = async {
            tokio::time::sleep(Duration::from_secs(100)).await;
            assert!(execution.attempts().is_empty());
            kit.resume("test");
            tokio::time::sleep(Duration::from_secs(20)).await;
        };
        kit.run_until(operator).await.unwrap();
        assert_eq!(execution.outcome(), Outcome::Succeeded(json!(1)), "table {table:?}");
    }
}

#[cfg(feature = "main")]
#[tokio::test(start_paused = true)]
async fn the_state_may_come_from_yaml_or_from_a_template_and_the_file_that_it_names() {
    let template = "
Parameters: {Limit: {Type: Number, Default: 7}}
Resources:
  Machine:
    Type: AWS::Serverless::StateMachine
    Properties:
      Definition:
        StartAt: Work
        States: {Work: {Type: Task, Resource: !Ref Activity, TimeoutSeconds: !Ref Limit, End: true}}
";
    let yaml =
        "\u{feff}StartAt: Work\r\nStates:\r\n  Work: {Type: Task, Resource: x, TimeoutSeconds: 7, End: true}\r\n";
    let kit = || TestKit::new(Worker::builder().handler(nap)).unwrap();
    for text in [template, yaml] {
        let kit = kit().with_state(text, "Work").unwrap();
        assert_eq!(kit.run(6).await.unwrap(), Outcome::Succeeded(json!(6)));
        assert_eq!(kit.run(8).await.unwrap().error(), Some("States.Timeout"));
    }
    kit().with_state(include_str!("../../template.yaml"), "Work").unwrap();
    let elsewhere = include_str!("../../template.yaml").replace("statemachines/", "nowhere/");
    assert!(kit().with_state(&elsewhere, "Work").unwrap_err().to_string().contains("nowhere/"));
}

#[tokio::test(start_paused = true)]
async fn a_layer_can_wrap_one_activity_and_lies_inside_those_for_all() {
    let append = |digit: char| {
        tower::util::MapRequestLayer::new(move |mut task: sfn_activity_worker::TaskRequest| {
            task.input.push(digit);
            task
        })
    };
    let activity = |name: &str| sfn_activity_worker::Activity::new(name).handler(async |number: u32, _| Ok(number));
    let worker = Worker::builder().activity(activity("own").layer(append('3'))).activity(activity("other"));
    let kit = TestKit::new(worker.layer(append('2'))).unwrap();
    let executions = [kit.start_on("own", 1), kit.start_on("other", 1)];
    kit.finish_all(&executions).await.unwrap();
    assert_eq!(executions.map(|it| it.outcome()), [123, 12].map(|number| Outcome::Succeeded(json!(number))));
}

#[tokio::test(start_paused = true)]
async fn a_task_timeout_ends_each_task_and_is_the_deadline_that_its_handler_sees() {
    async fn watch(seconds: u64, context: Context) -> Result<u64, Failure> {
        let left = context.time_left().unwrap().as_secs();
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok(left)
    }
    // The rate makes the last task wait for its start, which must not shorten its time.
    let worker = Worker::builder().handler(watch).task_timeout(Duration::from_secs(8)).tasks_per_second(0.5);
    let kit = TestKit::new(worker).unwrap();
    let [late, timely] = [9, 7].map(|seconds| kit.start(seconds));
    kit.run_until(tokio::time::sleep(Duration::from_secs(60))).await.unwrap();
    assert_eq!(timely.outcome(), Outcome::Succeeded(json!(8)));
    let Outcome::Failed { error, cause, .. } = late.outcome() else { panic!("{:?}", late.outcome()) };
    assert!(
        error == "Worker.DeadlineExceeded" && cause.contains("8.0 s; raise WORKER_TASK_TIMEOUT_SECONDS"),
        "{cause}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_test_ends_a_machines_jobs_and_sees_the_limit_hold_over_them() {
    let machine = "arn:aws:states:eu-west-1:123456789012:stateMachine:restore";
    let kit = TestKit::new(Worker::builder().state_machine(machine).concurrency(2)).unwrap();
    let executions = ["a", "b", "c"].map(|database| kit.start(database));
    kit.tick().await.unwrap();
    assert_eq!(Vec::from_iter(kit.jobs().iter().map(|job| job.input())), ["a", "b"]);

    kit.jobs()[0].succeed(1);
    executions[1].stop();
    assert_eq!(kit.tick().await.unwrap().jobs_ended, 2);
    assert_eq!((executions[0].outcome(), kit.jobs()[1].outcome()), (Outcome::Succeeded(json!(1)), Outcome::Stopped));
    kit.jobs()[2].fail("Restore.Failed", "no snapshot");
    kit.tick().await.unwrap();
    assert_eq!(executions[2].outcome().error(), Some("Restore.Failed"));
}

#[tokio::test(start_paused = true)]
async fn a_deferred_task_that_is_counted_holds_the_next_back() {
    let defer = |_: u8, _: Context| async { Ok(sfn_activity_worker::Reply::<()>::Deferred) };
    let kit = TestKit::new(Worker::builder().handler(defer).count_deferred(true).concurrency(1)).unwrap();
    let [first, second] = [1, 2].map(|input| kit.start(input));
    for _ in 0..3 {
        kit.tick().await.unwrap();
    }
    assert!(second.attempts().is_empty());
    first.stop();
    assert_eq!((kit.tick().await.unwrap().deferred, second.attempts().len()), (1, 1));
}

#[tokio::test]
async fn blocking_work_keeps_its_slot_past_its_tasks_timeout() {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    static MOST: AtomicUsize = AtomicUsize::new(0);
    async fn crunch(_: u8, context: Context) -> Result<(), Failure> {
        let its_context = context.clone();
        let work = move || {
            MOST.fetch_max(RUNNING.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            while its_context.time_left() > Some(Duration::ZERO) {
                std::thread::sleep(Duration::from_millis(5));
            }
            std::thread::sleep(Duration::from_millis(200));
            RUNNING.fetch_sub(1, Ordering::SeqCst);
        };
        context.blocking(work).await;
        std::future::pending().await
    }
    let worker = Worker::builder().handler(crunch).concurrency(1).task_timeout(Duration::from_millis(50));
    let kit = TestKit::new(worker).unwrap();
    let executions = [1, 2, 3, 4].map(|input| kit.start(input));
    kit.invoke(json!({}), Duration::from_secs(300)).await.unwrap();
    assert!(executions.iter().all(|execution| execution.outcome().error() == Some("Worker.DeadlineExceeded")));
    assert_eq!([&MOST, &RUNNING].map(|count| count.load(Ordering::SeqCst)), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_reports_its_units_under_a_typed_limit_and_one_that_never_does_stops_the_claiming() {
    async fn call(tokens: f64, context: Context) -> Result<(), Failure> {
        context.add_units(tokens);
        context.add_units(tokens);
        Ok(())
    }
    let worker = Worker::builder().handler(call).limit("model").requeue(true);
    let worker = worker.named_limit("model", Limit::new().units_per_minute(6_000.0));
    let kit = TestKit::new(worker.clone()).unwrap();
    let (executions, began) = ([500; 13].map(|tokens| kit.start(tokens)), tokio::time::Instant::now());
    kit.finish_all(&executions).await.unwrap();
    assert!((100..140).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());

    let kit = TestKit::new(worker.clone()).unwrap();
    let error = kit.finish_all(&[-1; 20].map(|tokens| kit.start(tokens))).await.unwrap_err();
    assert!(error.to_string().contains("call Context::add_units"), "{error}");
    let no_number = worker.named_limit("model", Limit::new().tasks_per_second(f64::NAN));
    assert!(TestKit::new(no_number).unwrap_err().to_string().contains("NaN"));
}

#[tokio::test(start_paused = true)]
async fn lists_of_errors_have_typed_setters() {
    let worker = Worker::builder().handler(async |name: String, _| Err::<(), _>(Failure::new(name, "")));
    let worker = worker.throttled_by(["Busy", "Slow down"]).input_errors(["Worker.Retryable"]);
    let kit = TestKit::new(worker.breaker_failures(1).requeue(true)).unwrap();
    let executions = ["Worker.Retryable", "Worker.Retryable", "Slow down"].map(|name| kit.start(name));
    kit.invoke(json!({"worker": {"max_tasks": 3}}), Duration::from_secs(300)).await.unwrap();
    assert_eq!(executions.map(|execution| execution.requeues()), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn the_kit_gives_up_on_a_paused_queue_and_says_so() {
    let kit = TestKit::new(Worker::builder().handler(nap)).unwrap();
    kit.pause("test");
    let error = kit.finish_all(&[kit.start(1)]).await.unwrap_err();
    assert!(error.kind() == ErrorKind::NotFinished && error.to_string().contains("never tried"), "{error}");
}

#[test]
fn the_kits_tests_pass_in_a_shell_that_is_set_up_for_local() {
    let shell = include_str!("../../events/local.env").lines().filter_map(|line| line.split_once('='));
    let mut tests = std::process::Command::new(std::env::current_exe().unwrap());
    let printed =
        tests.args(["--exact", "kit::a_builder_from_the_environment_gets_its_own_activities"]).envs(shell).output();
    assert!(String::from_utf8(printed.unwrap().stdout).unwrap().contains("1 passed"));
}

#[tokio::test(start_paused = true)]
async fn a_builder_from_the_environment_gets_its_own_activities() {
    let kit = TestKit::new(Worker::from_env().handler_for("one", nap).handler_for("two", nap)).unwrap();
    assert_eq!(kit.finish(&kit.start_on("two", 2)).await.unwrap(), Outcome::Succeeded(json!(2)));
}

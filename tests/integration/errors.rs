//! A failure means the same to the worker however a Rust handler wraps it.

use std::error::Error;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use sfn_activity_worker::testing::{TestContext, TestKit};
use sfn_activity_worker::{Builder, Context, Failure, NamedError, ResultExt, Retry, State, Worker, handler_fn};

const WAIT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
enum Own {
    #[error("wait")]
    Wait,
    #[error("busy")]
    Busy,
    #[error("down")]
    Down,
    #[error("declined")]
    Declined,
    #[error("odd")]
    Unnamed,
}

const KINDS: [Own; 5] = [Own::Wait, Own::Busy, Own::Down, Own::Declined, Own::Unnamed];

impl NamedError for Own {
    fn name(&self) -> &str {
        if *self == Self::Declined { "Declined" } else { "" }
    }

    fn retry(&self) -> Retry {
        match self {
            Self::Wait => Retry::Throttled(Some(WAIT)),
            Self::Busy => Retry::Throttled(None),
            Self::Down => Retry::Later,
            Self::Declined | Self::Unnamed => Retry::No,
        }
    }
}

impl Own {
    fn as_failure(self) -> Failure {
        match self {
            Self::Wait => Failure::retry_after(WAIT, self),
            Self::Busy => Failure::throttled(self),
            Self::Down => Failure::retryable(self),
            Self::Declined => Failure::new("Declined", self),
            Self::Unnamed => Failure::new("", self),
        }
    }

    /// The name that the machine sees, and whether the queue then pauses.
    fn meaning(self) -> (String, bool) {
        let name = match self {
            Self::Wait | Self::Busy => "Worker.Requeued",
            Self::Down => "Worker.Retryable",
            Self::Declined => "Declined",
            Self::Unnamed => "Worker.TaskFailed",
        };
        (name.to_owned(), self == Self::Wait)
    }
}

#[derive(Debug, thiserror::Error)]
enum Outer {
    #[error(transparent)]
    Transparent(#[from] Failure),
    #[error(transparent)]
    TransparentAnyhow(anyhow::Error),
    #[error(transparent)]
    TransparentBox(Box<dyn Error + Send + Sync>),
    #[error("outer: {0}")]
    Shown(Failure),
    #[error("outer")]
    Source(#[source] Failure),
    #[error("outer")]
    Anyhow(#[from] anyhow::Error),
    #[error("outer")]
    Own(#[from] Own),
}

impl NamedError for Outer {
    fn name(&self) -> &str {
        ""
    }
}

async fn meaning_to_the_worker(builder: Builder) -> (String, bool) {
    let kit = TestKit::new(builder.requeue(true)).unwrap();
    let [first, second] = [kit.start(1), kit.start(2)];
    let one_task = || kit.invoke(serde_json::json!({"worker": {"max_tasks": 1}}), Duration::from_secs(300));
    one_task().await.unwrap();
    one_task().await.unwrap();
    (first.attempts()[0].error.clone().unwrap(), second.attempts().is_empty())
}

fn failing(failure: Failure) -> Builder {
    Worker::builder().handler(move |_: u8, _| std::future::ready(Err::<(), _>(failure.clone())))
}

type Ways<From, To> = &'static [(&'static str, fn(From) -> To)];

#[tokio::test(start_paused = true)]
async fn a_failure_keeps_its_meaning_in_any_wrapper() {
    let ways: Ways<Failure, Failure> = &[
        ("as it is", |it| it),
        ("a box", |it| Failure::from_boxed(it.into())),
        ("anyhow!", |it| anyhow!(it).into()),
        ("anyhow! and context", |it| anyhow!(it).context("one").context("two").into()),
        ("anyhow's ?", |it| anyhow::Error::from(it.into_error()).into()),
        ("context", |it| Err::<(), _>(it.into_error()).context("more").unwrap_err().into()),
        ("anyhow of a box", |it| anyhow::Error::from_boxed(it.into_boxed()).into()),
        ("transparent", |it| Outer::Transparent(it).into()),
        ("transparent over anyhow", |it| Outer::TransparentAnyhow(anyhow!(it)).into()),
        ("transparent over a box", |it| Outer::TransparentBox(it.into()).into()),
        ("a field", |it| Outer::Shown(it).into()),
        ("a source", |it| Outer::Source(it).into()),
        ("a source in anyhow", |it| anyhow!(Outer::Source(it)).into()),
        ("or_failure", |it| Err::<(), _>(anyhow!(it)).or_failure().unwrap_err()),
        ("or_named", |it| Err::<(), _>(Outer::Transparent(it)).or_named().unwrap_err()),
    ];
    for (kind, (way, wrap)) in KINDS.into_iter().flat_map(|kind| ways.iter().map(move |way| (kind, way))) {
        assert_eq!(meaning_to_the_worker(failing(wrap(kind.as_failure()))).await, kind.meaning(), "{kind:?}, {way}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_of_ones_own_keeps_its_meaning_in_any_handler() {
    fn returning<E: sfn_activity_worker::HandlerError<Kind> + 'static, Kind: 'static>(
        own: Own,
        wrap: fn(Own) -> E,
    ) -> Builder {
        Worker::builder()
            .error_type::<Own>()
            .handler(handler_fn(move |_: u8, _| async move { Err::<(), _>(wrap(own)) }))
    }
    async fn method(own: &Own, _: u8, _: Context) -> Result<(), Own> {
        Err(*own)
    }
    async fn of_each(own: &Own, tasks: Vec<(u8, Context)>) -> Result<Vec<Result<(), Own>>, Own> {
        Ok(vec![Err(*own); tasks.len()])
    }
    let ways: Ways<Own, Builder> = &[
        ("returned", |own| returning(own, |it| it)),
        ("returned with state", |own| Worker::builder().handler(State::new(own).handler(method))),
        ("in a batch", |own| Worker::builder().batch_size(1).batch_handler(State::new(own).batch_handler(of_each))),
        ("?", |own| returning(own, Failure::from)),
        ("or_named", |own| returning(own, |it| Err::<(), _>(it).or_named().unwrap_err())),
        ("a box", |own| returning(own, Box::<dyn Error + Send + Sync>::from)),
        ("anyhow's ?", |own| returning(own, anyhow::Error::from)),
        ("context", |own| returning(own, |it| anyhow!(it).context("more"))),
        ("context and ?", |own| returning(own, |it| Failure::from(anyhow!(it).context("more")))),
        ("a source", |own| returning(own, Outer::Own)),
        ("anyhow as a source", |own| returning(own, |it| Outer::Anyhow(it.into()))),
        ("context under transparent", |own| returning(own, |it| Outer::TransparentAnyhow(anyhow!(it).context("more")))),
    ];
    for (kind, (way, worker)) in KINDS.into_iter().flat_map(|kind| ways.iter().map(move |way| (kind, way))) {
        assert_eq!(meaning_to_the_worker(worker(kind)).await, kind.meaning(), "{kind:?}, {way}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_name_leaves_a_throttle_a_throttle_and_renames_any_other() {
    let reqwests = || Failure::from("HTTP status client error (429 Too Many Requests) for url (http://127.0.0.1/)");
    for (kind, failure) in KINDS.map(|kind| (kind, kind.as_failure())).into_iter().chain([(Own::Busy, reqwests())]) {
        let result = || Err::<(), _>(failure.clone());
        for (renamed, name) in [(result().or_retry(), "Worker.Retryable"), (result().or_fail("Given"), "Given")] {
            let is_throttle = matches!(kind, Own::Wait | Own::Busy);
            let expected = if is_throttle { kind.meaning() } else { (name.to_owned(), false) };
            assert_eq!(meaning_to_the_worker(failing(renamed.unwrap_err())).await, expected, "{kind:?}, {name}");
        }
    }
}

#[tokio::test]
async fn a_named_errors_cause_has_the_context_around_it() {
    let handler = handler_fn(async |(): (), _| Err::<(), _>(Outer::Anyhow(anyhow!(Own::Declined).context("paying"))));
    let _ = Worker::builder().error_type::<Own>();
    assert_eq!(
        handler((), TestContext::new().context()).await,
        Err(Failure::new("Declined", "outer: paying: declined"))
    );
}

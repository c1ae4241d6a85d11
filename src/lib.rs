//! Runs AWS Step Functions activities from a scheduled Lambda function.
//!
//! An activity is a queue of tasks inside Step Functions. You write a *handler*, an async function from a task's input
//! to its output, and the [`Worker`] does the rest. In each invocation it drains the queue, sends heartbeats for every
//! task, and reports every result before the deadline. It leaves no poll open when it returns, since Step Functions
//! could give that poll a task that nobody would answer.
//!
//! ```no_run
//! use sfn_activity_worker::{Context, Error, Failure, Worker};
//!
//! async fn parse(text: String, _: Context) -> Result<u32, Failure> {
//!     Ok(text.parse::<u32>()?)
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Error> {
//!     Worker::from_env().handler(parse).build()?.serve_lambda().await
//! }
//! ```
//!
//! Set `WORKER_ACTIVITY_ARN` to the activity's ARN, and invoke the function on a schedule, such as once a minute.
//!
//! | To | See |
//! | --- | --- |
//! | Choose settings and handlers | [`Builder`], and [`Activity`] for one activity |
//! | Share one API's rate limit among activities | [`Limit`] |
//! | Run in Lambda, or on another host | [`Worker`] |
//! | Give your binary `demo`, `status` and the other commands | `Builder::main`, with the `main` feature |
//! | Return your own error type, or `anyhow::Error` | [`handler_fn`] and [`NamedError`] |
//! | Share a client or a connection pool among handlers | [`State`] |
//! | Find out how long a task has left, or whether it is cancelled | [`Context`] |
//! | Name an error for `Retry` and `Catch` | [`Failure`] |
//! | Answer a task later | [`Reply`] and [`Callbacks`] |
//! | Add middleware, or flush telemetry | [`Builder::layer`] and [`Builder::before_reply`] |
//! | Test a handler without AWS | The `testing` module, with the `testing` feature |
//!
//! The manual is the package's README and its `docs` folder. Start with `docs/guides/rust-handlers.md`, and look up
//! unfamiliar terms in `docs/reference/glossary.md`.

#[cfg(panic = "abort")]
compile_error!(
    "with panic = \"abort\", which is cargo-lambda's default, one handler's panic would leave every running task \
     unanswered. Set panic = \"unwind\" under [profile.release] in Cargo.toml"
);

// From the top down: each folder imports only from those after it.
#[cfg(all(test, feature = "cli"))]
mod tests;

#[cfg(feature = "main")]
mod cli;

#[cfg(feature = "stand-in")]
pub mod testing;

#[cfg(feature = "main")]
mod adopt;

#[cfg(feature = "main")]
mod check;

#[cfg(feature = "stand-in")]
mod stand_in;

mod worker;

mod invocation;

mod drain;

mod jobs;

mod task;

mod builtin;

mod handler;

mod admission;

mod lease;

mod service;

mod config;

mod telemetry;

mod model;

pub use aws_config::SdkConfig;
pub use builtin::layers::{TaskRequest, TaskService};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::own_binary;
pub use config::PollMode;
pub use handler::{Context, Failure, HandlerError, NamedError, Output, Reply, ResultExt, Retry, State, handler_fn};
pub use model::{Error, ErrorKind, MAX_PAYLOAD_BYTES, Stopped, Summary, TaskOutcome, TaskToken, TraceContext};
pub use task::TaskEnd;
pub use telemetry::{Unit, init_logging};
pub use worker::{Activity, Builder, Callbacks, Limit, Worker};

// Compiled as a doctest, but not rendered: its relative links lead nowhere in rustdoc.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

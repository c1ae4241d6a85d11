//! Runs AWS Step Functions activities from a scheduled Lambda function. Each invocation drains the
//! queue, heartbeats every task, reports every result before its deadline, and leaves no poll behind.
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
//! | To | See |
//! | --- | --- |
//! | Choose settings and handlers | [`Builder`] |
//! | Serve Lambda, or run on another host | [`Worker`] |
//! | Know a task's deadline and cancellation | [`Context`] |
//! | Name an error for `Retry` and `Catch` | [`Failure`] |
//! | Answer a task later | [`Reply`] and [`Callbacks`] |
//! | Test a handler | the `testing` feature |
//!
//! The package's README and its `docs` folder are the manual.

mod arn;
mod builder;
mod callbacks;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod config;
mod drain;
mod error;
mod event;
mod handler;
mod horizon;
mod host;
mod invocation;
mod logging;
mod plan;
mod service;
mod task;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(all(test, feature = "cli"))]
mod tests;
mod timestamp;
mod wake;
mod watch;
mod worker;

pub use builder::Builder;
pub use callbacks::Callbacks;
pub use config::PollMode;
pub use drain::{Stopped, Summary};
pub use error::{Error, ErrorKind};
pub use handler::{Context, Failure, Output, Reply};
pub use logging::init_logging;
pub use service::TaskToken;
pub use worker::Worker;

// Compiled as a doctest, but not rendered: its relative links lead nowhere in rustdoc.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

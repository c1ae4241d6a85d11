#![doc = include_str!("../README.md")]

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

//! Runs your handler through the real worker in a unit test, against an in-memory stand-in for Step Functions.
//!
//! Turn on the `testing` feature in `[dev-dependencies]`. Nothing here opens a socket or needs AWS.
//!
//! ```
//! use serde_json::json;
//! use sfn_activity_worker::testing::{Outcome, TestKit};
//! use sfn_activity_worker::{Context, Failure, Worker};
//!
//! async fn double(number: u32, _: Context) -> Result<u32, Failure> {
//!     number.checked_mul(2).ok_or_else(|| Failure::new("TooBig", "it would overflow"))
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), sfn_activity_worker::Error> {
//! let kit = TestKit::new(Worker::builder().handler(double))?;
//! assert_eq!(kit.run(21).await?, Outcome::Succeeded(json!(42)));
//! assert_eq!(kit.run(u32::MAX).await?.error(), Some("TooBig"));
//! assert_eq!(kit.run("21").await?.error(), Some("Worker.InvalidInput"));
//! # Ok(())
//! # }
//! ```
//!
//! | To test | Use |
//! | --- | --- |
//! | Your state's real timeouts and `Retry` rules | [`TestKit::with_state`] and [`Execution::attempts`] |
//! | Which `Catch` rule matches a failure | [`TestKit::with_state`] and [`Execution::caught_by`] |
//! | A metric from your handler or from the worker | [`TestKit::metric`] |
//! | What happens during a pause | [`TestKit::pause`] and [`TestKit::resume`] |
//! | Several tasks, a stopped execution or a chosen timeout | [`TestKit::start`] and [`TestKit::invoke`] |
//! | Overlapping invocations | Several `invoke` calls at once. To share limits, call `.table("any")` on the builder. |
//! | An API that throttles your handler | [`Vendor`] in your handler, and [`TestKit::finish_all`] |
//! | That tasks were requeued, and what rate the worker learned | [`Execution::requeues`] and [`TestKit::pace`] |
//! | A shutdown | [`TestKit::run_until`] |
//! | Large payloads | [`TestKit::store`] and [`TestKit::load`] |
//! | A handler alone, without the worker | [`TestContext`] |
//! | Long jobs | [`TestKit::tick`], and [`TestKit::jobs`] to end them |

mod blocking;
mod context;
mod execution;
mod fast_forward;
mod finishing;
mod job;
mod kit;
mod operator;
mod state;
mod vendor;

pub use context::TestContext;
pub use execution::{Attempt, Execution, Outcome};
pub use job::Job;
pub use kit::TestKit;
pub use vendor::Vendor;

//! A named limit, as a Rust program gives one.

use std::collections::BTreeMap;

use serde_json::Value;

/// A limit that several activities share, because their handlers call the same API.
///
/// Give it a name with [`Builder::named_limit`](crate::Builder::named_limit), and refer to that name with
/// [`Activity::limit`](crate::Activity::limit). It applies on top of each activity's own limits.
///
/// ```
/// use std::time::Duration;
/// use sfn_activity_worker::testing::TestKit;
/// use sfn_activity_worker::{Activity, Context, Failure, Limit, Worker};
///
/// async fn charge(cents: u32, _: Context) -> Result<u32, Failure> { Ok(cents) }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// let builder = Worker::builder()
///     .named_limit("payments", Limit::new().tasks_per_second(2.0))
///     .activity(Activity::new("checkout").handler(charge).limit("payments").weight(10))
///     .activity(Activity::new("backfill").handler(charge).limit("payments"))
///     .requeue(true); // A named limit needs this.
///
/// let kit = TestKit::new(builder)?;
/// let began = tokio::time::Instant::now();
/// let mut executions = Vec::new();
/// for _ in 0..10 {
///     executions.extend([kit.start_on("checkout", 250), kit.start_on("backfill", 250)]);
/// }
/// kit.finish_all(&executions).await?;
///
/// // The two activities together started their 20 tasks at two a second.
/// assert!(began.elapsed() >= Duration::from_secs(9));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Limit(
    /// As text, so that they are checked as a setting's are. JSON would turn NaN into no limit.
    BTreeMap<&'static str, String>,
);

impl Limit {
    /// Returns a limit with nothing set. Even so, its activities share the rate that the worker learns when the API
    /// throttles them.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the most handler calls that may run at once.
    pub fn concurrency(self, calls: usize) -> Self {
        self.set("concurrency", calls)
    }

    /// Sets the most handler calls that may start each second. The starts are evenly spaced.
    pub fn tasks_per_second(self, rate: f64) -> Self {
        self.set("tasks_per_second", rate)
    }

    /// Sets how many units, such as a model's tokens, the calls may use each minute.
    pub fn units_per_minute(self, units: f64) -> Self {
        self.set("units_per_minute", units)
    }

    fn set(mut self, key: &'static str, value: impl ToString) -> Self {
        self.0.insert(key, value.to_string());
        self
    }

    pub(super) fn into_json(self) -> Value {
        Value::from_iter(self.0)
    }
}

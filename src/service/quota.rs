//! Many calls of one action, spaced to stay within its quota.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};

const AT_ONCE: usize = 8;

/// A command's share of an action's quota.
#[derive(Clone, Copy)]
pub(crate) struct Quota {
    pub(crate) burst: usize,
    /// Between the calls after those.
    pub(crate) gap: Duration,
}

impl Quota {
    /// How long this many calls take at least.
    pub(crate) fn time_for(self, calls: usize) -> Duration {
        self.gap * calls.saturating_sub(self.burst) as u32
    }

    /// What `call` gives for each item, in the same order.
    pub(crate) async fn for_each<I, T>(self, items: &[I], call: impl AsyncFn(&I) -> T) -> Vec<T> {
        let began = Instant::now();
        let in_turn = async |(place, item): (usize, &I)| {
            sleep_until(began + self.time_for(place + 1)).await;
            call(item).await
        };
        stream::iter(items.iter().enumerate()).map(in_turn).buffered(AT_ONCE).collect().await
    }
}

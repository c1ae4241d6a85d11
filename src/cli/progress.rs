//! Shows that a slow step is going on. It is drawn on standard error, and only if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(super) const REDRAW_INTERVAL: Duration = Duration::from_millis(500);

/// Its line is cleared when it is dropped.
pub(super) struct Progress(ProgressBar);

impl Progress {
    /// For a step whose length is not known.
    pub(super) fn waiting(what: &'static str) -> Self {
        Self::new(ProgressBar::new_spinner(), what, "{msg}: {elapsed}")
    }

    pub(super) fn counting(what: &'static str, total: usize) -> Self {
        Self::new(ProgressBar::new(total as u64), what, "{msg}: {human_pos} of {human_len}, after {elapsed}")
    }

    fn new(bar: ProgressBar, what: &'static str, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates above should be valid");
        let bar = bar.with_style(style).with_message(what).with_finish(ProgressFinish::AndClear);
        if !bar.is_hidden() {
            bar.enable_steady_tick(REDRAW_INTERVAL);
        }
        Self(bar)
    }

    /// Counts this work once it is done.
    pub(super) async fn count<T>(&self, work: impl Future<Output = T>) -> T {
        let result = work.await;
        self.advance();
        result
    }

    pub(super) fn advance(&self) {
        self.0.inc(1);
    }

    pub(super) fn set(&self, done: usize) {
        self.0.set_position(done as u64);
    }
}

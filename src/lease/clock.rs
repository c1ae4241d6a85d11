//! The wall clock, which is all that two machines share.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

/// Milliseconds since 1970, or a span of them.
pub(crate) type Millis = u64;

pub(crate) fn millis(span: Duration) -> Millis {
    span.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(Millis::MAX)
}

/// A stored time that was never set is left out.
pub(super) fn is_zero(time: &Millis) -> bool {
    *time == 0
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Clock {
    #[default]
    System,
    /// Follows Tokio's clock, which a test may pause. It read this at that instant.
    #[cfg(feature = "stand-in")]
    Simulated(Millis, Instant),
}

impl Clock {
    pub(crate) fn now(self) -> Millis {
        match self {
            Self::System => SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as Millis,
            #[cfg(feature = "stand-in")]
            Self::Simulated(reading, at) => reading + at.elapsed().as_millis() as Millis,
        }
    }

    pub(crate) fn read(self) -> Now {
        Now { instant: Instant::now(), wall: self.now() }
    }
}

/// One moment on both clocks: the monotonic one for this process, and the wall clock for what is stored.
#[derive(Clone, Copy)]
pub(crate) struct Now {
    pub(crate) instant: Instant,
    pub(crate) wall: Millis,
}

impl Now {
    /// What the wall clock will read at `moment`, or now if that has passed.
    pub(crate) fn reading_at(self, moment: Instant) -> Millis {
        self.wall + millis(moment.saturating_duration_since(self.instant))
    }

    /// When it will read this. A reading far ahead gives a moment that is merely far enough.
    pub(crate) fn moment_of(self, reading: Millis) -> Instant {
        crate::model::deadline_after(self.instant, Duration::from_millis(reading.saturating_sub(self.wall)))
    }
}

/// A reading as an RFC 3339 time, to the second.
pub(crate) fn time_of(reading: Millis) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(reading / 1_000);
    crate::model::timestamp::format(time).unwrap_or_else(|| "the far future".to_owned())
}

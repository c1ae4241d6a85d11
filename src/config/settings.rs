//! Every setting, declared once: its name, scope, kind with bounds, and default.
//!
//! A setting's variable is `WORKER_` and its name. Its key in `WORKER_ACTIVITIES` is its name in lower
//! case. A test holds the Rust setters, docs/reference/settings.md and the three deployments against this list.

use std::collections::BTreeMap;
use std::fmt;

use super::kinds::*;

/// Step Functions allows this many open polls on one activity.
const MAX_OPEN_POLLS: usize = 1_000;

/// Settings as they were written, by variable name. The builder and the environment both fill it.
pub(crate) type Settings = BTreeMap<String, String>;

macro_rules! declare {
    ($($name:ident: $scope:ident, $kind:ident $({ $($bounds:tt)* })? $(, default $default:literal)?;)*) => {
        $(pub(crate) const $name: Setting<$kind> = Setting {
            declared: Declared {
                variable: concat!("WORKER_", stringify!($name)),
                scope: Scope::$scope,
                default: concat!($($default)?),
                is_list: $kind::IS_LIST,
            },
            kind: $kind $({ $($bounds)* })?,
        };)*

        pub(crate) const ALL: &[Declared] = &[$($name.declared),*];
    };
}

declare! {
    ACTIVITY_ARN: Worker, Text;
    ACTIVITIES: Worker, Text;
    SETTINGS_ARN: Worker, Text;
    LIMITS: Worker, Text;
    TABLE: Worker, TableName;
    WATCH_ARNS: Worker, Text;
    RESERVE_SECONDS: Worker, Seconds { least: 1.0 }, default "5";
    NAME: Worker, Text;
    METRICS_NAMESPACE: Worker, Namespace, default "SfnActivityWorker";
    ECHO: Worker, EchoScope, default "false";
    ENVIRONMENT: Worker, Text;

    FUNCTION: Activity, Text;
    RUNTIME: Activity, Text;
    COMMAND: Activity, Text;
    STATE_MACHINE: Activity, Text;
    COUNT_DEFERRED: Activity, Flag, default "false";
    PROCESSES: Activity, Count { least: 1, most: 100_000 }, default "1";
    PASS_TOKEN: Activity, Flag, default "false";
    CONCURRENCY: Activity, Count { least: 1, most: 100_000 }, default "64";
    TASKS_PER_SECOND: Activity, Amount { least: 0.0001, most: 100_000.0 };
    UNITS_PER_MINUTE: Activity, Amount { least: 0.01, most: 1e15 };
    UNITS_KEY: Activity, JsonPointers;
    LIMIT: Activity, Text;
    WEIGHT: Activity, Count { least: 1, most: 1_000_000 }, default "1";
    GROUP_KEY: Activity, JsonPointer;
    GROUP_CONCURRENCY: Activity, Count { least: 1, most: 100_000 };
    GROUP_TASKS_PER_SECOND: Activity, Amount { least: 0.0001, most: 100_000.0 };
    REQUEUE: Activity, Flag, default "false";
    THROTTLE_ERRORS: Activity, ErrorNames;
    BREAKER_FAILURES: Activity, CountOrOn { most: 1_000_000 }, default "0";
    BREAKER_IGNORE: Activity, ErrorNames;
    TASK_SECONDS: Activity, Seconds { least: 0.01 }, default "30";
    TASK_TIMEOUT_SECONDS: Activity, Seconds { least: 0.01 };
    HEARTBEAT_SECONDS: Activity, SecondsOrOff { least: 0.01 }, default "10";
    BATCH_SIZE: Activity, Count { least: 0, most: 10_000 }, default "0";
    BATCH_SECONDS: Activity, Seconds { least: 0.0 }, default "1";
    PAYLOAD_BUCKET: Activity, BucketUrl;
    RELEASE_ARN: Activity, Text;
    POLL_MODE: Activity, Mode;
    POLL_SECONDS: Activity, Seconds { least: 0.01 }, default "5";
    MIN_POLLERS: Activity, Count { least: 1, most: MAX_OPEN_POLLS }, default "1";
    MAX_POLLERS: Activity, Count { least: 1, most: MAX_OPEN_POLLS }, default "16";
    LOG_KEY: Activity, JsonPointer;
    TRACE_KEY: Activity, JsonPointer;
}

/// A setting whose value is of the kind `K`. It is shown as its variable's name.
pub(crate) struct Setting<K> {
    pub(crate) declared: Declared,
    pub(crate) kind: K,
}

/// What every setting has, whatever its kind.
#[derive(Clone, Copy)]
pub(crate) struct Declared {
    pub(crate) variable: &'static str,
    pub(crate) scope: Scope,
    /// As a user would write it. Empty if there is none.
    pub(crate) default: &'static str,
    pub(super) is_list: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Worker,
    /// Each entry of `WORKER_ACTIVITIES` may have its own.
    Activity,
}

impl Declared {
    /// What stands for it in an entry of `WORKER_ACTIVITIES`.
    pub(crate) fn key(&self) -> String {
        self.variable.trim_start_matches("WORKER_").to_ascii_lowercase()
    }
}

pub(crate) fn per_activity() -> impl Iterator<Item = &'static Declared> {
    ALL.iter().filter(|setting| setting.scope == Scope::Activity)
}

impl<K> Setting<K> {
    pub(crate) fn variable(&self) -> &'static str {
        self.declared.variable
    }
}

impl<K> fmt::Display for Setting<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.variable())
    }
}

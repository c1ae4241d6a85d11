//! The setters that a worker and an activity share.

macro_rules! activity_setters {
    () => {
        /// `WORKER_CONCURRENCY`: tasks in hand at once, per activity. 64 by default.
        pub fn concurrency(self, tasks: usize) -> Self {
            self.set(settings::CONCURRENCY, tasks)
        }

        /// `WORKER_MIN_POLLERS`: the polls kept open per activity. 1 by default.
        pub fn min_pollers(self, polls: usize) -> Self {
            self.set(settings::MIN_POLLERS, polls)
        }

        /// `WORKER_MAX_POLLERS`: the polls that a backlog may open per activity. 16 by default, or the
        /// minimum if that is higher.
        pub fn max_pollers(self, polls: usize) -> Self {
            self.set(settings::MAX_POLLERS, polls)
        }

        /// `WORKER_POLL_MODE`: how open polls end. By default release if there is a release machine,
        /// and otherwise wait.
        pub fn poll_mode(self, mode: crate::config::PollMode) -> Self {
            self.set(settings::POLL_MODE, mode)
        }

        /// `WORKER_POLL_SECONDS`: how long without a task makes the worker idle. 5 by default.
        pub fn poll_time(self, time: std::time::Duration) -> Self {
            self.set(settings::POLL_SECONDS, time.as_secs_f64())
        }

        /// `WORKER_TASK_SECONDS`: the time that every task is guaranteed. 30 by default.
        pub fn task_time(self, time: std::time::Duration) -> Self {
            self.set(settings::TASK_SECONDS, time.as_secs_f64())
        }

        /// `WORKER_TASK_TIMEOUT_SECONDS`: the most time that a task gets, as with a function's timeout. It is
        /// the default for [`task_time`](Self::task_time). No limit by default.
        pub fn task_timeout(self, time: std::time::Duration) -> Self {
            self.set(settings::TASK_TIMEOUT_SECONDS, time.as_secs_f64())
        }

        /// `WORKER_HEARTBEAT_SECONDS`: the time between a task's heartbeats. 10 by default; zero sends none.
        pub fn heartbeat_interval(self, interval: std::time::Duration) -> Self {
            self.set(settings::HEARTBEAT_SECONDS, interval.as_secs_f64())
        }

        /// `WORKER_TASKS_PER_SECOND`: handler starts per second, per activity, evenly spaced. It may be
        /// a fraction. No limit by default.
        pub fn tasks_per_second(self, rate: f64) -> Self {
            self.set(settings::TASKS_PER_SECOND, rate)
        }

        /// `WORKER_UNITS_PER_MINUTE`: a limit on what calls cost, such as tokens. The handler gives them
        /// to [`Context::add_units`](crate::Context::add_units), or has them [in its output](Self::units_key). No limit by default.
        pub fn units_per_minute(self, units: f64) -> Self {
            self.set(settings::UNITS_PER_MINUTE, units)
        }

        /// `WORKER_UNITS_KEY`: a JSON pointer, like `/usage/total_tokens`, to what a task has cost in its output.
        /// Several, with commas, are added up.
        pub fn units_key(self, pointer: impl Into<String>) -> Self {
            self.set(settings::UNITS_KEY, pointer.into())
        }

        /// `WORKER_LIMIT`: the [named limit](crate::Builder::named_limit) to share with other activities. It needs
        /// [`requeue`](Self::requeue).
        pub fn limit(self, name: impl Into<String>) -> Self {
            self.set(settings::LIMIT, name.into())
        }

        /// `WORKER_WEIGHT`: the activity's part of its named limit, while others are busy too. 1 by default.
        pub fn weight(self, weight: u32) -> Self {
            self.set(settings::WEIGHT, weight)
        }

        /// `WORKER_LOG_KEY`: a JSON pointer, like `/idempotency_key`, to the one value of a task's input
        /// that its log lines carry as `key`.
        pub fn log_key(self, pointer: impl Into<String>) -> Self {
            self.set(settings::LOG_KEY, pointer.into())
        }

        /// `WORKER_GROUP_KEY`: a JSON pointer, like `/customer_id`, to a task's group in its input. Groups take turns,
        /// and each has its own pace, pause and breaker. They can pass each other only with
        /// [`requeue`](Self::requeue) on. No order is kept within a group.
        pub fn group_key(self, pointer: impl Into<String>) -> Self {
            self.set(settings::GROUP_KEY, pointer.into())
        }

        /// `WORKER_GROUP_CONCURRENCY`: tasks and jobs at once, for each [group](Self::group_key). No limit by default.
        pub fn group_concurrency(self, tasks: usize) -> Self {
            self.set(settings::GROUP_CONCURRENCY, tasks)
        }

        /// `WORKER_GROUP_TASKS_PER_SECOND`: handler starts per second, for each [group](Self::group_key). No limit by
        /// default.
        pub fn group_tasks_per_second(self, rate: f64) -> Self {
            self.set(settings::GROUP_TASKS_PER_SECOND, rate)
        }

        /// `WORKER_REQUEUE`: whether a task that failed through no fault of its own fails as `Worker.Requeued`.
        /// By default it does if every state of the watched machines has a `Retry` rule for that name.
        pub fn requeue(self, requeue: bool) -> Self {
            self.set(settings::REQUEUE, requeue)
        }

        /// `WORKER_THROTTLE_ERRORS`: error names, with commas, that mean that the vendor throttles, beside the errors
        /// of common clients that the worker knows. With `off` among them it knows only these.
        pub fn throttle_errors(self, names: impl Into<String>) -> Self {
            self.set(settings::THROTTLE_ERRORS, names.into())
        }

        /// [`throttle_errors`](Self::throttle_errors), as a list.
        pub fn throttled_by(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
            self.throttle_errors(Vec::from_iter(names.into_iter().map(Into::into)).join(","))
        }

        /// `WORKER_BREAKER_FAILURES`: this many failures in a row pause the activity until a probe
        /// succeeds. Zero is off. By default it is 10 if the watched machines requeue and retry any error, and else off.
        pub fn breaker_failures(self, failures: u32) -> Self {
            self.set(settings::BREAKER_FAILURES, failures)
        }

        /// `WORKER_BREAKER_IGNORE`: error names, with commas, that the breaker doesn't count, beside those that
        /// a watched machine catches by name or gives no attempt.
        pub fn breaker_ignore(self, names: impl Into<String>) -> Self {
            self.set(settings::BREAKER_IGNORE, names.into())
        }

        /// [`breaker_ignore`](Self::breaker_ignore), as a list: the errors that an input is to blame for.
        pub fn input_errors(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
            self.breaker_ignore(Vec::from_iter(names.into_iter().map(Into::into)).join(","))
        }

        /// `WORKER_BATCH_SIZE`: the most tasks in one call of the handler, which must take batches.
        pub fn batch_size(self, tasks: usize) -> Self {
            self.set(settings::BATCH_SIZE, tasks)
        }

        /// `WORKER_BATCH_SECONDS`: how long a batch waits to fill, from its first task. 1 by default.
        pub fn batch_time(self, time: std::time::Duration) -> Self {
            self.set(settings::BATCH_SECONDS, time.as_secs_f64())
        }

        /// `WORKER_PAYLOAD_BUCKET`: `s3://bucket/prefix`, for inputs and outputs past 256 KiB. It needs the
        /// `s3` feature.
        pub fn payload_bucket(self, url: impl Into<String>) -> Self {
            self.set(settings::PAYLOAD_BUCKET, url.into())
        }

        /// `WORKER_TRACE_KEY`: a JSON pointer to a W3C `traceparent` or an X-Ray header in a task's input.
        pub fn trace_key(self, pointer: impl Into<String>) -> Self {
            self.set(settings::TRACE_KEY, pointer.into())
        }

        /// `WORKER_COMMAND`: a program to run for each task, in place of a Rust handler. It needs the
        /// `commands` feature.
        pub fn command(self, command_line: impl Into<String>) -> Self {
            self.set(settings::COMMAND, command_line.into())
        }

        /// `WORKER_FUNCTION`: the name, alias or ARN of a Lambda function to invoke for each task, in
        /// place of a Rust handler. It needs the `functions` feature.
        pub fn function(self, function: impl Into<String>) -> Self {
            self.set(settings::FUNCTION, function.into())
        }

        /// `WORKER_RUNTIME`: the command line of a Lambda runtime client to keep warm, in place of a
        /// Rust handler. It needs the `runtimes` feature.
        pub fn runtime(self, command_line: impl Into<String>) -> Self {
            self.set(settings::RUNTIME, command_line.into())
        }

        /// `WORKER_STATE_MACHINE`: the ARN of a Standard state machine to start for each task, in place of a Rust
        /// handler. The task keeps its slot until that execution has ended. It needs a [table](crate::Builder::table).
        pub fn state_machine(self, arn: impl Into<String>) -> Self {
            self.set(settings::STATE_MACHINE, arn.into())
        }

        /// `WORKER_COUNT_DEFERRED`: whether a [deferred](crate::Reply::Deferred) task keeps its slot until it is
        /// answered. It needs a [table](crate::Builder::table). Off by default.
        pub fn count_deferred(self, count: bool) -> Self {
            self.set(settings::COUNT_DEFERRED, count)
        }

        /// `WORKER_PROCESSES`: the most processes of a [runtime](Self::runtime). 1 by default, since
        /// they share `/tmp`.
        pub fn processes(self, processes: usize) -> Self {
            self.set(settings::PROCESSES, processes)
        }

        /// `WORKER_PASS_TOKEN`: whether a function or runtime gets the task's token in its client
        /// context, and may defer the task. Off by default, since CloudTrail can log that context.
        pub fn pass_token(self, pass: bool) -> Self {
            self.set(settings::PASS_TOKEN, pass)
        }
    };
}

pub(super) use activity_setters;

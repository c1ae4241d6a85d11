import { Duration, aws_kms as kms, aws_lambda as lambda, aws_stepfunctions as sfn } from "aws-cdk-lib";

/** A limit that several activities share. */
export interface NamedLimit {
  /**
   * The most handler calls that may run at once, across all activities under this limit.
   * @default - no limit
   */
  readonly concurrency?: number;
  /**
   * The most handler calls that may start each second, across all activities under this limit.
   * @default - no limit
   */
  readonly tasksPerSecond?: number;
  /**
   * The most units, such as a model's tokens, that these activities may use each minute on average. Each activity then
   * needs a `unitsKey`.
   * @default - no limit
   */
  readonly unitsPerMinute?: number;
}

/** One activity's handler and limits. */
export interface ActivityOptions {
  /**
   * The Lambda function to invoke for each task. Set at most one of `handler`, `command`, `runtime` and `stateMachine`.
   * @default - none, as when `code` is your own Rust worker and has a handler under this activity's name
   */
  readonly handler?: lambda.IFunction;
  /**
   * A Standard state machine, for jobs that take longer than a Lambda invocation. Each task starts one execution of it,
   * and counts toward `concurrency` until that execution ends.
   * @default - none
   */
  readonly stateMachine?: sfn.IStateMachine;
  /**
   * Whether a deferred task, which the handler has left open for another process to answer, counts toward `concurrency`
   * until it is answered.
   * @default false
   */
  readonly countDeferred?: boolean;
  /**
   * An existing activity to take tasks from.
   * @default - a new activity
   */
  readonly activity?: sfn.IActivity;
  /**
   * The customer managed KMS key that encrypts `activity`.
   * @default - the key in the activity's `encryptionConfiguration`, which an imported activity doesn't have
   */
  readonly activityKey?: kms.IKey;
  /**
   * The most tasks that may run at once, across all invocations of the worker.
   * @default - 64, or less if the worker would otherwise run out of file descriptors for all its activities
   */
  readonly concurrency?: number;
  /**
   * The most handler calls that may start each second.
   * @default - no limit
   */
  readonly tasksPerSecond?: number;
  /**
   * The most units that tasks may use each minute, on average. A unit is whatever your handler counts in its output,
   * such as a model's tokens. Set `unitsKey` too.
   * @default - no limit
   */
  readonly unitsPerMinute?: number;
  /**
   * A JSON pointer, like `/usage/total_tokens`, to the number in a task's output that says how many units the task
   * used. If you give several, comma-separated, their values are added up.
   * @default - none
   */
  readonly unitsKey?: string;
  /**
   * The name of an entry in the worker's `limits`, which this activity then shares with others. Set `requeue: true` as
   * well.
   * @default - none
   */
  readonly limit?: string;
  /**
   * This activity's share of `limit`, relative to the other busy activities under that limit.
   * @default 1
   */
  readonly weight?: number;
  /**
   * A JSON pointer, like `/customer_id`, to the value in a task's input that identifies its tenant. Tasks with the same
   * value form a group. Groups take turns, and each has its own rate, pause and circuit breaker. Tasks within a group
   * run in no fixed order.
   * @default - no groups
   */
  readonly groupKey?: string;
  /**
   * The most tasks that may run at once for each group.
   * @default - no limit
   */
  readonly groupConcurrency?: number;
  /**
   * The most handler calls that may start each second for each group.
   * @default - no limit
   */
  readonly groupTasksPerSecond?: number;
  /**
   * The time that every task is guaranteed. The worker stops taking tasks when its invocation can no longer give one
   * this long.
   * @default - the handler's timeout or `taskTimeout`, or else 30 seconds
   */
  readonly taskTime?: Duration;
  /**
   * The worker cancels a task that runs for longer than this. Leave it out with `handler`, whose own timeout applies.
   * @default - no limit
   */
  readonly taskTimeout?: Duration;
  /**
   * Whether the worker puts a task back in the queue when the API that your handler calls throttles it, or the queue is
   * paused. It does so by failing the task as `Worker.Requeued`, which the Task state must retry.
   * @default - true once every watched state that uses the activity retries that error, as states from `task` do
   */
  readonly requeue?: boolean;
  /**
   * Names of further errors that mean that the API throttled your handler. Add "off" to stop the worker from
   * recognising the throttling errors of common HTTP clients and SDKs.
   * @default - `RetryAfter`, and the throttling errors of common clients
   */
  readonly throttleErrors?: string[];
  /**
   * After this many failures in a row, the circuit breaker pauses the activity until a trial task (a probe) succeeds.
   * Zero turns it off.
   * @default - 10, unless every watched state is in a Map that carries on after any error
   */
  readonly breakerFailures?: number;
  /**
   * Names of errors that the circuit breaker should not count. List those that a bad input causes.
   * @default - errors that a watched state machine catches by name without a retry, or gives `MaxAttempts` 0
   */
  readonly breakerIgnore?: string[];
  /**
   * The most tasks to pass to the handler in one call. The handler then gets a list of inputs.
   * @default - one task for each call
   */
  readonly batchSize?: number;
  /**
   * How long the worker waits for a batch to fill before it calls the handler anyway.
   * @default - 1 second
   */
  readonly batchTime?: Duration;
  /**
   * Whether the handler receives each task's token, which it needs to defer the task and have it answered later.
   * @default false
   */
  readonly passToken?: boolean;
  /**
   * Set this if other worker software polls this activity too. This worker then sends no no-op tasks to end its idle
   * polls, because the others would run them as real tasks.
   * @default false
   */
  readonly hasOtherWorkers?: boolean;
  /**
   * A program to run once for each task, such as one in a layer that you add to the worker's `lambdaFunction`.
   * @default - none
   */
  readonly command?: string;
  /**
   * The command line of a Lambda runtime client. The worker keeps it running, and passes it each task as a Lambda
   * event. Set `taskTimeout` too, or one call that hangs holds up the queue until the invocation ends.
   * @default - none
   */
  readonly runtime?: string;
  /**
   * The most processes of `runtime` that may run at once. They share `/tmp`, so raise this only if the handler writes
   * no file to a fixed path.
   * @default 1
   */
  readonly processes?: number;
  /**
   * The time between the heartbeats that the worker sends for a running task. Zero sends none.
   * @default - 10 seconds, or less if a watched state has a short `HeartbeatSeconds`
   */
  readonly heartbeat?: Duration;
  /**
   * How the worker ends its open polls when the queue is empty. `release` sends each poll a no-op task, `wait` lets the
   * polls expire, and `hang-up` closes them, which can leave a task unanswered until its timeout.
   * @default - `release`, or `wait` with `hasOtherWorkers`
   */
  readonly pollMode?: string;
  /**
   * After this long without a task, the worker treats the queue as empty and stops polling.
   * @default - 5 seconds, but the worker stays while a watched execution is running
   */
  readonly pollTime?: Duration;
  /**
   * How many polls (`GetActivityTask` calls) the worker keeps open while it waits for tasks.
   * @default 1
   */
  readonly minPollers?: number;
  /**
   * The most polls that the worker opens at once when there is a backlog.
   * @default - 16, or `minPollers` if that is higher
   */
  readonly maxPollers?: number;
  /**
   * A JSON pointer to one value in a task's input. The worker adds that value to the task's log lines.
   * @default - none
   */
  readonly logKey?: string;
  /**
   * A JSON pointer to a W3C `traceparent` or an X-Ray trace header in a task's input. The worker passes it to the
   * handler.
   * @default - none
   */
  readonly traceKey?: string;
}

/** The options as keys of an entry in `WORKER_ACTIVITIES`. */
export function settingsOf(options: ActivityOptions): Record<string, unknown> {
  return {
    function: options.handler?.functionArn,
    command: options.command,
    runtime: options.runtime,
    state_machine: options.stateMachine?.stateMachineArn,
    count_deferred: options.countDeferred,
    processes: options.processes,
    pass_token: options.passToken,
    concurrency: options.concurrency,
    tasks_per_second: options.tasksPerSecond,
    units_per_minute: options.unitsPerMinute,
    units_key: options.unitsKey,
    limit: options.limit,
    weight: options.weight,
    group_key: options.groupKey,
    group_concurrency: options.groupConcurrency,
    group_tasks_per_second: options.groupTasksPerSecond,
    task_seconds: seconds(options.taskTime),
    task_timeout_seconds: seconds(options.taskTimeout),
    requeue: options.requeue,
    throttle_errors: options.throttleErrors,
    breaker_failures: options.breakerFailures,
    breaker_ignore: options.breakerIgnore,
    batch_size: options.batchSize,
    batch_seconds: seconds(options.batchTime),
    heartbeat_seconds: seconds(options.heartbeat),
    poll_mode: options.pollMode,
    poll_seconds: seconds(options.pollTime),
    min_pollers: options.minPollers,
    max_pollers: options.maxPollers,
    log_key: options.logKey,
    trace_key: options.traceKey,
  };
}

/** The value of `WORKER_LIMITS`. */
export function limitsOf(limits: Record<string, NamedLimit>): Record<string, Record<string, unknown>> {
  const entries = Object.entries(limits).map(([name, { concurrency, tasksPerSecond, unitsPerMinute }]) => [
    name,
    { concurrency, tasks_per_second: tasksPerSecond, units_per_minute: unitsPerMinute },
  ]);
  return Object.fromEntries(entries);
}

function seconds(time: Duration | undefined): number | undefined {
  return time?.toSeconds({ integral: false });
}

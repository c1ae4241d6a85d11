import { Duration, aws_kms as kms, aws_lambda as lambda, aws_stepfunctions as sfn } from "aws-cdk-lib";

/** A limit that several activities share. */
export interface NamedLimit {
  /**
   * Calls at once.
   * @default - no limit
   */
  readonly concurrency?: number;
  /** @default - no limit */
  readonly tasksPerSecond?: number;
  /**
   * Each of its activities then needs a `unitsKey`.
   * @default - no limit
   */
  readonly unitsPerMinute?: number;
}

/** One activity's handler and limits. */
export interface ActivityOptions {
  /**
   * The function to invoke for each task.
   * @default - the worker's code is your own Rust worker, which has a handler under this activity's name
   */
  readonly handler?: lambda.IFunction;
  /**
   * A Standard machine to start for each task, which keeps its slot until that execution has ended.
   * @default - none
   */
  readonly stateMachine?: sfn.IStateMachine;
  /**
   * A deferred task keeps its slot until it is answered.
   * @default false
   */
  readonly countDeferred?: boolean;
  /** @default - a new activity */
  readonly activity?: sfn.IActivity;
  /**
   * The customer managed key that encrypts that activity.
   * @default - the one in its `encryptionConfiguration`, which an imported activity lacks
   */
  readonly activityKey?: kms.IKey;
  /**
   * Tasks in hand at once.
   * @default - 64, or fewer if the functions of many activities would run out of file descriptors
   */
  readonly concurrency?: number;
  /** @default - no limit */
  readonly tasksPerSecond?: number;
  /**
   * A limit on what calls cost, such as tokens. It needs `unitsKey`.
   * @default - no limit
   */
  readonly unitsPerMinute?: number;
  /**
   * A JSON pointer to what a task has cost in its output, like `/usage/total_tokens`. Several, with commas, are added up.
   * @default - none
   */
  readonly unitsKey?: string;
  /**
   * The name of the worker's limit that it shares with other activities. It needs `requeue`.
   * @default - none
   */
  readonly limit?: string;
  /**
   * Its part of that limit, while the others are busy too.
   * @default 1
   */
  readonly weight?: number;
  /**
   * A JSON pointer to a task's group in its input, like `/customer_id`. Groups take turns, and each has its own pace,
   * pause and breaker. There is no order within a group.
   * @default - no groups
   */
  readonly groupKey?: string;
  /**
   * Tasks at once for each group.
   * @default - no limit
   */
  readonly groupConcurrency?: number;
  /**
   * Handler starts per second for each group.
   * @default - no limit
   */
  readonly groupTasksPerSecond?: number;
  /**
   * The time that every task is guaranteed.
   * @default - the handler's timeout or `taskTimeout`, or else 30 seconds
   */
  readonly taskTime?: Duration;
  /**
   * The most time that a task gets. A `handler` has its own timeout instead.
   * @default - no limit
   */
  readonly taskTimeout?: Duration;
  /**
   * Whether a task that failed through no fault of its own fails as `Worker.Requeued`.
   * @default - true once every state of the watched machines retries that, as those from `task` do
   */
  readonly requeue?: boolean;
  /**
   * Error names that mean that the vendor throttles. With "off", the errors of common clients are not known.
   * @default - `RetryAfter`, and the errors of common clients
   */
  readonly throttleErrors?: string[];
  /**
   * This many failures in a row pause the activity until a probe succeeds. Zero is off.
   * @default 10
   */
  readonly breakerFailures?: number;
  /** @default - those that a watched machine catches by name or gives no attempt */
  readonly breakerIgnore?: string[];
  /**
   * The most tasks in one call of the handler, which then gets a list of inputs.
   * @default - one task a call
   */
  readonly batchSize?: number;
  /** @default - a batch waits one second to fill */
  readonly batchTime?: Duration;
  /**
   * Gives the handler each task's token, so that it can defer the task.
   * @default false
   */
  readonly passToken?: boolean;
  /**
   * Whether workers of another make poll this activity too. They don't know release markers, so none is sent.
   * @default false
   */
  readonly hasOtherWorkers?: boolean;
  /**
   * A program to run for each task, such as one in a layer that you add to `lambdaFunction`.
   * @default - none
   */
  readonly command?: string;
  /**
   * The command line of a Lambda runtime client to keep warm.
   * @default - none
   */
  readonly runtime?: string;
  /**
   * The most processes of `runtime`. They share `/tmp`, so raise it only if the handler keeps no file at a fixed path.
   * @default 1
   */
  readonly processes?: number;
  /**
   * The time between a task's heartbeats. Zero sends none.
   * @default - 10 seconds, or less if a watched machine needs that
   */
  readonly heartbeat?: Duration;
  /**
   * How open polls end: `release`, `wait` or `hang-up`.
   * @default - `release`, or `wait` with `hasOtherWorkers`
   */
  readonly pollMode?: string;
  /**
   * How long without a task makes the worker idle.
   * @default - 5 seconds
   */
  readonly pollTime?: Duration;
  /** @default 1 */
  readonly minPollers?: number;
  /** @default - 16, or `minPollers` if that is higher */
  readonly maxPollers?: number;
  /**
   * A JSON pointer to the one value of an input that its log lines carry.
   * @default - none
   */
  readonly logKey?: string;
  /**
   * A JSON pointer to a `traceparent` or an X-Ray header in an input.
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
    breaker_failures: options.breakerFailures ?? 10,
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

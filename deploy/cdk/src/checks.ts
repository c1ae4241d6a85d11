import { Duration, Token, aws_lambda as lambda } from "aws-cdk-lib";
import { ActivityOptions, NamedLimit, limitsOf, settingsOf } from "./options";

const MAX_OPEN_JOBS = 1000;
/** More would not fit the role's policies or the stack. */
const MAX_ACTIVITIES = 50;
/** What Lambda's 1,024 leave for polls and function calls. */
const DESCRIPTORS = 704;

const YEAR = 31_536_000;
/** The least and the most of each number, by its key in the worker's settings. */
const WHOLE_NUMBERS: Record<string, [number, number]> = {
  concurrency: [1, 100_000],
  weight: [1, 1_000_000],
  group_concurrency: [1, 100_000],
  processes: [1, 100_000],
  breaker_failures: [0, 1_000_000],
  batch_size: [0, 10_000],
  min_pollers: [1, 1000],
  max_pollers: [1, 1000],
};
const AMOUNTS: Record<string, [number, number]> = {
  tasks_per_second: [0.0001, 100_000],
  group_tasks_per_second: [0.0001, 100_000],
  units_per_minute: [0.01, 1e15],
  task_seconds: [0.01, YEAR],
  task_timeout_seconds: [0.01, YEAR],
  poll_seconds: [0.01, YEAR],
};

/** What an activity's options have to fit. */
export interface Surroundings {
  readonly timeout: Duration;
  readonly limits: Record<string, NamedLimit>;
}

/** Throws for options with which every invocation would fail. */
export function requireUsable(name: string, options: ActivityOptions, worker: Surroundings): void {
  requireWellFormed(name, settingsOf(options));
  if ((known(options.maxPollers) ?? Infinity) < (known(options.minPollers) ?? 1)) {
    throw new Error(`maxPollers of ${name} must be at least its minPollers`);
  }
  if (options.batchSize && options.passToken) {
    throw new Error(
      `passToken passes one task's token, but a batch holds several tasks: remove batchSize or passToken from ${name}`,
    );
  }
  if ([options.handler, options.command, options.runtime, options.stateMachine].filter(Boolean).length > 1) {
    throw new Error(`${name} can have only one handler: set just one of handler, command, runtime and stateMachine`);
  }
  if (options.handler && options.taskTimeout) {
    throw new Error(`the handler of ${name} is a Lambda function, which has its own timeout: remove taskTimeout`);
  }
  if ((known(options.batchSize) ?? 0) > (known(options.concurrency ?? 64) ?? Infinity)) {
    throw new Error(`concurrency of ${name} must be at least its batchSize, because it counts each task in a batch`);
  }
  const functionTimeout = options.handler instanceof lambda.Function ? options.handler.timeout : undefined;
  requireTime(name, options.taskTime ?? options.taskTimeout ?? functionTimeout ?? Duration.seconds(30), worker.timeout);
  const shared = Object.entries(worker.limits).find(([limit]) => isSameName(limit, options.limit))?.[1];
  if (options.limit !== undefined && !(shared && options.requeue)) {
    throw new Error(`the limit of ${name} must be a name in the worker's limits, and you must also set requeue: true`);
  }
  if ((options.unitsPerMinute ?? shared?.unitsPerMinute) !== undefined && !options.unitsKey) {
    throw new Error(
      `${name} has a limit on units: set unitsKey to a JSON pointer into a task's output, like /usage/total_tokens`,
    );
  }
  if ((options.groupConcurrency ?? options.groupTasksPerSecond) !== undefined && !options.groupKey) {
    throw new Error(
      `${name} has a limit for each group: set groupKey to a JSON pointer into a task's input, like /customer_id`,
    );
  }
  if (options.stateMachine || options.countDeferred) {
    requireCountableJobs(name, options, shared);
  }
}

function requireWellFormed(name: string, settings: Record<string, unknown>): void {
  for (const [key, value] of Object.entries(settings).filter(([, it]) => it !== undefined && !Token.isUnresolved(it))) {
    const refuse = (fix: string): never => {
      throw new Error(`${key} of ${name} is ${JSON.stringify(value)}: use ${fix}`);
    };
    const [least, most] = WHOLE_NUMBERS[key] ?? AMOUNTS[key] ?? [];
    const isWhole = key in WHOLE_NUMBERS;
    const amount = Number(value);
    if (least !== undefined && !(amount >= least && amount <= most && (!isWhole || Number.isInteger(value)))) {
      refuse(`a ${isWhole ? "whole " : ""}number from ${least} to ${most}`);
    }
    if (key.endsWith("_key") && !`${value}`.startsWith("/")) {
      refuse("a JSON pointer, which starts with a slash");
    }
    if (key === "poll_mode" && !["release", "wait", "hang-up"].includes(`${value}`)) {
      refuse("release, wait or hang-up");
    }
  }
}

function isSameName(one: string, other?: string): boolean {
  return one.toLowerCase() === other?.toLowerCase();
}

function known(value?: number): number | undefined {
  return Token.isUnresolved(value) ? undefined : value;
}

function requireTime(name: string, taskTime: Duration, timeout: Duration): void {
  if (
    !taskTime.isUnresolved() &&
    !timeout.isUnresolved() &&
    taskTime.toSeconds({ integral: false }) + 71 >= timeout.toSeconds()
  ) {
    throw new Error(
      `the worker's timeout is too short to poll for a task of ${name} and then run it: raise it above ${taskTime.toSeconds({ integral: false }) + 71} seconds`,
    );
  }
}

function requireCountableJobs(name: string, options: ActivityOptions, shared?: NamedLimit): void {
  if ((options.concurrency ?? 0) > MAX_OPEN_JOBS) {
    throw new Error(`${name} has stateMachine or countDeferred, so its concurrency must be at most ${MAX_OPEN_JOBS}`);
  }
  if (shared?.concurrency !== undefined) {
    throw new Error(
      `a named limit's concurrency can't count jobs or deferred tasks: set concurrency on ${name} instead`,
    );
  }
  if (options.stateMachine && (options.batchSize || options.taskTimeout || options.unitsKey)) {
    throw new Error(
      `each task of ${name} starts its own execution of stateMachine: remove batchSize, taskTimeout and unitsKey`,
    );
  }
}

/** What is wrong with a worker's activities and limits taken together. */
export function problemsOf(
  served: { name: string; options: ActivityOptions }[],
  limits: Record<string, NamedLimit>,
): string[] {
  const activities = served.map(({ options }) => options);
  for (const [limit, values] of Object.entries(limitsOf(limits))) {
    requireWellFormed(`the limit ${limit}`, values);
    if (!/^[\w.-]{1,80}$/.test(limit) || served.some(({ name }) => isSameName(limit, name))) {
      return [`rename the limit ${limit}: use 1 to 80 letters, digits, -, _ and dots, and a name that no activity has`];
    }
    if (!activities.some((options) => isSameName(limit, options.limit))) {
      return [`no activity uses the limit ${limit}: set it as an activity's limit, or remove it`];
    }
  }
  if (activities.length === 0) {
    return ["the worker has no activity: call addActivity at least once"];
  }
  if (activities.length > MAX_ACTIVITIES) {
    return [`one worker has room for ${MAX_ACTIVITIES} activities: add a second worker in another stack for the rest`];
  }
  const needed = activities.map(leastDescriptors).reduce((sum, more) => sum + more);
  if (needed > DESCRIPTORS) {
    const problem = `the activities need ${needed} file descriptors for polls and function calls`;
    return [`${problem}, but only ${DESCRIPTORS} are available in Lambda: lower concurrency or maxPollers`];
  }
  return [];
}

/** The worker lowers its defaults to fit, so only what is set counts in full. */
function leastDescriptors(options: ActivityOptions): number {
  const concurrency = known(options.concurrency);
  const polls = Math.min(known(options.maxPollers) ?? known(options.minPollers) ?? 1, concurrency ?? 64);
  const calls = options.handler ? (concurrency ?? (known(options.batchSize) || 1)) : 0;
  return polls + calls;
}

import { Duration, Token, aws_lambda as lambda } from "aws-cdk-lib";
import { ActivityOptions, NamedLimit } from "./options";

const MAX_OPEN_JOBS = 1000;
/** More would not fit the role's policies or the stack. */
const MAX_ACTIVITIES = 50;
/** What Lambda's 1,024 leave for polls and function calls. */
const DESCRIPTORS = 704;

/** What an activity's options have to fit. */
export interface Surroundings {
  readonly timeout: Duration;
  readonly hasTable: boolean;
  readonly limits: Record<string, NamedLimit>;
}

/** Throws for options with which every invocation would fail. */
export function requireUsable(name: string, options: ActivityOptions, worker: Surroundings): void {
  if ([options.handler, options.command, options.runtime, options.stateMachine].filter(Boolean).length > 1) {
    throw new Error(`${name} has one handler: give only one of handler, command, runtime and stateMachine`);
  }
  if (options.handler && options.taskTimeout) {
    throw new Error(`the handler of ${name} has a timeout of its own: leave out taskTimeout`);
  }
  if ((options.batchSize ?? 0) > (options.concurrency ?? 64)) {
    throw new Error(`concurrency counts tasks, so that of ${name} must be at least its batchSize`);
  }
  const functionTimeout = options.handler instanceof lambda.Function ? options.handler.timeout : undefined;
  requireTime(name, options.taskTime ?? options.taskTimeout ?? functionTimeout ?? Duration.seconds(30), worker.timeout);
  const shared = options.limit === undefined ? undefined : worker.limits[options.limit];
  if (options.limit !== undefined && !(shared && options.requeue)) {
    throw new Error(`the limit of ${name} must be a name in the worker's limits, and needs requeue: true`);
  }
  if ((options.unitsPerMinute ?? shared?.unitsPerMinute) !== undefined && !options.unitsKey) {
    throw new Error(`${name} is under a limit on units: give it a unitsKey, like /usage/total_tokens`);
  }
  if (options.stateMachine || options.countDeferred) {
    requireCountableJobs(name, options, worker.hasTable, shared);
  }
}

function requireTime(name: string, taskTime: Duration, timeout: Duration): void {
  if (!taskTime.isUnresolved() && !timeout.isUnresolved() && taskTime.toSeconds() + 71 >= timeout.toSeconds()) {
    throw new Error(`one poll and a task of ${name} need ${taskTime.toSeconds() + 71} s: raise the worker's timeout`);
  }
}

function requireCountableJobs(name: string, options: ActivityOptions, hasTable: boolean, shared?: NamedLimit): void {
  if (!hasTable || (options.concurrency ?? 0) > MAX_OPEN_JOBS) {
    throw new Error(`the jobs of ${name} need sharedLimits, and a concurrency of at most ${MAX_OPEN_JOBS}`);
  }
  if (shared?.concurrency !== undefined) {
    throw new Error(`a shared limit's concurrency doesn't count open jobs: give ${name} a concurrency of its own`);
  }
  if (options.stateMachine && (options.batchSize || options.taskTimeout || options.unitsKey)) {
    throw new Error(`each task of ${name} starts a job of its own: leave out batchSize, taskTimeout and unitsKey`);
  }
}

/** What is wrong with a worker's activities taken together. */
export function problemsOf(activities: ActivityOptions[]): string[] {
  if (activities.length === 0) {
    return ["call addActivity at least once"];
  }
  if (activities.length > MAX_ACTIVITIES) {
    return [`one worker has room for ${MAX_ACTIVITIES} activities: add a second one, in another stack`];
  }
  const needed = activities.map(leastDescriptors).reduce((sum, more) => sum + more);
  if (needed > DESCRIPTORS) {
    const problem = `the activities need ${needed} file descriptors for polls and function calls`;
    return [`${problem}, and Lambda leaves ${DESCRIPTORS}: lower concurrency or maxPollers`];
  }
  return [];
}

/** The worker lowers its defaults to fit, so only what is set counts in full. */
function leastDescriptors(options: ActivityOptions): number {
  const known = (value?: number): number | undefined => (Token.isUnresolved(value) ? undefined : value);
  const concurrency = known(options.concurrency);
  const polls = Math.min(known(options.maxPollers) ?? known(options.minPollers) ?? 1, concurrency ?? 64);
  const calls = options.handler ? (concurrency ?? (known(options.batchSize) || 1)) : 0;
  return polls + calls;
}

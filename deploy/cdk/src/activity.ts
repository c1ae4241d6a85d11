import { Duration, aws_stepfunctions as sfn, aws_stepfunctions_tasks as tasks } from "aws-cdk-lib";
import { Construct } from "constructs";

/** How a Task state differs from the usual one. */
export interface TaskOptions {
  /**
   * Wakes the worker first, so that a task in the middle of an execution doesn't wait for a tick.
   * @default false
   */
  readonly wakeUp?: boolean;
  /**
   * The handler defers its task. The state then has no heartbeat, and doesn't retry a timeout.
   * @default false
   */
  readonly deferred?: boolean;
  /** @default - 15 minutes, or 7 days for a deferred task */
  readonly timeout?: Duration;
  /** @default - the state's whole input */
  readonly inputPath?: string;
  /** @default - the result replaces the input */
  readonly resultPath?: string;
  /**
   * Gives any other error two retries, so that the tasks which open the breaker outlive a bad release. The errors in
   * the activity's `breakerIgnore` get none. This rule catches all, so a rule that you add later has no effect.
   * @default false
   */
  readonly retryAnyError?: boolean;
}

/** A Task state, and the state that wakes the worker before it if there is one. */
export class ActivityTask implements sfn.IChainable, sfn.INextable {
  public readonly id: string;
  public readonly endStates: sfn.INextable[];

  public constructor(
    public readonly startState: sfn.State,
    /** The Task state itself, for `addCatch` and further `addRetry` rules. */
    public readonly state: tasks.StepFunctionsInvokeActivity,
  ) {
    this.id = startState.id;
    this.endStates = [state];
  }

  public next(state: sfn.IChainable): sfn.Chain {
    return sfn.Chain.start(this).next(state);
  }
}

/** An activity that a worker serves. */
export class WorkerActivity {
  public constructor(
    public readonly activity: sfn.IActivity,
    /** The errors that an input is to blame for, which no retry mends. */
    private readonly inputErrors: string[] = [],
  ) {}

  /** A Task state with the timeouts and `Retry` rules that bring a lost task back. */
  public task(scope: Construct, id: string, options: TaskOptions = {}): ActivityTask {
    const { deferred } = options;
    const state = new tasks.StepFunctionsInvokeActivity(scope, id, {
      activity: this.activity,
      comment: deferred ? "sfn-activity-worker:deferred" : undefined,
      taskTimeout: sfn.Timeout.duration(options.timeout ?? (deferred ? Duration.days(7) : Duration.minutes(15))),
      heartbeatTimeout: deferred ? undefined : sfn.Timeout.duration(Duration.seconds(30)),
      inputPath: options.inputPath,
      resultPath: options.resultPath,
    });
    state.addRetry({ errors: ["Worker.Requeued"], interval: Duration.seconds(10), backoffRate: 1, maxAttempts: 1000 });
    state.addRetry({ errors: [...(deferred ? [] : ["States.Timeout"]), "Worker.DeadlineExceeded", "Worker.Shutdown"] });
    state.addRetry({
      errors: [
        "Worker.Retryable",
        "Runtime.ExitError",
        "Lambda.ServiceException",
        "Lambda.SdkClientException",
        "Lambda.TooManyRequestsException",
        "Lambda.EC2ThrottledException",
        "Lambda.ResourceNotReadyException",
      ],
      interval: Duration.seconds(2),
      maxAttempts: 6,
      maxDelay: Duration.minutes(1),
      jitterStrategy: sfn.JitterType.FULL,
    });
    if (options.retryAnyError) {
      state.addRetry({ errors: [...this.inputErrors, "Worker.InvalidInput", "Worker.OutputTooLarge"], maxAttempts: 0 });
      state.addRetry({ errors: ["States.TaskFailed"], interval: Duration.seconds(10), maxAttempts: 2 });
    }
    if (!options.wakeUp) {
      return new ActivityTask(state, state);
    }
    const detail = sfn.TaskInput.fromObject({ activity: this.activity.activityArn });
    const wakeUp = new tasks.EventBridgePutEvents(scope, `${id} wake-up`, {
      entries: [{ source: "sfn-activity-worker", detailType: "Task Scheduled", detail }],
      resultPath: sfn.JsonPath.DISCARD,
    });
    // Without the wake-up the task only waits for the next tick.
    wakeUp.addCatch(state, { resultPath: sfn.JsonPath.DISCARD }).next(state);
    return new ActivityTask(wakeUp, state);
  }
}

import { Duration, aws_events as events, aws_events_targets as targets, aws_lambda as lambda } from "aws-cdk-lib";
import { Construct } from "constructs";

/** A rule's pattern holds 2,048 characters, which is room for ten of the longest ARNs. */
const ARNS_PER_RULE = 10;

/** The EventBridge rules that invoke a worker. Each goes in the stack of its scope. */
export class Rules {
  public constructor(private readonly worker: lambda.IFunction) {}

  public tick(scope: Construct, schedule: events.Schedule): void {
    this.add(scope, "Tick", { schedule });
  }

  /** Polls once an hour, to pick up tasks from state machines that are not watched. */
  public hourlyPoll(scope: Construct): void {
    const alwaysPoll = events.RuleTargetInput.fromObject({ worker: { always_poll: true } });
    this.add(scope, "Sweep", { schedule: events.Schedule.rate(Duration.hours(1)) }, alwaysPoll);
  }

  public taskScheduled(scope: Construct, activityArns: string[]): void {
    chunks(activityArns).forEach((activity, index) => {
      const eventPattern = { source: ["sfn-activity-worker"], detailType: ["Task Scheduled"], detail: { activity } };
      this.add(scope, `TaskScheduled${index}`, { eventPattern });
    });
  }

  public executionStarted(scope: Construct, machineArns: string[]): void {
    this.statusChanged(scope, "Wake", machineArns, ["RUNNING"], {});
  }

  public jobEnded(scope: Construct, machineArns: string[]): void {
    const name = events.EventField.fromPath("$.detail.name");
    this.statusChanged(scope, "JobEnded", machineArns, ["SUCCEEDED", "FAILED", "TIMED_OUT", "ABORTED"], { name });
  }

  /** The whole event would carry the execution's input, so the worker gets only the machine and these fields. */
  private statusChanged(scope: Construct, id: string, machineArns: string[], status: string[], details: object): void {
    const detail = { stateMachineArn: events.EventField.fromPath("$.detail.stateMachineArn"), ...details };
    const event = events.RuleTargetInput.fromObject({ source: "aws.states", detail });
    chunks(machineArns).forEach((stateMachineArn, index) => {
      const changed = { detailType: ["Step Functions Execution Status Change"], detail: { status, stateMachineArn } };
      this.add(scope, `${id}${index}`, { eventPattern: { source: ["aws.states"], ...changed } }, event);
    });
  }

  private add(scope: Construct, id: string, rule: events.RuleProps, event?: events.RuleTargetInput): void {
    const target = new targets.LambdaFunction(this.worker, {
      event,
      maxEventAge: Duration.minutes(1),
      retryAttempts: 0,
    });
    new events.Rule(scope, id, { ...rule, targets: [target] });
  }
}

function chunks(arns: string[]): string[][] {
  const length = Math.ceil(arns.length / ARNS_PER_RULE);
  return Array.from({ length }, (_, index) => arns.slice(index * ARNS_PER_RULE, (index + 1) * ARNS_PER_RULE));
}

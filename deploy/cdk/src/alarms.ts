// The same alarms as deploy/sam/monitoring.yaml has, which gives the reasons for their shapes.

import { Duration, Fn, aws_cloudwatch as cloudwatch, aws_lambda as lambda } from "aws-cdk-lib";
import { Construct } from "constructs";

export class Alarms {
  public constructor(
    private readonly scope: Construct,
    private readonly actions: cloudwatch.IAlarmAction[],
    private readonly namespace: string,
  ) {}

  public forFunction(worker: lambda.IFunction, longestSilence: Duration): void {
    const eachMinute = { period: Duration.minutes(1) };
    const evaluationPeriods = longestSilence.toMinutes();
    this.add("FailedInvocations", worker.metricErrors(eachMinute), {
      alarmDescription:
        "An invocation of the worker's Lambda function failed. See 'Invocations fail' in docs/runbook.md of sfn-activity-worker.",
      evaluationPeriods,
      datapointsToAlarm: 1,
    });
    this.add("NoInvocations", worker.metricInvocations(eachMinute), {
      alarmDescription:
        "The worker's Lambda function is not being invoked, so tasks stay in the queue. See 'No invocations' in docs/runbook.md of sfn-activity-worker.",
      evaluationPeriods,
      comparisonOperator: cloudwatch.ComparisonOperator.LESS_THAN_THRESHOLD,
      threshold: 1,
      treatMissingData: cloudwatch.TreatMissingData.BREACHING,
    });
  }

  public forActivity(name: string, arn: string, longestWait: Duration): void {
    const ofService = (metricName: string, statistic = "Sum"): cloudwatch.Metric =>
      new cloudwatch.Metric({ namespace: "AWS/States", metricName, dimensionsMap: { ActivityArn: arn }, statistic });
    const dimensionsMap = { Activity: Fn.select(6, Fn.split(":", arn)) };
    const ofWorker = (metricName: string): cloudwatch.Metric =>
      new cloudwatch.Metric({ namespace: this.namespace, metricName, dimensionsMap, statistic: "Sum" });

    const timedOut = new cloudwatch.MathExpression({
      label: "Timed-out tasks",
      expression: "FILL(timeouts, 0) + FILL(heartbeats, 0)",
      usingMetrics: { timeouts: ofService("ActivitiesTimedOut"), heartbeats: ofService("ActivitiesHeartbeatTimedOut") },
    });
    this.add(`TimedOutTasks-${name}`, timedOut, {
      alarmDescription:
        "A task exceeded its state's TimeoutSeconds or HeartbeatSeconds. See 'Tasks time out' in docs/runbook.md of sfn-activity-worker.",
    });

    const waited = new cloudwatch.MathExpression({
      label: "Longest wait in seconds",
      expression: "waited / 1000",
      usingMetrics: { waited: ofService("ActivityScheduleTime", "Maximum") },
    });
    this.add(`LongWaits-${name}`, waited, {
      alarmDescription:
        "A task waited in the queue for too long before a worker took it. See 'Tasks wait too long' in docs/runbook.md of sfn-activity-worker.",
      threshold: longestWait.toSeconds(),
    });

    const stalled = new cloudwatch.MathExpression({
      label: "Scheduled and not started",
      expression: "FILL(IF(FILL(scheduled, 0) + FILL(started, 0) > 0, FILL(started, 0) == 0), REPEAT)",
      usingMetrics: { scheduled: ofService("ActivitiesScheduled"), started: ofService("ActivitiesStarted") },
      period: Duration.minutes(1),
    });
    this.add(`NoStarts-${name}`, stalled, {
      alarmDescription:
        "Tasks were scheduled, but none has started for about 15 minutes. See 'No task starts' in docs/runbook.md of sfn-activity-worker.",
      evaluationPeriods: 15,
      datapointsToAlarm: 13,
    });

    const onlyFailures = new cloudwatch.MathExpression({
      label: "Failures without a success",
      expression: "IF(FILL(succeeded, 0) + FILL(deferred, 0) == 0, FILL(failed, 0), 0)",
      usingMetrics: { failed: ofWorker("Failed"), succeeded: ofWorker("Succeeded"), deferred: ofWorker("Deferred") },
    });
    this.add(`EveryTaskFails-${name}`, onlyFailures, {
      alarmDescription:
        "In a five-minute period, at least three tasks failed and none succeeded. See 'Every task fails' in docs/runbook.md of sfn-activity-worker.",
      comparisonOperator: cloudwatch.ComparisonOperator.GREATER_THAN_OR_EQUAL_TO_THRESHOLD,
      threshold: 3,
    });

    this.add(`Paused-${name}`, ofWorker("Paused"), {
      alarmDescription:
        "The worker has stopped taking tasks. Either the circuit breaker opened, the API that your handler calls asked for a long wait, your account with that API has no credit left, or an operator paused the activity. Run sfn-activity-worker status to see the cause. See 'The queue is paused' in docs/runbook.md of sfn-activity-worker.",
    });
    this.add(`Unwatched-${name}`, ofWorker("Unwatched"), {
      alarmDescription:
        "A task came from a state machine that is not in the worker's list of watched state machines. See 'A machine is not watched' in docs/runbook.md of sfn-activity-worker.",
    });
  }

  private add(id: string, metric: cloudwatch.IMetric, options: Partial<cloudwatch.CreateAlarmOptions>): void {
    const alarm = new cloudwatch.Alarm(this.scope, id, {
      metric,
      evaluationPeriods: 1,
      comparisonOperator: cloudwatch.ComparisonOperator.GREATER_THAN_THRESHOLD,
      threshold: 0,
      treatMissingData: cloudwatch.TreatMissingData.NOT_BREACHING,
      ...options,
    });
    alarm.addAlarmAction(...this.actions);
    alarm.addOkAction(...this.actions);
  }
}

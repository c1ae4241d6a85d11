// One worker serves 25 activities: one for each of 24 regions, whose APIs each have their own rate limit,
// and a report that runs as a job in a state machine of its own.

import { App, CfnOutput, Duration, Stack, aws_lambda as lambda, aws_stepfunctions as sfn } from "aws-cdk-lib";
import { ActivityWorker } from "sfn-activity-worker-cdk";

const app = new App();
const stack = new Stack(app, "Regions");

const handler = new lambda.Function(stack, "Handler", {
  code: lambda.Code.fromAsset(app.node.getContext("handler")),
  handler: "app.handler",
  runtime: lambda.Runtime.PYTHON_3_13,
  timeout: Duration.seconds(30),
});
const report = new sfn.StateMachine(stack, "Report", {
  definitionBody: sfn.DefinitionBody.fromChainable(new sfn.Pass(stack, "Sum", { result: { value: { cents: 1 } } })),
  timeout: Duration.minutes(15),
});

const worker = new ActivityWorker(stack, "Worker", { code: lambda.Code.fromAsset(app.node.getContext("worker")) });
const all = new sfn.Parallel(stack, "All");
for (let number = 0; number < 24; number++) {
  const name = `region-${number}`;
  all.branch(worker.addActivity(name, { handler, tasksPerSecond: 5 }).task(stack, name));
}
all.branch(worker.addActivity("report", { stateMachine: report, concurrency: 1 }).task(stack, "Job"));

const machine = new sfn.StateMachine(stack, "Machine", {
  definitionBody: sfn.DefinitionBody.fromChainable(all),
  timeout: Duration.days(7),
});

new CfnOutput(stack, "MachineArn", { value: machine.stateMachineArn });
new CfnOutput(stack, "WorkerName", { value: worker.lambdaFunction.functionName });

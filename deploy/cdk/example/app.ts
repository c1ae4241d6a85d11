import {
  App,
  CfnOutput,
  Duration,
  RemovalPolicy,
  Stack,
  aws_lambda as lambda,
  aws_stepfunctions as sfn,
} from "aws-cdk-lib";
import { ActivityWorker } from "sfn-activity-worker-cdk";

const app = new App();
const stack = new Stack(app, "Quotes");

const handler = new lambda.Function(stack, "Handler", {
  code: lambda.Code.fromAsset(app.node.getContext("handler")),
  handler: "app.handler",
  runtime: lambda.Runtime.PYTHON_3_13,
  timeout: Duration.seconds(30),
});

const worker = new ActivityWorker(stack, "Worker", {
  code: lambda.Code.fromAsset(app.node.getContext("worker")),
  payloadRetention: app.node.tryGetContext("largePayloads") ? Duration.days(30) : undefined,
  removalPolicy: RemovalPolicy.DESTROY,
});
const concurrency = Number(app.node.tryGetContext("concurrency") ?? 3);
const limits = { concurrency, tasksPerSecond: 5 };
const quote = worker.addActivity("quote", { handler, ...limits, breakerIgnore: ["InvalidOrder"] });

const machine = new sfn.StateMachine(stack, "Machine", {
  definitionBody: sfn.DefinitionBody.fromChainable(quote.task(stack, "Quote", { wakeUp: true, retryAnyError: true })),
  timeout: Duration.days(7),
});

new CfnOutput(stack, "MachineArn", { value: machine.stateMachineArn });
new CfnOutput(stack, "WorkerName", { value: worker.lambdaFunction.functionName });

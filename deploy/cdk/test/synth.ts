// What the construct synthesises. tests/e2e runs this against the packed construct.

import { deepStrictEqual, match, ok, throws } from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import {
  App,
  Duration,
  Stack,
  aws_kms as kms,
  aws_lambda as lambda,
  aws_s3 as s3,
  aws_stepfunctions as sfn,
} from "aws-cdk-lib";
import { Template } from "aws-cdk-lib/assertions";
import { ActivityOptions, ActivityWorker, ActivityWorkerProps } from "sfn-activity-worker-cdk";

const ACTIVITY = "arn:aws:states:us-east-1:123456789012:activity:theirs";

function newWorker(props: Partial<ActivityWorkerProps> = {}): {
  app: App;
  stack: Stack;
  worker: ActivityWorker;
} {
  const app = new App();
  const stack = new Stack(app, "Workers");
  const code = lambda.Code.fromBucket(s3.Bucket.fromBucketName(stack, "Code", "code"), "worker.zip");
  return {
    app,
    stack,
    worker: new ActivityWorker(stack, "Worker", { code, ...props }),
  };
}

function newMachine(stack: Stack, first: sfn.IChainable, props: sfn.StateMachineProps = {}): sfn.StateMachine {
  return new sfn.StateMachine(stack, "Machine", {
    definitionBody: sfn.DefinitionBody.fromChainable(first),
    ...props,
  });
}

function resources(stack: Stack, type: string): Record<string, unknown>[] {
  return Object.values(Template.fromStack(stack).findResources(type));
}

/** Of the machine named Machine, with a name in place of each reference. */
function definitionIn(stack: Stack): {
  States: Record<string, Record<string, unknown>>;
} {
  const machines = Template.fromStack(stack).findResources("AWS::StepFunctions::StateMachine");
  const written = Object.entries(machines).find(([id]) => id.startsWith("Machine"))?.[1].Properties.DefinitionString;
  const parts: unknown[] = written["Fn::Join"]?.[1] ?? [written];
  return JSON.parse(parts.map((part) => (typeof part === "string" ? part : "reference")).join(""));
}

test("a machine in another stack wakes the worker, and is watched if it has a name", () => {
  for (const stateMachineName of ["orders", undefined]) {
    const { app, stack, worker } = newWorker();
    const other = new Stack(app, "Orders");
    worker.watch(
      newMachine(other, worker.addActivity("quote").task(other, "Quote"), {
        stateMachineName,
      }),
    );
    app.synth();
    ok(other.dependencies.includes(stack) && stack.dependencies.length === 0);
    const variables = JSON.stringify(resources(stack, "AWS::Lambda::Function"));
    deepStrictEqual(/WORKER_WATCH_ARNS.*stateMachine:orders/.test(variables), stateMachineName !== undefined);
    match(JSON.stringify(resources(stateMachineName ? stack : other, "AWS::Events::Rule")), /RUNNING/);
  }
});

test("a task fits a JSONata machine, and takes what the CDK's own takes", () => {
  const { stack, worker } = newWorker();
  const given = {
    arguments: { id: "{% $states.input.id %}" },
    assign: { seen: true },
    outputs: "{% $states.result %}",
  };
  const task = worker.addActivity("quote").task(stack, "Quote", { wakeUp: true, ...given });
  newMachine(stack, task, { queryLanguage: sfn.QueryLanguage.JSONATA });
  const { States } = definitionIn(stack);
  ok(!JSON.stringify(States).includes("ResultPath"));
  deepStrictEqual([States.Quote.Arguments, States.Quote.Assign, States.Quote.Output], Object.values(given));
  const keepsInput = "{% $states.input %}";
  deepStrictEqual(States["Quote wake-up"].Output, keepsInput);
  deepStrictEqual(States["Quote wake-up"].Catch, [{ ErrorEquals: ["States.ALL"], Next: "Quote", Output: keepsInput }]);
});

test("a task in a JSONPath machine takes parameters, and its wake-up keeps the input", () => {
  const { stack, worker } = newWorker();
  const parameters = { id: sfn.JsonPath.stringAt("$.id") };
  newMachine(stack, worker.addActivity("quote").task(stack, "Quote", { wakeUp: true, parameters }));
  const { States } = definitionIn(stack);
  deepStrictEqual([States.Quote.Parameters, States["Quote wake-up"].ResultPath], [{ "id.$": "$.id" }, null]);
});

test("a deferred task that is counted may delete its item, and has no heartbeat", () => {
  const { stack, worker } = newWorker();
  newMachine(stack, worker.addActivity("approve", { countDeferred: true }).task(stack, "Approve"));
  deepStrictEqual(definitionIn(stack).States.Approve.HeartbeatSeconds, undefined);
  match(JSON.stringify(resources(stack, "AWS::IAM::Policy")), /dynamodb:DeleteItem/);
  throws(
    () =>
      newWorker().worker.addActivity("a", {
        countDeferred: true,
        concurrency: 1001,
      }),
    /at most 1000/,
  );
});

test("the most activities fit, and what cannot work is refused", () => {
  const synthesise = (count: number, options: ActivityOptions): void => {
    const { app, stack, worker } = newWorker({ alarmActions: [] });
    const handler = lambda.Function.fromFunctionName(stack, "Handler", "theirs");
    for (let number = 0; number < count; number++) {
      worker.addActivity(`activity-${number}`, { handler, ...options });
    }
    app.synth();
  };
  synthesise(50, {});
  throws(() => synthesise(51, {}), /room for 50/);
  throws(() => synthesise(9, { concurrency: 78 }), /711 file descriptors/);
});

test("only a failed create takes the activity, the table and the bucket back", () => {
  const { stack, worker } = newWorker({ payloadRetention: Duration.days(1) });
  worker.addActivity("quote");
  for (const type of ["AWS::StepFunctions::Activity", "AWS::DynamoDB::Table", "AWS::S3::Bucket"]) {
    deepStrictEqual(resources(stack, type)[0].DeletionPolicy, "RetainExceptOnCreate");
  }
});

test("the alarms and the Retry are written out, for a comparison with SAM's", () => {
  const { stack, worker } = newWorker({ alarmActions: [] });
  const activity = sfn.Activity.fromActivityArn(stack, "Theirs", ACTIVITY);
  newMachine(stack, worker.addActivity("quote", { activity }).task(stack, "Quote", { retryAnyError: true }));
  const alarms = resources(stack, "AWS::CloudWatch::Alarm").map((alarm) => alarm.Properties);
  ok(alarms.length > 0);
  writeFileSync("synthesised.json", JSON.stringify({ alarms, definition: definitionIn(stack) }));
});

test("an activity's key reaches the worker and the release machine, and a machine's key the worker", () => {
  const machineKeys = [kms.Key.fromKeyArn(new Stack(), "Key", "arn:aws:kms:us-east-1:123456789012:key/machines")];
  const { stack, worker } = newWorker({ machineKeys });
  const encryptionConfiguration = new sfn.CustomerManagedEncryptionConfiguration(new kms.Key(stack, "Key"));
  worker.addActivity("quote", {
    activity: new sfn.Activity(stack, "Encrypted", { encryptionConfiguration }),
  });
  const policies = resources(stack, "AWS::IAM::Policy").map((policy) => JSON.stringify(policy));
  const [ofWorker, ofRelease] = ["GetActivityTask", "GenerateDataKey"].map((it) =>
    policies.find((p) => p.includes(it)),
  );
  match(`${ofWorker}`, /"kms:Decrypt","Condition":\{"Null".*key\/machines.*"kms:Decrypt".*states:activityArn/);
  match(`${ofRelease}`, /states:activityArn.*ReleaseRole/);
  ok(ofWorker !== ofRelease);
});

test("a table that is given stays the worker's", () => {
  const { stack, worker } = newWorker({
    environment: { WORKER_TABLE: "shared-with-others" },
  });
  worker.addActivity("quote");
  match(JSON.stringify(resources(stack, "AWS::Lambda::Function")), /"WORKER_TABLE":"shared-with-others"/);
});

test("the good settings are taken and the bad ones refused", () => {
  const inCamelCase = (settings: object): Record<string, unknown> =>
    Object.fromEntries(
      Object.entries(settings).map(([key, it]) => [key.replace(/_(.)/g, (_, c) => c.toUpperCase()), it]),
    );
  const durations = {
    taskSeconds: "taskTime",
    taskTimeoutSeconds: "taskTimeout",
    pollSeconds: "pollTime",
  };
  const cases = readFileSync("settings.jsonl", "utf8").trim().split("\n");
  for (const { why, good, activity, limits = {} } of cases.map((line) => JSON.parse(line))) {
    const synthesise = (): void => {
      const named = Object.entries(limits).map(([name, values]) => [name, inCamelCase(values as object)]);
      const { app, stack, worker } = newWorker({
        limits: Object.fromEntries(named),
      });
      const options = inCamelCase(activity);
      for (const [key, option] of Object.entries(durations).filter(([it]) => it in options)) {
        options[option] = Duration.millis((options[key] as number) * 1000);
      }
      options.handler = activity.function && lambda.Function.fromFunctionArn(stack, "Handler", activity.function);
      options.stateMachine &&= sfn.StateMachine.fromStateMachineArn(stack, "Job", activity.state_machine);
      worker.addActivity("quote", options);
      app.synth();
    };
    if (good) {
      synthesise();
    } else {
      // A TypeError would be a fault of this test.
      throws(synthesise, (error) => !(error instanceof TypeError), why);
    }
  }
});

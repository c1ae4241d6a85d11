import {
  Annotations,
  Aspects,
  Duration,
  Fn,
  RemovalPolicy,
  Stack,
  aws_cloudwatch as cloudwatch,
  aws_dynamodb as dynamodb,
  aws_ec2 as ec2,
  aws_events as events,
  aws_iam as iam,
  aws_kms as kms,
  aws_lambda as lambda,
  aws_logs as logs,
  aws_s3 as s3,
  aws_stepfunctions as sfn,
} from "aws-cdk-lib";
import { Construct } from "constructs";
import { WorkerActivity } from "./activity";
import { Alarms } from "./alarms";
import { problemsOf, requireUsable } from "./checks";
import { findUsers } from "./machines";
import { ActivityOptions, NamedLimit, limitsOf, settingsOf } from "./options";
import { Rules } from "./rules";

const MAX_WATCHED = 30;
const MAX_ENVIRONMENT_BYTES = 4096;
/** For the variables that are not lists, such as the table's name. */
const OTHER_VARIABLES_BYTES = 500;
/** What a reference to an activity, a machine or a function can become. */
const LONGEST_ARN = 135;
const REFERENCE = /\$\{Token\[[^\]]*\]\}/g;

export interface ActivityWorkerProps {
  /** The worker's code: `function-ARCHITECTURE.zip` from `scripts/dist`, or your own Rust worker. */
  readonly code: lambda.Code;
  /**
   * The CPU architecture that `code` was built for.
   * @default x86_64
   */
  readonly architecture?: lambda.Architecture;
  /**
   * Limits that several activities share, by name. To put an activity under one, set its `limit` to that name.
   * @default - none
   */
  readonly limits?: { [name: string]: NamedLimit };
  /**
   * What happens to the activities that the worker creates, its DynamoDB table and its S3 bucket when they are removed
   * from the stack.
   * @default RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE
   */
  readonly removalPolicy?: RemovalPolicy;
  /**
   * More state machines that use the activities. You need not list those in the worker's stack, or those with a state
   * from `task`, because the construct finds them. A task from any other can wait for up to an hour.
   * @default - none
   */
  readonly watch?: sfn.IStateMachine[];
  /**
   * Any customer managed KMS keys that encrypt the watched state machines, or an activity's `stateMachine`.
   * @default - none
   */
  readonly machineKeys?: kms.IKey[];
  /**
   * Set this to create an S3 bucket for task inputs and outputs larger than 256 KiB. Its objects expire after this
   * long.
   * @default - no bucket
   */
  readonly payloadRetention?: Duration;
  /**
   * How often EventBridge invokes the worker to look for tasks.
   * @default - every minute
   */
  readonly schedule?: events.Schedule;
  /**
   * The memory of the worker's Lambda function in MB.
   * @default 128
   */
  readonly memorySize?: number;
  /**
   * The timeout of the worker's Lambda function. Keep it 140 seconds above your longest task.
   * @default - 5 minutes
   */
  readonly timeout?: Duration;
  /**
   * More environment variables for the worker's function: a Rust handler's, or other `WORKER_*` settings.
   * @default - none
   */
  readonly environment?: { [name: string]: string };
  /**
   * The VPC to run the worker in.
   * @default - no VPC
   */
  readonly vpc?: ec2.IVpc;
  /**
   * Set this to create the CloudWatch alarms that docs/runbook.md explains. These actions run when an alarm fires and
   * when it clears.
   * @default - no alarms
   */
  readonly alarmActions?: cloudwatch.IAlarmAction[];
  /**
   * If alarms are on, one fires when a task has waited in the queue for longer than this.
   * @default - 5 minutes
   */
  readonly longestWait?: Duration;
  /**
   * If alarms are on, one fires when the worker has not been invoked for this long. Make it longer than the schedule's
   * interval plus the timeout.
   * @default - 20 minutes
   */
  readonly longestSilence?: Duration;
  /**
   * Whether to store the list of activities in the definition of a state machine that never runs, because Lambda allows
   * only 4 KB of environment variables.
   * @default - true if the list may not fit in the variables
   */
  readonly settingsInMachine?: boolean;
}

/**
 * A scheduled Lambda function that takes tasks from Step Functions activities and passes them to your handlers.
 * Permissions that you grant to this construct go to the function's role.
 */
export class ActivityWorker extends Construct implements iam.IGrantable {
  public readonly lambdaFunction: lambda.Function;
  public readonly grantPrincipal: iam.IPrincipal;
  public readonly table: dynamodb.Table;
  public readonly payloadBucket?: s3.Bucket;

  private readonly served: { name: string; activity: WorkerActivity; options: ActivityOptions; releaseArn?: string }[] =
    [];
  private readonly watched: sfn.IStateMachine[] = [];
  private readonly ownMachines = new Set<sfn.CfnStateMachine>();
  private readonly timeout: Duration;
  private readonly removalPolicy: RemovalPolicy;
  private readonly rules: Rules;
  private readonly alarms?: Alarms;

  public constructor(
    scope: Construct,
    id: string,
    private readonly props: ActivityWorkerProps,
  ) {
    super(scope, id);
    this.timeout = props.timeout ?? Duration.minutes(5);
    // Only a create that fails takes them back, since an activity's name would block the next try.
    this.removalPolicy = props.removalPolicy ?? RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE;
    const logGroup = new logs.LogGroup(this, "Logs", {
      retention: logs.RetentionDays.ONE_MONTH,
      removalPolicy: RemovalPolicy.DESTROY,
    });
    const role = new iam.Role(this, "Role", { assumedBy: new iam.ServicePrincipal("lambda.amazonaws.com") });
    if (props.vpc) {
      role.addManagedPolicy(iam.ManagedPolicy.fromAwsManagedPolicyName("service-role/AWSLambdaVPCAccessExecutionRole"));
    }
    this.grantPrincipal = role;
    this.lambdaFunction = new lambda.Function(this, "Function", {
      code: props.code,
      handler: "bootstrap",
      runtime: lambda.Runtime.PROVIDED_AL2023,
      architecture: props.architecture,
      memorySize: props.memorySize ?? 128,
      timeout: this.timeout,
      vpc: props.vpc,
      role,
      logGroup,
      loggingFormat: lambda.LoggingFormat.JSON,
      // The next scheduled invocation does the same work, so one that failed or was throttled is not retried.
      maxEventAge: Duration.minutes(1),
      retryAttempts: 0,
      environment: props.environment,
    });
    this.allow(["logs:CreateLogStream", "logs:PutLogEvents"], [logGroup.logGroupArn]);
    this.table = new dynamodb.Table(this, "Table", {
      partitionKey: { name: "id", type: dynamodb.AttributeType.STRING },
      billingMode: dynamodb.BillingMode.PAY_PER_REQUEST,
      removalPolicy: this.removalPolicy,
    });
    // A table that is given may hold a limit that other workers share.
    this.lambdaFunction.addEnvironment("WORKER_TABLE", props.environment?.WORKER_TABLE || this.table.tableName);
    this.allow(["dynamodb:GetItem", "dynamodb:UpdateItem"], [this.table.tableArn]);
    if (props.payloadRetention) {
      const lifecycleRules = [{ expiration: props.payloadRetention }];
      this.payloadBucket = new s3.Bucket(this, "Payloads", { lifecycleRules, removalPolicy: this.removalPolicy });
      this.lambdaFunction.addEnvironment("WORKER_PAYLOAD_BUCKET", `s3://${this.payloadBucket.bucketName}`);
      // Without ListBucket, S3 answers a missing object as it does a missing permission.
      this.allow(
        ["s3:GetObject", "s3:PutObject", "s3:ListBucket"],
        [this.payloadBucket.bucketArn, this.payloadBucket.arnForObjects("*")],
      );
    }
    if (props.machineKeys?.length) {
      const conditions = { Null: { "kms:EncryptionContext:aws:states:stateMachineArn": "false" } };
      const resourceArns = props.machineKeys.map((key) => key.keyArn);
      iam.Grant.addToPrincipal({ grantee: this, actions: ["kms:Decrypt"], resourceArns, conditions });
    }
    this.rules = new Rules(this.lambdaFunction);
    this.rules.tick(this, props.schedule ?? events.Schedule.rate(Duration.minutes(1)));
    if (props.alarmActions) {
      const namespace = props.environment?.WORKER_METRICS_NAMESPACE ?? "SfnActivityWorker";
      this.alarms = new Alarms(this, props.alarmActions, namespace);
      this.alarms.forFunction(this.lambdaFunction, props.longestSilence ?? Duration.minutes(20));
    }
    this.node.addValidation({ validate: () => problemsOf(this.served, props.limits ?? {}) });
    // By then every activity and machine exists, whatever order they were declared in.
    Aspects.of(this).add({ visit: (node) => void (node === this && this.finish()) });
  }

  /** Adds an activity for the worker to serve. Logs, the summary and commands such as `pause` use this name for it. */
  public addActivity(name: string, options: ActivityOptions = {}): WorkerActivity {
    requireUsable(name, options, { timeout: this.timeout, limits: this.props.limits ?? {} });
    const scope = new Construct(this, `Activity-${name}`);
    const activity = options.activity ?? new sfn.Activity(scope, "Activity");
    if (!options.activity) {
      activity.applyRemovalPolicy(this.removalPolicy);
    }
    const arn = activity.activityArn;
    const release = { Type: "Task", Comment: "sfn-activity-worker:release", Resource: arn, End: true };
    const definition = { StartAt: "Release", TimeoutSeconds: 15, States: { Release: release } };
    const releaseMachine = options.hasOtherWorkers ? undefined : this.addOwnMachine(scope, "Release", definition);
    const releaseArn = releaseMachine?.stateMachineArn;
    if (releaseArn) {
      this.allow(["states:StartExecution"], [releaseArn]);
    }
    const key = options.activityKey ?? keyOf(activity);
    if (key) {
      const conditions = { StringEquals: { "kms:EncryptionContext:aws:states:activityArn": arn } };
      const allow = (grantee: iam.IGrantable, actions: string[]): iam.Grant =>
        iam.Grant.addToPrincipal({ grantee, actions, resourceArns: [key.keyArn], conditions });
      allow(this, ["kms:Decrypt"]);
      if (releaseMachine) {
        allow(releaseMachine, ["kms:Decrypt", "kms:GenerateDataKey"]);
      }
    }
    this.allow(
      ["states:GetActivityTask", "states:SendTaskHeartbeat", "states:SendTaskSuccess", "states:SendTaskFailure"],
      [arn],
    );
    if (options.handler) {
      this.allow(["lambda:InvokeFunction", "lambda:GetFunctionConfiguration"], [options.handler.functionArn]);
    }
    if (options.stateMachine) {
      const machineArn = options.stateMachine.stateMachineArn;
      this.allow(["states:DescribeStateMachine", "states:StartExecution"], [machineArn]);
      this.allow(["states:DescribeExecution", "states:StopExecution"], [executionsOf(machineArn)]);
    }
    this.alarms?.forActivity(name, arn, this.props.longestWait ?? Duration.minutes(5));
    const served = new WorkerActivity(activity, options.breakerIgnore, options);
    this.served.push({ name, activity: served, options, releaseArn });
    return served;
  }

  /** Watches one more state machine. Use this instead of the `watch` property for one declared after the worker. */
  public watch(machine: sfn.IStateMachine): void {
    this.watched.push(machine);
  }

  private allow(actions: string[], resourceArns: string[]): void {
    iam.Grant.addToPrincipal({ grantee: this, actions, resourceArns });
  }

  private addOwnMachine(scope: Construct, id: string, definition: object): sfn.StateMachine {
    const machine = new sfn.StateMachine(scope, id, {
      definitionBody: sfn.DefinitionBody.fromString(Stack.of(this).toJsonString(definition)),
    });
    this.ownMachines.add(machine.node.defaultChild as sfn.CfnStateMachine);
    return machine;
  }

  private finish(): void {
    const activities = this.served.map(({ activity }) => activity.activity);
    this.rules.taskScheduled(
      this,
      activities.map((activity) => activity.activityArn),
    );
    const jobMachines = this.served.flatMap(({ options }) => options.stateMachine?.stateMachineArn ?? []);
    this.rules.jobEnded(this, [...new Set(jobMachines)]);
    if (this.served.some(({ options }) => options.stateMachine || options.countDeferred)) {
      this.allow(["dynamodb:DeleteItem"], [this.table.tableArn]);
    }
    const watched = this.addWakeUps(activities);
    const entries = this.served.map(({ name, activity, options, releaseArn }) => ({
      name,
      arn: activity.activity.activityArn,
      release_arn: releaseArn,
      ...settingsOf(options),
      breaker_failures: options.breakerFailures ?? "on",
    }));
    this.setLists({
      WORKER_ACTIVITIES: this.props.environment?.WORKER_ACTIVITIES === undefined ? entries : undefined,
      WORKER_LIMITS: this.props.limits && limitsOf(this.props.limits),
      WORKER_WATCH_ARNS: watched.length > 0 ? watched.join(",") : undefined,
    });
  }

  /** Returns the state machines that a scheduled invocation checks for executions. With none, it always polls. */
  private addWakeUps(activities: sfn.IActivity[]): string[] {
    const stacks = new Set(this.served.flatMap(({ activity }) => activity._stacksOfTasks));
    const listed = [...(this.props.watch ?? []), ...this.watched];
    const { arns, unnamed } = findUsers(Stack.of(this), activities, stacks, listed, this.ownMachines);
    // ListExecutions has no quota for more.
    if (arns.length + unnamed.length === 0 || arns.length > MAX_WATCHED) {
      return [];
    }
    this.rules.executionStarted(this, arns);
    for (const machine of unnamed) {
      this.rules.executionStarted(new Construct(machine, `Wakes${this.node.addr}`), [machine.ref]);
      const fix =
        "Give it a stateMachineName, so that the worker can read its Retry rules and need not poll while it is idle";
      Annotations.of(this).addInfo(
        `${machine.node.path} is in a stack that depends on the worker's, so the worker can't watch it. ${fix}`,
      );
    }
    if (unnamed.length > 0) {
      return [];
    }
    this.allow(["states:ListExecutions", "states:DescribeStateMachine"], arns);
    // An execution keeps the definition that it started with.
    this.allow(["states:DescribeStateMachineForExecution"], arns.map(executionsOf));
    this.rules.hourlyPoll(this);
    return arns;
  }

  /** These variables grow with the worker. If they may not fit its function, they go in a machine that never runs. */
  private setLists(lists: Record<string, unknown>): void {
    const given = this.props.environment ?? {};
    if (Object.entries(given).flat().join("").replace(REFERENCE, "").length > MAX_ENVIRONMENT_BYTES) {
      throw new Error(
        `the environment of ${this.node.path} exceeds Lambda's limit of 4 KB: store the longest values somewhere else`,
      );
    }
    const asText = (value: unknown): string => (typeof value === "string" ? value : JSON.stringify(value));
    const set = Object.entries(lists).filter(([, value]) => value !== undefined);
    const written = JSON.stringify([given, set.map(([name, value]) => [name, asText(value)])]);
    const mostBytes = written.replace(REFERENCE, "x".repeat(LONGEST_ARN)).length + OTHER_VARIABLES_BYTES;
    if (!(this.props.settingsInMachine ?? mostBytes > MAX_ENVIRONMENT_BYTES)) {
      for (const [name, value] of set) {
        this.lambdaFunction.addEnvironment(
          name,
          typeof value === "string" ? value : Stack.of(this).toJsonString(value),
        );
      }
      return;
    }
    const state = { Type: "Pass", Result: Object.fromEntries(set), End: true };
    const machine = this.addOwnMachine(this, "Settings", { StartAt: "Settings", States: { Settings: state } });
    this.allow(["states:DescribeStateMachine"], [machine.stateMachineArn]);
    this.lambdaFunction.addEnvironment("WORKER_SETTINGS_ARN", machine.stateMachineArn);
    // The worker reads that machine as it starts, and a change of any variable starts it again.
    this.lambdaFunction.addEnvironment("SETTINGS_REVISION", machine.stateMachineRevisionId);
  }
}

function executionsOf(machineArn: string): string {
  return `${Fn.join(":execution:", Fn.split(":stateMachine:", machineArn))}:*`;
}

function keyOf({ encryptionConfiguration }: sfn.IActivity): kms.IKey | undefined {
  return encryptionConfiguration instanceof sfn.CustomerManagedEncryptionConfiguration
    ? encryptionConfiguration.kmsKey
    : undefined;
}

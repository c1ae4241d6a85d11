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
  /** The worker: `function-ARCHITECTURE.zip` from `scripts/dist`, or your own Rust worker. */
  readonly code: lambda.Code;
  /** @default x86_64 */
  readonly architecture?: lambda.Architecture;
  /**
   * Limits that activities share, by name. An activity names one as its `limit`.
   * @default - none
   */
  readonly limits?: { [name: string]: NamedLimit };
  /**
   * What happens to new activities, the table and the bucket when they leave the stack.
   * @default RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE
   */
  readonly removalPolicy?: RemovalPolicy;
  /**
   * Further machines that use the activities. Those of this stack are found, and those with a state from `task`.
   * @default - none
   */
  readonly watch?: sfn.IStateMachine[];
  /**
   * The customer managed keys that encrypt the watched machines or the machines of jobs.
   * @default - none
   */
  readonly machineKeys?: kms.IKey[];
  /**
   * Adds an S3 bucket for inputs and outputs past 256 KiB, whose objects expire after this long.
   * @default - no bucket
   */
  readonly payloadRetention?: Duration;
  /** @default - every minute */
  readonly schedule?: events.Schedule;
  /** @default 128 */
  readonly memorySize?: number;
  /**
   * Keep it 140 seconds above the longest task.
   * @default - 5 minutes
   */
  readonly timeout?: Duration;
  /**
   * Further variables: for a Rust handler, or other `WORKER_*` settings.
   * @default - none
   */
  readonly environment?: { [name: string]: string };
  /** @default - no VPC */
  readonly vpc?: ec2.IVpc;
  /**
   * Adds the alarms that docs/runbook.md explains, with these actions.
   * @default - no alarms
   */
  readonly alarmActions?: cloudwatch.IAlarmAction[];
  /**
   * A task that waited longer than this for a worker raises an alarm.
   * @default - 5 minutes
   */
  readonly longestWait?: Duration;
  /**
   * No invocation for this long raises an alarm. Keep it above the schedule's period plus the timeout.
   * @default - 20 minutes
   */
  readonly longestSilence?: Duration;
  /**
   * Whether the list of activities lies in a state machine, and not in the function's 4 KB of variables.
   * @default - if it may not fit
   */
  readonly settingsInMachine?: boolean;
}

/** A scheduled Lambda function that drains Step Functions activities. Grants go to its role. */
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
      // The next tick does the same work, so a tick that failed or was throttled must not pile up.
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

  /** Serves one more activity. Logs, the summary and `pause` call it by this name. */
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

  /** Adds a machine to `watch`, for one that is declared after the worker. */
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
    }));
    this.setLists({
      WORKER_ACTIVITIES: this.props.environment?.WORKER_ACTIVITIES === undefined ? entries : undefined,
      WORKER_LIMITS: this.props.limits && limitsOf(this.props.limits),
      WORKER_WATCH_ARNS: watched.length > 0 ? watched.join(",") : undefined,
    });
  }

  /** Returns the machines that a tick asks about. With none, every tick polls. */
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
      const fix = "Give it a stateMachineName, so that the worker reads its Retry rules and an idle tick need not poll";
      Annotations.of(this).addInfo(`${machine.node.path} lies in a stack that depends on this one. ${fix}`);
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
      throw new Error(`the environment of ${this.node.path} passes Lambda's 4 KB: keep the longest values elsewhere`);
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

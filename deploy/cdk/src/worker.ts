import {
  Aspects,
  Duration,
  Fn,
  Lazy,
  RemovalPolicy,
  Stack,
  Token,
  aws_cloudwatch as cloudwatch,
  aws_dynamodb as dynamodb,
  aws_ec2 as ec2,
  aws_events as events,
  aws_events_targets as targets,
  aws_iam as iam,
  aws_lambda as lambda,
  aws_logs as logs,
  aws_s3 as s3,
  aws_stepfunctions as sfn,
} from "aws-cdk-lib";
import { Construct } from "constructs";
import { WorkerActivity } from "./activity";
import { ActivityOptions, NamedLimit, limitsOf, settingsOf } from "./options";

/** A rule's pattern holds 2,048 characters, which is room for ten of the longest ARNs. */
const ARNS_PER_RULE = 10;
const MAX_WATCHED = 30;

export interface ActivityWorkerProps {
  /** The worker: `function-ARCHITECTURE.zip` from `scripts/dist`, or your own Rust worker. */
  readonly code: lambda.Code;
  /** @default x86_64 */
  readonly architecture?: lambda.Architecture;
  /**
   * Adds a DynamoDB table, so that limits and pauses hold across overlapping invocations.
   * @default true
   */
  readonly sharedLimits?: boolean;
  /**
   * Limits that activities share, by name. An activity names one as its `limit`.
   * @default - none
   */
  readonly limits?: { [name: string]: NamedLimit };
  /**
   * What happens to new activities, the table and the bucket when they leave the stack.
   * @default RemovalPolicy.RETAIN
   */
  readonly removalPolicy?: RemovalPolicy;
  /**
   * Machines of other stacks that use the activities. Those of this stack are found.
   * @default - none
   */
  readonly watch?: sfn.IStateMachine[];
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
   * Adds alarms for failed invocations and for pauses, with these actions.
   * @default - no alarms
   */
  readonly alarmActions?: cloudwatch.IAlarmAction[];
}

/** A scheduled Lambda function that drains Step Functions activities. Grants go to its role. */
export class ActivityWorker extends Construct implements iam.IGrantable {
  public readonly lambdaFunction: lambda.Function;
  public readonly grantPrincipal: iam.IPrincipal;
  public readonly table?: dynamodb.Table;
  public readonly payloadBucket?: s3.Bucket;

  private readonly entries: Record<string, unknown>[] = [];
  private readonly activityArns: string[] = [];
  private readonly ownMachines = new Set<Construct>();
  private readonly timeout: Duration;

  public constructor(
    scope: Construct,
    id: string,
    private readonly props: ActivityWorkerProps,
  ) {
    super(scope, id);
    this.timeout = props.timeout ?? Duration.minutes(5);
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
      environment: {
        WORKER_ACTIVITIES: Lazy.string({ produce: () => Stack.of(this).toJsonString(this.entries) }),
        WORKER_ECHO: "false",
        ...props.environment,
      },
    });
    this.allow(["logs:CreateLogStream", "logs:PutLogEvents"], [logGroup.logGroupArn]);
    if (props.limits) {
      this.lambdaFunction.addEnvironment("WORKER_LIMITS", Stack.of(this).toJsonString(limitsOf(props.limits)));
    }
    if (props.sharedLimits ?? true) {
      this.table = new dynamodb.Table(this, "Table", {
        partitionKey: { name: "id", type: dynamodb.AttributeType.STRING },
        billingMode: dynamodb.BillingMode.PAY_PER_REQUEST,
        removalPolicy: props.removalPolicy,
      });
      this.lambdaFunction.addEnvironment("WORKER_TABLE", this.table.tableName);
      this.allow(["dynamodb:GetItem", "dynamodb:UpdateItem"], [this.table.tableArn]);
    }
    if (props.payloadRetention) {
      const lifecycleRules = [{ expiration: props.payloadRetention }];
      this.payloadBucket = new s3.Bucket(this, "Payloads", { lifecycleRules, removalPolicy: props.removalPolicy });
      this.lambdaFunction.addEnvironment("WORKER_PAYLOAD_BUCKET", `s3://${this.payloadBucket.bucketName}`);
      // Without ListBucket, S3 answers a missing object as it does a missing permission.
      this.allow(
        ["s3:GetObject", "s3:PutObject", "s3:ListBucket"],
        [this.payloadBucket.bucketArn, this.payloadBucket.arnForObjects("*")],
      );
    }
    this.addRule("Tick", { schedule: props.schedule ?? events.Schedule.rate(Duration.minutes(1)) });
    this.addAlarm("FailedInvocations", this.lambdaFunction.metricErrors());
    this.node.addValidation({ validate: () => (this.entries.length > 0 ? [] : ["call addActivity at least once"]) });
    // By then every machine of the stack exists, whatever order they were declared in.
    Aspects.of(this).add({ visit: (node) => void (node === this && this.addWakeUps()) });
  }

  /** Serves one more activity. Logs, the summary and `pause` call it by this name. */
  public addActivity(name: string, options: ActivityOptions = {}): WorkerActivity {
    const functionTimeout = options.handler instanceof lambda.Function ? options.handler.timeout : undefined;
    if (options.handler && options.taskTimeout) {
      throw new Error(`the handler of ${name} has a timeout of its own: leave out taskTimeout`);
    }
    this.requireTimeFor(name, options.taskTime ?? options.taskTimeout ?? functionTimeout ?? Duration.seconds(30));
    this.requireUsableLimits(name, options);
    if ((options.batchSize ?? 0) > (options.concurrency ?? 64)) {
      throw new Error(`concurrency counts tasks, so that of ${name} must be at least its batchSize`);
    }
    const scope = new Construct(this, `Activity-${name}`);
    const activity = options.activity ?? new sfn.Activity(scope, "Activity");
    if (!options.activity) {
      activity.applyRemovalPolicy(this.props.removalPolicy ?? RemovalPolicy.RETAIN);
    }
    const arn = activity.activityArn;
    const release = { Type: "Task", Comment: "sfn-activity-worker:release", Resource: arn, End: true };
    const definition = { StartAt: "Release", TimeoutSeconds: 15, States: { Release: release } };
    this.activityArns.push(arn);
    this.entries.push({
      name,
      arn,
      release_arn: options.hasOtherWorkers ? undefined : this.addOwnMachine(scope, "Release", definition),
      ...settingsOf(options),
    });
    this.allow(
      ["states:GetActivityTask", "states:SendTaskHeartbeat", "states:SendTaskSuccess", "states:SendTaskFailure"],
      [arn],
    );
    if (options.handler) {
      this.allow(["lambda:InvokeFunction", "lambda:GetFunctionConfiguration"], [options.handler.functionArn]);
    }
    const namespace = this.props.environment?.WORKER_METRICS_NAMESPACE ?? "SfnActivityWorker";
    const dimensionsMap = { Activity: Fn.select(6, Fn.split(":", arn)) };
    this.addAlarm(
      `Paused-${name}`,
      new cloudwatch.Metric({ namespace, metricName: "Paused", dimensionsMap, statistic: "Sum" }),
    );
    return new WorkerActivity(activity, options.breakerIgnore);
  }

  private requireUsableLimits(name: string, options: ActivityOptions): void {
    const shared = options.limit === undefined ? undefined : this.props.limits?.[options.limit];
    if (options.limit !== undefined && !(shared && options.requeue)) {
      throw new Error(`the limit of ${name} must be a name in the worker's limits, and needs requeue: true`);
    }
    if ((options.unitsPerMinute ?? shared?.unitsPerMinute) !== undefined && !options.unitsKey) {
      throw new Error(`${name} is under a limit on units: give it a unitsKey, like /usage/total_tokens`);
    }
  }

  private requireTimeFor(name: string, taskTime: Duration): void {
    if (
      !taskTime.isUnresolved() &&
      !this.timeout.isUnresolved() &&
      taskTime.toSeconds() + 71 >= this.timeout.toSeconds()
    ) {
      throw new Error(`one poll and a task of ${name} need ${taskTime.toSeconds() + 71} s: raise the worker's timeout`);
    }
  }

  private allow(actions: string[], resourceArns: string[]): void {
    iam.Grant.addToPrincipal({ grantee: this, actions, resourceArns });
  }

  private addOwnMachine(scope: Construct, id: string, definition: object): string {
    const machine = new sfn.StateMachine(scope, id, {
      definitionBody: sfn.DefinitionBody.fromString(Stack.of(this).toJsonString(definition)),
    });
    this.ownMachines.add(machine);
    this.allow(["states:StartExecution"], [machine.stateMachineArn]);
    return machine.stateMachineArn;
  }

  private addRule(id: string, rule: events.RuleProps, event?: events.RuleTargetInput): void {
    const target = new targets.LambdaFunction(this.lambdaFunction, {
      event,
      maxEventAge: Duration.minutes(1),
      retryAttempts: 0,
    });
    new events.Rule(this, id, { ...rule, targets: [target] });
  }

  private addAlarm(id: string, metric: cloudwatch.Metric): void {
    if (this.props.alarmActions) {
      // Lambda dates an error by its invocation's start, so the alarm looks back past the longest timeout.
      const window = {
        evaluationPeriods: 4,
        datapointsToAlarm: 1,
        treatMissingData: cloudwatch.TreatMissingData.NOT_BREACHING,
      };
      metric.createAlarm(this, id, { threshold: 1, ...window }).addAlarmAction(...this.props.alarmActions);
    }
  }

  /** The stack's machines whose definition names one of the activities. */
  private findMachines(): string[] {
    const stack = Stack.of(this);
    const asJson = (value: unknown): string => JSON.stringify(stack.resolve(value) ?? null);
    // A literal ARN stands inside a longer string, and a reference as an object of its own.
    const mentions = this.activityArns.map((arn) => (Token.isUnresolved(arn) ? asJson(arn) : arn));
    return stack.node
      .findAll()
      .filter((node): node is sfn.CfnStateMachine => node instanceof sfn.CfnStateMachine && Stack.of(node) === stack)
      .filter((machine) => !machine.node.scopes.some((scope) => this.ownMachines.has(scope)))
      .filter((machine) => {
        const definition = asJson([machine.definitionString, machine.definition, machine.definitionSubstitutions]);
        return mentions.some((mention) => definition.includes(mention));
      })
      .map((machine) => machine.ref);
  }

  private addWakeUps(): void {
    chunks(this.activityArns).forEach((activity, index) => {
      const eventPattern = { source: ["sfn-activity-worker"], detailType: ["Task Scheduled"], detail: { activity } };
      this.addRule(`TaskScheduled${index}`, { eventPattern });
    });
    const watched = [...this.findMachines(), ...(this.props.watch ?? []).map((machine) => machine.stateMachineArn)];
    // With more machines than ListExecutions has quota for, every tick polls.
    if (watched.length === 0 || watched.length > MAX_WATCHED) {
      return;
    }
    this.lambdaFunction.addEnvironment("WORKER_WATCH_ARNS", watched.join(","));
    this.allow(["states:ListExecutions"], watched);
    if (!this.table) {
      const gate = this.addOwnMachine(this, "Gate", { StartAt: "Taken", States: { Taken: { Type: "Succeed" } } });
      this.lambdaFunction.addEnvironment("WORKER_WAKE_GATE_ARN", gate);
    }
    // The whole event would carry the execution's input, which the worker has no use for.
    const detail = { stateMachineArn: events.EventField.fromPath("$.detail.stateMachineArn") };
    const event = events.RuleTargetInput.fromObject({ source: "aws.states", time: events.EventField.time, detail });
    chunks(watched).forEach((stateMachineArn, index) => {
      const started = {
        detailType: ["Step Functions Execution Status Change"],
        detail: { status: ["RUNNING"], stateMachineArn },
      };
      this.addRule(`Wake${index}`, { eventPattern: { source: ["aws.states"], ...started } }, event);
    });
    const alwaysPoll = events.RuleTargetInput.fromObject({ worker: { always_poll: true } });
    this.addRule("Sweep", { schedule: events.Schedule.rate(Duration.hours(1)) }, alwaysPoll);
  }
}

function chunks(arns: string[]): string[][] {
  const length = Math.ceil(arns.length / ARNS_PER_RULE);
  return Array.from({ length }, (_, index) => arns.slice(index * ARNS_PER_RULE, (index + 1) * ARNS_PER_RULE));
}

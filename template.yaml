AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: A scheduled Lambda function that runs a Step Functions activity and strands no task.

Metadata:
  AWS::CloudFormation::Interface:
    ParameterGroups:
      - Label: { default: Activity }
        Parameters: [ActivityArn, WatchArns, Sample, ActivityKmsKeyArn, MachineKmsKeyArns]
      - Label: { default: Handler }
        Parameters: [Function, Command, Runtime, Processes, TaskTimeoutSeconds, Echo, PassToken, HandlerPolicyArns, HandlerEnvironment]
      - Label: { default: Long jobs }
        Parameters: [StateMachine, CountDeferred]
      - Label: { default: Limits }
        Parameters: [Concurrency, TasksPerSecond, UnitsPerMinute, UnitsKey, Requeue, ThrottleErrors, BreakerFailures, BreakerIgnore]
      - Label: { default: Tenants }
        Parameters: [GroupKey, GroupConcurrency, GroupTasksPerSecond]
      - Label: { default: A named limit }
        Parameters: [NamedLimits, Limit, Weight]
      - Label: { default: Batches and large payloads }
        Parameters: [BatchSize, BatchSeconds, LargePayloads, PayloadRetentionDays]
      - Label: { default: Polling }
        Parameters: [Schedule, PollEveryTick, PollMode, TaskSeconds, HeartbeatSeconds, PollSeconds, MinPollers, MaxPollers]
      - Label: { default: The worker's function }
        Parameters: [MemorySize, Timeout, Architecture, SubnetIds, SecurityGroupIds, PermissionsBoundaryArn]
      - Label: { default: Logs and metrics }
        Parameters: [LogLevel, LogRetentionDays, LogKey, TraceKey, MetricsNamespace]
      - Label: { default: Alarms }
        Parameters: [Alarms, AlarmTopicArn, LongestWaitSeconds, LongestSilenceMinutes, Dashboard]

Parameters:
  ActivityArn:
    Type: String
    Default: ""
    AllowedPattern: '(|arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:activity:[^:, *?"\\]+)'
    ConstraintDescription: must be empty or one activity's ARN
    Description: An existing activity in this account and region. Empty creates one.
  ActivityKmsKeyArn:
    Type: String
    Default: ""
    AllowedPattern: "(|arn:[a-z-]+:kms:[a-z0-9-]+:[0-9]{12}:key/[a-zA-Z0-9-]+)"
    ConstraintDescription: must be empty or a key's ARN, not an alias
    Description: The customer managed key that encrypts the existing activity, if any.
  MachineKmsKeyArns:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: "(|arn:[a-z-]+:kms:[a-z0-9-]+:[0-9]{12}:key/[a-zA-Z0-9-]+)"
    ConstraintDescription: must be empty or keys' ARNs, with commas and no alias
    Description: The customer managed keys that encrypt the watched machines or StateMachine, if any.
  Schedule:
    Type: String
    Default: rate(1 minute)
    Description: When the function is invoked, as an EventBridge schedule expression.
  WatchArns:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: "(|arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:stateMachine:[^:, *?]+)"
    ConstraintDescription: must be empty or state machines' ARNs, with commas and no version or alias
    Description: >-
      Every state machine that uses the activity. The worker takes requeue and the breaker from their Retry rules.
      While none of them runs, a tick doesn't poll, so a task of an unlisted one can wait for an hour.
      Empty polls at every tick, which costs more when idle.
      At most 30, and 1,800 characters in all, which is what an EventBridge rule holds.
  Sample:
    Type: String
    Default: "true"
    AllowedValues: ["false", "true"]
    Description: Deploys the sample state machine.
  PollEveryTick:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Polls at every tick and turns waking off, which costs more when idle and less when always busy.
  PollMode:
    Type: String
    Default: auto
    AllowedValues: [auto, release, wait, hang-up]
    Description: >-
      How open polls end. auto is release for a new activity, and wait for an existing one, whose
      other workers may not know the release marker. hang-up can strand tasks.
  Concurrency:
    Type: Number
    Default: 64
    MinValue: 1
    MaxValue: 100000
    Description: Tasks in hand at once. With Function, a value over 688 fails every invocation.
  TasksPerSecond:
    Type: String
    Default: ""
    AllowedPattern: "(|0*([1-9][0-9]{0,4}([.][0-9]+)?|100000([.]0+)?|[.]0{0,3}[1-9][0-9]*))"
    ConstraintDescription: must be empty or a number from 0.0001 to 100000
    Description: Handler starts per second, from 0.0001 to 100000. Empty sets no limit.
  UnitsPerMinute:
    Type: String
    Default: ""
    AllowedPattern: "(|0*([1-9][0-9]*([.][0-9]+)?|[.]0?[1-9][0-9]*))"
    ConstraintDescription: must be empty or a number from 0.01, like 30000
    Description: Units, such as tokens, per minute. It needs UnitsKey. Empty sets no limit.
  UnitsKey:
    Type: String
    Default: ""
    AllowedPattern: "(|/.*)"
    ConstraintDescription: must be empty or a JSON pointer, like /usage/total_tokens
    Description: Where a task's output says how many units it has cost. Several pointers, with commas, are added up.
  NamedLimits:
    Type: String
    Default: ""
    Description: WORKER_LIMITS, a JSON object of limits that activities can share.
  Limit:
    Type: String
    Default: ""
    Description: The name in NamedLimits that the activity is under. It needs Requeue.
  Weight:
    Type: Number
    Default: 1
    MinValue: 1
    MaxValue: 1000000
    Description: The activity's part of that limit.
  GroupKey:
    Type: String
    Default: ""
    AllowedPattern: "(|/.*)"
    ConstraintDescription: must be empty or a JSON pointer, like /customer_id
    Description: >-
      Where an input names its group. Groups take turns, and each has its own pace, pause and breaker.
      It keeps no order within a group. Groups can pass each other only while Requeue is in force.
  GroupConcurrency:
    Type: String
    Default: ""
    AllowedPattern: "(|0*([1-9][0-9]{0,4}|100000))"
    ConstraintDescription: must be empty or a whole number from 1 to 100000
    Description: Tasks at once for each group. Empty sets no limit.
  GroupTasksPerSecond:
    Type: String
    Default: ""
    AllowedPattern: "(|0*([1-9][0-9]{0,4}([.][0-9]+)?|100000([.]0+)?|[.]0{0,3}[1-9][0-9]*))"
    ConstraintDescription: must be empty or a number from 0.0001 to 100000
    Description: Handler starts per second for each group. Empty sets no limit.
  Requeue:
    Type: String
    Default: auto
    AllowedValues: [auto, "false", "true"]
    Description: >-
      Whether a task that failed through no fault of its own fails as Worker.Requeued. auto is true once every
      state of the watched machines has the sample machine's Retry rule for that name.
  ThrottleErrors:
    Type: String
    Default: ""
    Description: Error names, with commas, that mean that the vendor throttles, beside those of common clients. off knows none of those.
  BreakerFailures:
    Type: String
    Default: ""
    AllowedPattern: "(|0*([0-9]{1,6}|1000000))"
    ConstraintDescription: must be empty or a whole number from 0 to 1000000
    Description: This many failures in a row pause the activity until a probe succeeds. 0 is off. Empty goes by the watched machines.
  BreakerIgnore:
    Type: String
    Default: ""
    Description: Error names, with commas, that the breaker doesn't count, beside those that a watched machine catches or gives no attempt.
  Function:
    Type: String
    Default: ""
    AllowedPattern: '[a-zA-Z0-9_:.$-]*'
    ConstraintDescription: must be empty or a function's name, NAME:ALIAS or ARN
    Description: A Lambda function in this account and region to invoke for each task, as a name, NAME:ALIAS or ARN.
  Command:
    Type: String
    Default: ""
    Description: A program in commands/bin to run for each task, with its arguments.
  Runtime:
    Type: String
    Default: ""
    Description: A Lambda runtime client in commands/bin to keep warm, with its arguments.
  StateMachine:
    Type: String
    Default: ""
    AllowedPattern: "(|arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:stateMachine:[^:, *?]+)"
    ConstraintDescription: must be empty or a state machine's ARN, with no version or alias
    Description: >-
      A Standard machine in this account and region to start for each task, which keeps its slot until that
      execution has ended. It needs a Concurrency of at most 1000.
  CountDeferred:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: A deferred task keeps its slot until it is answered. It needs the same as StateMachine.
  Processes:
    Type: String
    Default: ""
    AllowedPattern: "(|[1-9][0-9]*)"
    ConstraintDescription: must be empty or a whole number from 1
    Description: The most processes of Runtime. Empty is 1, since they share /tmp.
  TaskTimeoutSeconds:
    Type: String
    Default: ""
    AllowedPattern: "(|0*([1-9][0-9]*([.][0-9]+)?|[.]0?[1-9][0-9]*))"
    ConstraintDescription: must be empty or a number of seconds from 0.01
    Description: The most time that a task gets. Empty sets no limit. A Function has its own timeout instead.
  Echo:
    Type: String
    Default: auto
    AllowedValues: [auto, "false", "true"]
    Description: Whether the echo handler may answer tasks when there is no other. auto allows it only the sample machine's, on a new activity.
  PassToken:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Gives Function each task's token, so that it can defer the task. CloudTrail can log the token.
  HandlerPolicyArns:
    Type: CommaDelimitedList
    Default: ""
    Description: Managed policies for a command or a Rust handler, which run with the worker's role.
  HandlerEnvironment:
    Type: String
    Default: ""
    AllowedPattern: '(|\s*\{[\s\S]*\}\s*)'
    ConstraintDescription: must be empty or a JSON object
    Description: Variables for a command or a Rust handler, as a JSON object of strings.
  BatchSize:
    Type: Number
    Default: 0
    MinValue: 0
    MaxValue: 10000
    Description: The most tasks in one call of the handler. 0 is off. A size above Concurrency fails every invocation.
  BatchSeconds:
    Type: Number
    Default: 1
    MinValue: 0
    Description: How long a batch waits to fill. It adds to the time that Timeout must hold.
  LargePayloads:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Adds an S3 bucket for inputs and outputs past 256 KiB.
  PayloadRetentionDays:
    Type: Number
    Default: 30
    MinValue: 1
    Description: When that bucket's objects expire. Keep it above your longest execution.
  TaskSeconds:
    Type: Number
    Default: 30
    MinValue: 0.01
    MaxValue: 894
    Description: >-
      The time that every task is guaranteed. 30 stands for Function's timeout or TaskTimeoutSeconds, if either is set.
      Every invocation fails unless Timeout is above this plus 70, which CloudFormation can't check.
  HeartbeatSeconds:
    Type: String
    Default: ""
    AllowedPattern: "([0-9]*[.]?[0-9]+)?"
    ConstraintDescription: must be empty or a number of seconds
    Description: The time between a task's heartbeats. 0 sends none. Empty is 10, or less if a watched machine needs that.
  PollSeconds:
    Type: Number
    Default: 5
    MinValue: 0.01
    Description: How long without a task makes the worker idle.
  MinPollers:
    Type: Number
    Default: 1
    MinValue: 1
    MaxValue: 1000
    Description: The polls that are kept open.
  MaxPollers:
    Type: String
    Default: ""
    AllowedPattern: "(|0*([1-9][0-9]{0,2}|1000))"
    ConstraintDescription: must be empty or a whole number from 1 to 1000
    Description: The polls that a backlog may open. Empty is 16, or MinPollers if that is higher.
  MemorySize:
    Type: Number
    Default: 128
    MinValue: 128
    MaxValue: 10240
    Description: The function's memory in MB, which also sets its share of a CPU.
  Timeout:
    Type: Number
    Default: 300
    MinValue: 3
    MaxValue: 900
    Description: The function's timeout in seconds. Keep it above TaskSeconds + 140.
  Architecture:
    Type: String
    Default: x86_64
    AllowedValues: [x86_64, arm64]
    Description: Give the same value to sam build and to sam deploy.
  SubnetIds:
    Type: CommaDelimitedList
    Default: ""
    Description: Puts the worker in a VPC. The subnets need a route to Step Functions and DynamoDB, and to Lambda for a Function.
  SecurityGroupIds:
    Type: CommaDelimitedList
    Default: ""
    Description: The worker's security groups in that VPC.
  PermissionsBoundaryArn:
    Type: String
    Default: ""
    Description: A permissions boundary for every role in the stack.
  LogLevel:
    Type: String
    Default: INFO
    AllowedValues: [TRACE, DEBUG, INFO, WARN, ERROR, FATAL]
    Description: The least severe log lines that are kept.
  LogRetentionDays:
    Type: Number
    Default: 30
    Description: How long logs are kept. CloudWatch takes only certain values, such as 7, 30, 90 and 365.
  LogKey:
    Type: String
    Default: ""
    AllowedPattern: "(|/.*)"
    Description: A JSON pointer, like /idempotency_key, to the one value of an input that its log lines carry.
  TraceKey:
    Type: String
    Default: ""
    AllowedPattern: "(|/.*)"
    Description: A JSON pointer to a traceparent or X-Ray header in an input.
  MetricsNamespace:
    Type: String
    Default: SfnActivityWorker
    AllowedPattern: "(?!AWS/)[a-zA-Z0-9._/#:-]{1,255}"
    ConstraintDescription: must be off, or letters, digits and ._/#:- that don't start with AWS/
    Description: The CloudWatch namespace of the worker's metrics. off writes none.
  Alarms:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Adds the alarms that docs/runbook.md explains.
  AlarmTopicArn:
    Type: String
    Default: ""
    AllowedPattern: "(|arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[a-zA-Z0-9_-]+)"
    ConstraintDescription: must be empty or an SNS topic's ARN
    Description: A topic that hears of each alarm and its end. Setting it turns the alarms on.
  LongestWaitSeconds:
    Type: Number
    Default: 300
    # A release marker waits for 15 s at most.
    MinValue: 20
    Description: A task that waited longer than this for a worker raises an alarm.
  LongestSilenceMinutes:
    Type: Number
    Default: 20
    MinValue: 2
    MaxValue: 1440
    Description: No invocation for this long raises an alarm. Keep it above the schedule's period plus the timeout.
  Dashboard:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Adds a CloudWatch dashboard.

Rules:
  KeyNeedsActivity:
    RuleCondition: !Equals [!Ref ActivityArn, ""]
    Assertions:
      - Assert: !Equals [!Ref ActivityKmsKeyArn, ""]
        AssertDescription: ActivityKmsKeyArn is the key of an existing activity, so set ActivityArn too.
  OneHandler:
    Assertions:
      - Assert: !Or [!Equals [!Ref Function, ""], !Equals [!Ref Command, ""]]
        AssertDescription: An activity has one handler, so set Function or Command and not both.
      - Assert: !Or [!Equals [!Ref Runtime, ""], !And [!Equals [!Ref Function, ""], !Equals [!Ref Command, ""]]]
        AssertDescription: An activity has one handler, so set Runtime without Function and Command.
      - Assert: !Or [!Equals [!Ref Function, ""], !Equals [!Ref TaskTimeoutSeconds, ""]]
        AssertDescription: A function has a timeout of its own, so set Function without TaskTimeoutSeconds.
  LimitsHaveWhatTheyNeed:
    Assertions:
      - Assert: !Or [!Equals [!Ref UnitsPerMinute, ""], !Not [!Equals [!Ref UnitsKey, ""]]]
        AssertDescription: A limit on units needs UnitsKey, like /usage/total_tokens.
      - Assert: !Or [!Equals [!Ref Limit, ""], !And [!Not [!Equals [!Ref NamedLimits, ""]], !Equals [!Ref Requeue, "true"]]]
        AssertDescription: Limit is a name in NamedLimits, and needs Requeue.
      - Assert: !Or [!Equals [!Ref NamedLimits, ""], !Not [!Equals [!Ref Limit, ""]]]
        AssertDescription: A named limit that the activity is not under limits nothing, so set Limit to its name.
  GroupsHaveWhatTheyNeed:
    Assertions:
      - Assert: !Or [!Not [!Equals [!Ref GroupKey, ""]], !And [!Equals [!Ref GroupConcurrency, ""], !Equals [!Ref GroupTasksPerSecond, ""]]]
        AssertDescription: A limit for each group needs GroupKey, like /customer_id.
  BatchHasNoToken:
    Assertions:
      - Assert: !Or [!Equals [!Ref BatchSize, "0"], !Equals [!Ref PassToken, "false"]]
        AssertDescription: A batch has no single token, so set BatchSize or PassToken and not both.
  MachineIsTheOnlyHandler:
    RuleCondition: !Not [!Equals [!Ref StateMachine, ""]]
    Assertions:
      - Assert: !And [!Equals [!Ref Function, ""], !Equals [!Ref Command, ""], !Equals [!Ref Runtime, ""]]
        AssertDescription: An activity has one handler, so set StateMachine without Function, Command and Runtime.
      - Assert: !And [!Equals [!Ref BatchSize, "0"], !Equals [!Ref TaskTimeoutSeconds, ""], !Equals [!Ref UnitsKey, ""]]
        AssertDescription: Each task starts a job of its own, so set StateMachine without BatchSize, TaskTimeoutSeconds and UnitsKey.
  # A rule can't compare numbers, so it lists the timeouts that are too short for any task.
  TimeForOnePoll:
    RuleCondition: !Not [!Equals [!Ref PollMode, hang-up]]
    Assertions:
      - AssertDescription: One poll and its task need TaskSeconds + 70 seconds, so raise Timeout.
        Assert: !Not
          - Fn::Contains:
              - ["3", "4", "5", "6", "7", "8", "9", "10", "11", "12", "13", "14", "15", "16", "17", "18", "19",
                 "20", "21", "22", "23", "24", "25", "26", "27", "28", "29", "30", "31", "32", "33", "34", "35",
                 "36", "37", "38", "39", "40", "41", "42", "43", "44", "45", "46", "47", "48", "49", "50", "51",
                 "52", "53", "54", "55", "56", "57", "58", "59", "60", "61", "62", "63", "64", "65", "66", "67",
                 "68", "69", "70", "71"]
              - !Ref Timeout

Conditions:
  CreatesActivity: !Equals [!Ref ActivityArn, ""]
  HasKey: !Not [!Equals [!Ref ActivityKmsKeyArn, ""]]
  AutoMode: !Equals [!Ref PollMode, auto]
  Releases: !Or
    - !Equals [!Ref PollMode, release]
    - !And [!Condition AutoMode, !Condition CreatesActivity]
  HasWatchArns: !Not [!Equals [!Join ["", !Ref WatchArns], ""]]
  Watches: !And [!Equals [!Ref PollEveryTick, "false"], !Condition HasWatchArns]
  PollsThoughWatching: !And [!Equals [!Ref PollEveryTick, "true"], !Condition HasWatchArns]
  AutoRequeue: !Equals [!Ref Requeue, auto]
  HasMachineKeys: !Not [!Equals [!Join ["", !Ref MachineKmsKeyArns], ""]]
  Wakes: !And
    - !Equals [!Ref PollEveryTick, "false"]
    - !Or [!Condition HasWatchArns, !And [!Condition CreatesActivity, !Condition HasSample]]
  HasSample: !Equals [!Ref Sample, "true"]
  HasJobMachine: !Not [!Equals [!Ref StateMachine, ""]]
  HasJobs: !Or [!Condition HasJobMachine, !Equals [!Ref CountDeferred, "true"]]
  HasJobSample: !And [!Condition HasSample, !Condition HasJobs]
  HasTaskSample: !And [!Condition HasSample, !Not [!Condition HasJobs]]
  HasBucket: !Equals [!Ref LargePayloads, "true"]
  HasTopic: !Not [!Equals [!Ref AlarmTopicArn, ""]]
  HasAlarms: !Or [!Equals [!Ref Alarms, "true"], !Condition HasTopic]
  HasMonitoring: !Or [!Condition HasAlarms, !Equals [!Ref Dashboard, "true"]]
  HasFunction: !Not [!Equals [!Ref Function, ""]]
  HasTimeout: !Or [!Condition HasFunction, !Not [!Equals [!Ref TaskTimeoutSeconds, ""]]]
  TaskTimeFollowsTimeout: !And [!Condition HasTimeout, !Equals [!Ref TaskSeconds, "30"]]
  AutoEcho: !Equals [!Ref Echo, auto]
  EchoesSample: !And [!Condition CreatesActivity, !Condition HasTaskSample]
  HasPolicies: !Not [!Equals [!Join ["", !Ref HandlerPolicyArns], ""]]
  InVpc: !Not [!Equals [!Join ["", !Ref SubnetIds], ""]]
  HasBoundary: !Not [!Equals [!Ref PermissionsBoundaryArn, ""]]
  HasCommand: !Not [!And [!Equals [!Ref Command, ""], !Equals [!Ref Runtime, ""]]]

Resources:
  # No update may delete these three, and what they hold with them.
  # Only a create that fails takes them back, since the activity's name would block the next try.
  Activity:
    Type: AWS::StepFunctions::Activity
    Condition: CreatesActivity
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Name: !Ref AWS::StackName

  Table:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{ AttributeName: id, AttributeType: S }]
      KeySchema: [{ AttributeName: id, KeyType: HASH }]

  Payloads:
    Type: AWS::S3::Bucket
    Condition: HasBucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      LifecycleConfiguration:
        Rules: [{ Status: Enabled, ExpirationInDays: !Ref PayloadRetentionDays }]

  Worker:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties:
        Binary: sfn-activity-worker
    Properties:
      CodeUri: .
      Handler: bootstrap
      Runtime: provided.al2023
      Architectures: [!Ref Architecture]
      MemorySize: !Ref MemorySize
      Timeout: !Ref Timeout
      Role: !GetAtt WorkerRole.Arn
      Layers: !If [HasCommand, [!Ref Commands], !Ref AWS::NoValue]
      VpcConfig: !If [InVpc, { SubnetIds: !Ref SubnetIds, SecurityGroupIds: !Ref SecurityGroupIds }, !Ref AWS::NoValue]
      LoggingConfig:
        LogGroup: !Ref Logs
        LogFormat: JSON
        ApplicationLogLevel: !Ref LogLevel
      Environment:
        Variables:
          WORKER_ACTIVITY_ARN: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
          WORKER_RELEASE_ARN: !If [Releases, !Ref ReleaseMachine, ""]
          WORKER_POLL_MODE: !If [AutoMode, "", !Ref PollMode]
          WORKER_POLL_SECONDS: !Ref PollSeconds
          WORKER_MIN_POLLERS: !Ref MinPollers
          WORKER_MAX_POLLERS: !Ref MaxPollers
          WORKER_HEARTBEAT_SECONDS: !Ref HeartbeatSeconds
          WORKER_CONCURRENCY: !Ref Concurrency
          WORKER_TASK_SECONDS: !If [TaskTimeFollowsTimeout, "", !Ref TaskSeconds]
          WORKER_TASK_TIMEOUT_SECONDS: !Ref TaskTimeoutSeconds
          WORKER_TASKS_PER_SECOND: !Ref TasksPerSecond
          WORKER_UNITS_PER_MINUTE: !Ref UnitsPerMinute
          WORKER_UNITS_KEY: !Ref UnitsKey
          WORKER_LIMITS: !Ref NamedLimits
          WORKER_LIMIT: !Ref Limit
          WORKER_WEIGHT: !Ref Weight
          WORKER_GROUP_KEY: !Ref GroupKey
          WORKER_GROUP_CONCURRENCY: !Ref GroupConcurrency
          WORKER_GROUP_TASKS_PER_SECOND: !Ref GroupTasksPerSecond
          WORKER_TABLE: !Ref Table
          WORKER_REQUEUE: !If [AutoRequeue, "", !Ref Requeue]
          WORKER_THROTTLE_ERRORS: !Ref ThrottleErrors
          WORKER_BREAKER_FAILURES: !Ref BreakerFailures
          WORKER_BREAKER_IGNORE: !Ref BreakerIgnore
          WORKER_FUNCTION: !Ref Function
          WORKER_COMMAND: !Ref Command
          WORKER_RUNTIME: !Ref Runtime
          WORKER_STATE_MACHINE: !Ref StateMachine
          WORKER_COUNT_DEFERRED: !Ref CountDeferred
          WORKER_PROCESSES: !Ref Processes
          WORKER_ECHO: !If [AutoEcho, !If [EchoesSample, !Ref SampleMachine, "false"], !Ref Echo]
          WORKER_BATCH_SIZE: !Ref BatchSize
          WORKER_BATCH_SECONDS: !Ref BatchSeconds
          WORKER_PAYLOAD_BUCKET: !If [HasBucket, !Sub "s3://${Payloads}", ""]
          WORKER_LOG_KEY: !Ref LogKey
          WORKER_TRACE_KEY: !Ref TraceKey
          WORKER_PASS_TOKEN: !Ref PassToken
          WORKER_ENVIRONMENT: !Ref HandlerEnvironment
          WORKER_WATCH_ARNS: !If [HasWatchArns, !Join [",", !Ref WatchArns], ""]
          WORKER_METRICS_NAMESPACE: !Ref MetricsNamespace
      # The next tick does the same work, so a tick that failed or was throttled must not pile up.
      EventInvokeConfig:
        MaximumEventAgeInSeconds: 60
        MaximumRetryAttempts: 0
      Events:
        Tick:
          Type: Schedule
          Properties:
            Schedule: !Ref Schedule
            Input: !If [PollsThoughWatching, '{"worker": {"always_poll": true}}', !Ref AWS::NoValue]
            RetryPolicy:
              MaximumEventAgeInSeconds: 60
              MaximumRetryAttempts: 0

  Wake:
    Type: AWS::Events::Rule
    Condition: Wakes
    Properties:
      Description: Wakes the worker when an execution of a watched machine starts, or else of the sample.
      EventPattern:
        source: [aws.states]
        detail-type: [Step Functions Execution Status Change]
        detail:
          status: [RUNNING]
          stateMachineArn: !If [HasWatchArns, !Ref WatchArns, [!If [HasJobs, !Ref JobSampleMachine, !Ref SampleMachine]]]
      Targets:
        - Id: Worker
          Arn: !GetAtt Worker.Arn
          # The whole event would carry the execution's input, which the worker has no use for.
          InputTransformer:
            InputPathsMap: { machine: $.detail.stateMachineArn }
            InputTemplate: '{"source": "aws.states", "detail": {"stateMachineArn": "<machine>"}}'
          RetryPolicy: { MaximumEventAgeInSeconds: 60, MaximumRetryAttempts: 0 }

  WakePermission:
    Type: AWS::Lambda::Permission
    Condition: Wakes
    Properties:
      FunctionName: !Ref Worker
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt Wake.Arn

  JobEnded:
    Type: AWS::Events::Rule
    Condition: HasJobMachine
    Properties:
      Description: Wakes the worker when a job has ended.
      EventPattern:
        source: [aws.states]
        detail-type: [Step Functions Execution Status Change]
        detail:
          status: [SUCCEEDED, FAILED, TIMED_OUT, ABORTED]
          stateMachineArn: [!Ref StateMachine]
      Targets:
        - Id: Worker
          Arn: !GetAtt Worker.Arn
          InputTransformer:
            InputPathsMap: { machine: $.detail.stateMachineArn, name: $.detail.name }
            InputTemplate: '{"source": "aws.states", "detail": {"stateMachineArn": "<machine>", "name": "<name>"}}'
          RetryPolicy: { MaximumEventAgeInSeconds: 60, MaximumRetryAttempts: 0 }

  JobEndedPermission:
    Type: AWS::Lambda::Permission
    Condition: HasJobMachine
    Properties:
      FunctionName: !Ref Worker
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt JobEnded.Arn

  TaskScheduled:
    Type: AWS::Events::Rule
    Properties:
      Description: Wakes the worker when a state machine says that it is about to schedule a task.
      EventPattern:
        source: [sfn-activity-worker]
        detail-type: [Task Scheduled]
        detail:
          activity: [!If [CreatesActivity, !Ref Activity, !Ref ActivityArn]]
      Targets:
        - Id: Worker
          Arn: !GetAtt Worker.Arn
          RetryPolicy: { MaximumEventAgeInSeconds: 60, MaximumRetryAttempts: 0 }

  TaskScheduledPermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !Ref Worker
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt TaskScheduled.Arn

  Sweep:
    Type: AWS::Events::Rule
    Condition: Watches
    Properties:
      Description: Polls once an hour, for the machines that nobody listed.
      ScheduleExpression: rate(1 hour)
      Targets:
        - Id: Worker
          Arn: !GetAtt Worker.Arn
          Input: '{"worker": {"always_poll": true}}'
          RetryPolicy: { MaximumEventAgeInSeconds: 60, MaximumRetryAttempts: 0 }

  SweepPermission:
    Type: AWS::Lambda::Permission
    Condition: Watches
    Properties:
      FunctionName: !Ref Worker
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt Sweep.Arn

  # The Rust build packs only the binary. A layer's bin folder is on the function's PATH.
  Commands:
    Type: AWS::Serverless::LayerVersion
    Condition: HasCommand
    Metadata:
      BuildMethod: makefile
      BuildArchitecture: x86_64
    Properties:
      ContentUri: commands
      RetentionPolicy: Delete

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: !Ref LogRetentionDays

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: lambda.amazonaws.com }
            Action: sts:AssumeRole
      ManagedPolicyArns: !If [HasPolicies, !Ref HandlerPolicyArns, !Ref AWS::NoValue]
      Policies:
        - PolicyName: worker
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt Logs.Arn
              - Effect: Allow
                Action:
                  - states:GetActivityTask
                  - states:SendTaskHeartbeat
                  - states:SendTaskSuccess
                  - states:SendTaskFailure
                Resource: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
              - !If
                - Releases
                - Effect: Allow
                  Action: states:StartExecution
                  Resource: !Ref ReleaseMachine
                - !Ref AWS::NoValue
              - !If
                - HasWatchArns
                - Effect: Allow
                  Action: [states:ListExecutions, states:DescribeStateMachine]
                  Resource: !Ref WatchArns
                - !Ref AWS::NoValue
              # Each machine's executions, which keep the definitions that they started with.
              - !If
                - HasWatchArns
                - Effect: Allow
                  Action: states:DescribeStateMachineForExecution
                  Resource: !Split
                    - ","
                    - !Join [":execution:", !Split [":stateMachine:", !Sub ["${Arns}:*", { Arns: !Join [":*,", !Ref WatchArns] }]]]
                - !Ref AWS::NoValue
              - !If
                - HasMachineKeys
                - Effect: Allow
                  Action: kms:Decrypt
                  Resource: !Ref MachineKmsKeyArns
                  Condition:
                    "Null": { "kms:EncryptionContext:aws:states:stateMachineArn": "false" }
                - !Ref AWS::NoValue
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:UpdateItem, !If [HasJobs, dynamodb:DeleteItem, !Ref AWS::NoValue]]
                Resource: !GetAtt Table.Arn
              - !If
                - HasJobMachine
                - Effect: Allow
                  Action: [states:DescribeStateMachine, states:StartExecution]
                  Resource: !Ref StateMachine
                - !Ref AWS::NoValue
              - !If
                - HasJobMachine
                - Effect: Allow
                  Action: [states:DescribeExecution, states:StopExecution]
                  Resource: !Join [":execution:", !Split [":stateMachine:", !Sub "${StateMachine}:*"]]
                - !Ref AWS::NoValue
              - !If
                - HasFunction
                - Effect: Allow
                  Action: [lambda:InvokeFunction, lambda:GetFunctionConfiguration]
                  Resource: !Sub
                    - arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${Name}
                    # This is the name with any alias, whether Function is that or an ARN.
                    - Name: !Select [1, !Split [":function:", !Sub "${Function}:function:${Function}"]]
                - !Ref AWS::NoValue
              # Without ListBucket, S3 answers a missing object as it does a missing permission.
              - !If
                - HasBucket
                - Effect: Allow
                  Action: [s3:GetObject, s3:PutObject, s3:ListBucket]
                  Resource: [!GetAtt Payloads.Arn, !Sub "${Payloads.Arn}/*"]
                - !Ref AWS::NoValue
              # Lambda makes the function's network interfaces with its role, and asks for these on every resource.
              - !If
                - InVpc
                - Effect: Allow
                  Action:
                    - ec2:CreateNetworkInterface
                    - ec2:DeleteNetworkInterface
                    - ec2:DescribeNetworkInterfaces
                    - ec2:DescribeSubnets
                    - ec2:AssignPrivateIpAddresses
                    - ec2:UnassignPrivateIpAddresses
                  Resource: "*"
                - !Ref AWS::NoValue
              - !If
                - HasKey
                - Effect: Allow
                  Action: kms:Decrypt
                  Resource: !Ref ActivityKmsKeyArn
                  Condition:
                    StringEquals:
                      kms:EncryptionContext:aws:states:activityArn: !Ref ActivityArn
                - !Ref AWS::NoValue

  ReleaseMachine:
    Type: AWS::Serverless::StateMachine
    Properties:
      DefinitionUri: statemachines/release.asl.json
      DefinitionSubstitutions:
        ActivityArn: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
      Role: !GetAtt ReleaseMachineRole.Arn

  # Scheduling an activity task takes no permission, unless the activity is encrypted.
  ReleaseMachineRole:
    Type: AWS::IAM::Role
    Properties:
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: states.amazonaws.com }
            Action: sts:AssumeRole
            Condition:
              StringEquals: { aws:SourceAccount: !Ref AWS::AccountId }
      ManagedPolicyArns: !If [HasKey, [!Ref MachineKeyPolicy], !Ref AWS::NoValue]

  SampleMachine:
    Type: AWS::Serverless::StateMachine
    Condition: HasTaskSample
    Properties:
      DefinitionUri: statemachines/sample.asl.json
      DefinitionSubstitutions:
        ActivityArn: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
      Role: !GetAtt SampleMachineRole.Arn

  # A job's heartbeats come a tick apart, which the other sample would take for a crash.
  JobSampleMachine:
    Type: AWS::Serverless::StateMachine
    Condition: HasJobSample
    Properties:
      DefinitionUri: statemachines/job.asl.json
      DefinitionSubstitutions:
        ActivityArn: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
      Role: !GetAtt SampleMachineRole.Arn

  SampleMachineRole:
    Type: AWS::IAM::Role
    Condition: HasSample
    Properties:
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: states.amazonaws.com }
            Action: sts:AssumeRole
            Condition:
              StringEquals: { aws:SourceAccount: !Ref AWS::AccountId }
      ManagedPolicyArns: !If [HasKey, [!Ref MachineKeyPolicy], !Ref AWS::NoValue]

  MachineKeyPolicy:
    Type: AWS::IAM::ManagedPolicy
    Condition: HasKey
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [kms:Decrypt, kms:GenerateDataKey]
            Resource: !Ref ActivityKmsKeyArn
            Condition:
              StringEquals:
                kms:EncryptionContext:aws:states:activityArn: !Ref ActivityArn

  Monitoring:
    Type: AWS::CloudFormation::Stack
    Condition: HasMonitoring
    Properties:
      TemplateURL: deploy/sam/monitoring.yaml
      Parameters:
        Worker: !Ref Worker
        ActivityArn: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
        ActivityName: !If [CreatesActivity, !Ref AWS::StackName, !Select [6, !Split [":", !Sub "${ActivityArn}::::::"]]]
        MetricsNamespace: !Ref MetricsNamespace
        Alarms: !If [HasAlarms, "true", "false"]
        AlarmTopicArn: !Ref AlarmTopicArn
        LongestWaitSeconds: !Ref LongestWaitSeconds
        LongestSilenceMinutes: !Ref LongestSilenceMinutes
        Dashboard: !Ref Dashboard

Outputs:
  ActivityArn:
    Description: The Resource for a Task state that this worker is to run. If you set WatchArns, list that state's machine there.
    Value: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
  SampleMachineArn:
    Condition: HasSample
    Description: Start an execution of this machine to try the worker.
    Value: !If [HasJobs, !Ref JobSampleMachine, !Ref SampleMachine]
  ReleaseMachineArn:
    Description: WORKER_RELEASE_ARN for other workers of this activity.
    Value: !Ref ReleaseMachine
  FunctionName:
    Description: The worker's function.
    Value: !Ref Worker
  RoleName:
    Description: The worker's role, for attaching further policies.
    Value: !Ref WorkerRole
  TableName:
    Description: WORKER_TABLE for other workers of this activity.
    Value: !Ref Table
  PayloadBucket:
    Condition: HasBucket
    Description: Where to put an input past 256 KiB.
    Value: !Ref Payloads
  LogGroupName:
    Description: Where the worker logs.
    Value: !Ref Logs

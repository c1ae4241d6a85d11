AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: A scheduled Lambda function that runs a Step Functions activity and strands no task.

Parameters:
  ActivityArn:
    Type: String
    Default: ""
    AllowedPattern: '|arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:activity:[^:, *?"\\]+'
    ConstraintDescription: must be empty or one activity's ARN
    Description: An existing activity in this account and region. Empty creates one.
  ActivityKmsKeyArn:
    Type: String
    Default: ""
    AllowedPattern: "|arn:[a-z-]+:kms:[a-z0-9-]+:[0-9]{12}:key/[a-zA-Z0-9-]+"
    ConstraintDescription: must be empty or a key's ARN, not an alias
    Description: The customer managed key that encrypts the existing activity, if any.
  Schedule:
    Type: String
    Default: rate(1 minute)
    Description: When the function is invoked, as an EventBridge schedule expression.
  WatchArns:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: "|arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:stateMachine:[^:, *?]+"
    ConstraintDescription: must be empty or state machines' ARNs, with commas and no version or alias
    Description: >-
      Every state machine that uses the activity. A task of an unlisted one can wait for an hour.
      Empty watches the sample machine if the activity is new, and otherwise polls at every tick.
  PollEveryTick:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Turns watching and waking off, which costs more when idle and less when always busy.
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
    Description: Tasks in hand at once, in one invocation.
  TasksPerSecond:
    Type: String
    Default: ""
    AllowedPattern: "|[0-9]*[.]?[0-9]+"
    ConstraintDescription: must be empty or a number, like 10 or 0.5
    Description: Handler starts per second, in one invocation. Empty sets no limit.
  Command:
    Type: String
    Default: ""
    Description: A program in commands/bin to run for each task, with its arguments. Empty keeps the built-in handler.
  TaskSeconds:
    Type: Number
    Default: 30
    MinValue: 1
    Description: The time that every task is guaranteed.
  MemorySize:
    Type: Number
    Default: 128
    MinValue: 128
    Description: The function's memory in MB, which also sets its share of a CPU.
  Timeout:
    Type: Number
    Default: 300
    MinValue: 3
    Description: The function's timeout in seconds. Keep it well above TaskSeconds + 70.
  Architecture:
    Type: String
    Default: x86_64
    AllowedValues: [x86_64, arm64]
    Description: Give the same value to sam build and to sam deploy.
  OneInvocationAtATime:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Reserves a concurrency of 1, so that the limits of one invocation hold for the whole stack.
  LogLevel:
    Type: String
    Default: INFO
    AllowedValues: [TRACE, DEBUG, INFO, WARN, ERROR, FATAL]
    Description: The least severe log lines that are kept.
  LogRetentionDays:
    Type: Number
    Default: 30
    Description: How long logs are kept. CloudWatch takes only certain values, such as 7, 30, 90 and 365.
  MetricsNamespace:
    Type: String
    Default: SfnActivityWorker
    AllowedPattern: "[a-zA-Z0-9._/#:-]{1,255}"
    ConstraintDescription: must be off, or letters, digits and ._/#:-
    Description: The CloudWatch namespace of the worker's metrics. off writes none.
  Alarms:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Adds alarms for failed invocations, no invocations, timed-out tasks and long waits.
  AlarmTopicArn:
    Type: String
    Default: ""
    AllowedPattern: "|arn:[a-z-]+:sns:[a-z0-9-]+:[0-9]{12}:[a-zA-Z0-9_-]+"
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

Conditions:
  CreatesActivity: !Equals [!Ref ActivityArn, ""]
  HasKey: !Not [!Equals [!Ref ActivityKmsKeyArn, ""]]
  AutoMode: !Equals [!Ref PollMode, auto]
  Releases: !Or
    - !Equals [!Ref PollMode, release]
    - !And [!Condition AutoMode, !Condition CreatesActivity]
  HasWatchArns: !Not [!Equals [!Join ["", !Ref WatchArns], ""]]
  Watches: !And
    - !Equals [!Ref PollEveryTick, "false"]
    - !Or [!Condition HasWatchArns, !Condition CreatesActivity]
  HasTopic: !Not [!Equals [!Ref AlarmTopicArn, ""]]
  HasAlarms: !Or [!Equals [!Ref Alarms, "true"], !Condition HasTopic]
  HasDashboard: !Equals [!Ref Dashboard, "true"]
  HasCommand: !Not [!Equals [!Ref Command, ""]]
  RunsAlone: !Equals [!Ref OneInvocationAtATime, "true"]

Resources:
  Activity:
    Type: AWS::StepFunctions::Activity
    Condition: CreatesActivity
    Properties:
      Name: !Ref AWS::StackName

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
      ReservedConcurrentExecutions: !If [RunsAlone, 1, !Ref AWS::NoValue]
      Layers: !If [HasCommand, [!Ref Commands], !Ref AWS::NoValue]
      LoggingConfig:
        LogGroup: !Ref Logs
        LogFormat: JSON
        ApplicationLogLevel: !Ref LogLevel
      Environment:
        Variables:
          WORKER_ACTIVITY_ARN: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
          WORKER_RELEASE_ARN: !If [Releases, !Ref ReleaseMachine, ""]
          WORKER_POLL_MODE: !If [AutoMode, "", !Ref PollMode]
          WORKER_CONCURRENCY: !Ref Concurrency
          WORKER_TASK_SECONDS: !Ref TaskSeconds
          WORKER_TASKS_PER_SECOND: !Ref TasksPerSecond
          WORKER_COMMAND: !Ref Command
          WORKER_WATCH_ARNS: !If [Watches, !If [HasWatchArns, !Join [",", !Ref WatchArns], !Ref SampleMachine], ""]
          WORKER_WAKE_GATE_ARN: !If [Watches, !Ref GateMachine, ""]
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
            RetryPolicy:
              MaximumEventAgeInSeconds: 60
              MaximumRetryAttempts: 0

  Wake:
    Type: AWS::Events::Rule
    Condition: Watches
    Properties:
      Description: Wakes the worker when a watched execution starts.
      EventPattern:
        source: [aws.states]
        detail-type: [Step Functions Execution Status Change]
        detail:
          status: [RUNNING]
          stateMachineArn: !If [HasWatchArns, !Ref WatchArns, [!Ref SampleMachine]]
      Targets:
        - Id: Worker
          Arn: !GetAtt Worker.Arn
          # The whole event would carry the execution's input, which the worker has no use for.
          InputTransformer:
            InputPathsMap: { time: $.time, machine: $.detail.stateMachineArn }
            InputTemplate: '{"source": "aws.states", "time": "<time>", "detail": {"stateMachineArn": "<machine>"}}'
          RetryPolicy: { MaximumEventAgeInSeconds: 60, MaximumRetryAttempts: 0 }

  WakePermission:
    Type: AWS::Lambda::Permission
    Condition: Watches
    Properties:
      FunctionName: !Ref Worker
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt Wake.Arn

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
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: lambda.amazonaws.com }
            Action: sts:AssumeRole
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
                - Watches
                - Effect: Allow
                  Action: states:ListExecutions
                  Resource: !If [HasWatchArns, !Ref WatchArns, !Ref SampleMachine]
                - !Ref AWS::NoValue
              - !If
                - Watches
                - Effect: Allow
                  Action: states:StartExecution
                  Resource: !Ref GateMachine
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
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: states.amazonaws.com }
            Action: sts:AssumeRole
            Condition:
              StringEquals: { aws:SourceAccount: !Ref AWS::AccountId }
      ManagedPolicyArns: !If [HasKey, [!Ref MachineKeyPolicy], !Ref AWS::NoValue]

  GateMachine:
    Type: AWS::Serverless::StateMachine
    Condition: Watches
    Properties:
      DefinitionUri: statemachines/gate.asl.json
      Role: !GetAtt GateMachineRole.Arn

  GateMachineRole:
    Type: AWS::IAM::Role
    Condition: Watches
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: states.amazonaws.com }
            Action: sts:AssumeRole
            Condition:
              StringEquals: { aws:SourceAccount: !Ref AWS::AccountId }

  SampleMachine:
    Type: AWS::Serverless::StateMachine
    Properties:
      DefinitionUri: statemachines/sample.asl.json
      DefinitionSubstitutions:
        ActivityArn: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
      Role: !GetAtt SampleMachineRole.Arn

  SampleMachineRole:
    Type: AWS::IAM::Role
    Properties:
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

  FailedInvocationsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasAlarms
    Properties:
      AlarmDescription: An invocation of the worker failed. Its ERROR line gives the cause and the fix.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{ Name: FunctionName, Value: !Ref Worker }]
      Statistic: Sum
      # Lambda dates an error by its invocation's start, so the alarm looks back past the timeout.
      Period: 60
      EvaluationPeriods: !Ref LongestSilenceMinutes
      DatapointsToAlarm: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: !If [HasTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  NoInvocationsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasAlarms
    Properties:
      AlarmDescription: The worker is not being invoked. Check its schedule, and whether it is throttled.
      Namespace: AWS/Lambda
      MetricName: Invocations
      Dimensions: [{ Name: FunctionName, Value: !Ref Worker }]
      Statistic: Sum
      Period: 60
      EvaluationPeriods: !Ref LongestSilenceMinutes
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: breaching
      AlarmActions: !If [HasTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  # A marker's state has no timeout of its own, so a marker that nobody answers is not counted here.
  TimedOutTasksAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasAlarms
    Properties:
      AlarmDescription: A task passed its TimeoutSeconds or HeartbeatSeconds.
      Metrics:
        - { Id: tasks, Label: Timed-out tasks, Expression: "FILL(timeouts, 0) + FILL(heartbeats, 0)" }
        - Id: timeouts
          ReturnData: false
          MetricStat:
            Period: 300
            Stat: Sum
            Metric:
              Namespace: AWS/States
              MetricName: ActivitiesTimedOut
              Dimensions: [{ Name: ActivityArn, Value: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn] }]
        - Id: heartbeats
          ReturnData: false
          MetricStat:
            Period: 300
            Stat: Sum
            Metric:
              Namespace: AWS/States
              MetricName: ActivitiesHeartbeatTimedOut
              Dimensions: [{ Name: ActivityArn, Value: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn] }]
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: !If [HasTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  # Markers are picked up at once, so they would pull an average or a percentile down, but not the maximum.
  LongWaitsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasAlarms
    Properties:
      AlarmDescription: A task waited too long for a worker. Its machine may be missing from WatchArns.
      Metrics:
        - { Id: seconds, Label: Longest wait in seconds, Expression: waited / 1000 }
        - Id: waited
          ReturnData: false
          MetricStat:
            Period: 300
            Stat: Maximum
            Metric:
              Namespace: AWS/States
              MetricName: ActivityScheduleTime
              Dimensions: [{ Name: ActivityArn, Value: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn] }]
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: !Ref LongestWaitSeconds
      TreatMissingData: notBreaching
      AlarmActions: !If [HasTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      OKActions: !If [HasTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  Overview:
    Type: AWS::CloudWatch::Dashboard
    Condition: HasDashboard
    Properties:
      DashboardBody: !Sub
        - |
          {"widgets": [
            {"type": "metric", "width": 12, "properties": {
              "title": "Tasks", "region": "${AWS::Region}", "stat": "Sum", "metrics": [
                ["${MetricsNamespace}", "Succeeded", "Activity", "${Name}"],
                ["${MetricsNamespace}", "Failed", "Activity", "${Name}"],
                ["${MetricsNamespace}", "Revoked", "Activity", "${Name}"],
                ["${MetricsNamespace}", "Unreported", "Activity", "${Name}"],
                ["${MetricsNamespace}", "Deferred", "Activity", "${Name}"]]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Task duration", "region": "${AWS::Region}", "metrics": [
                ["${MetricsNamespace}", "TaskDuration", "Activity", "${Name}", {"stat": "p50"}],
                ["${MetricsNamespace}", "TaskDuration", "Activity", "${Name}", {"stat": "p99"}]]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Longest wait for a worker", "region": "${AWS::Region}", "stat": "Maximum", "metrics": [
                ["AWS/States", "ActivityScheduleTime", "ActivityArn", "${Arn}"]]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Timed-out tasks", "region": "${AWS::Region}", "stat": "Sum", "metrics": [
                ["AWS/States", "ActivitiesTimedOut", "ActivityArn", "${Arn}"],
                ["AWS/States", "ActivitiesHeartbeatTimedOut", "ActivityArn", "${Arn}"]]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Invocations and releases", "region": "${AWS::Region}", "stat": "Sum", "metrics": [
                ["AWS/Lambda", "Invocations", "FunctionName", "${Worker}"],
                ["AWS/Lambda", "Errors", "FunctionName", "${Worker}"],
                ["AWS/Lambda", "Throttles", "FunctionName", "${Worker}"],
                ["${MetricsNamespace}", "Releases", "Activity", "${Name}"]]}},
            {"type": "metric", "width": 12, "properties": {
              "title": "Function time", "region": "${AWS::Region}", "stat": "Sum", "metrics": [
                ["AWS/Lambda", "Duration", "FunctionName", "${Worker}"]]}}
          ]}
        - Arn: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
          Name: !Select [6, !Split [":", !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]]]

Outputs:
  ActivityArn:
    Description: The Resource for a Task state that this worker is to run. Add that state's machine to WatchArns.
    Value: !If [CreatesActivity, !Ref Activity, !Ref ActivityArn]
  SampleMachineArn:
    Description: Start an execution of this machine to try the worker.
    Value: !Ref SampleMachine
  ReleaseMachineArn:
    Description: WORKER_RELEASE_ARN for other workers of this activity.
    Value: !Ref ReleaseMachine
  FunctionName:
    Description: The worker's function.
    Value: !Ref Worker
  LogGroupName:
    Description: Where the worker logs.
    Value: !Ref Logs

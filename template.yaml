AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: A scheduled Lambda function that runs a Step Functions activity and strands no task.

Parameters:
  ActivityArn:
    Type: String
    Default: ""
    AllowedPattern: "|arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:activity:[^:, *?]+"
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

Outputs:
  ActivityArn:
    Description: The Resource for a Task state that this worker is to run.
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

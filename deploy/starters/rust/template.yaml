Transform: AWS::Serverless-2016-10-31
Description: A queue of Step Functions tasks, and a worker that passes them to your handler at the rate that you set.
Resources:
  # The worker, with your handler built in. Give it the policies, variables and memory that your handler needs.
  Worker:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    Properties:
      CodeUri: .
      Handler: bootstrap
      Runtime: provided.al2023
      Timeout: 300
      LoggingConfig: { LogFormat: JSON }
      EventInvokeConfig: { MaximumEventAgeInSeconds: 60, MaximumRetryAttempts: 0 }
      Environment:
        Variables:
          WORKER_ACTIVITY_ARN: !Ref Queue
          WORKER_RELEASE_ARN: !Ref Release
          WORKER_CONCURRENCY: "3"
          WORKER_TASKS_PER_SECOND: "5"
          WORKER_TABLE: !Ref Limits
          WORKER_WATCH_ARNS: !Ref Machine # Add any other state machine that uses the queue here, in Policies and in Wake.
      Policies:
        - Statement:
            - Effect: Allow
              Action: [states:GetActivityTask, states:SendTaskHeartbeat, states:SendTaskSuccess, states:SendTaskFailure]
              Resource: !Ref Queue
            - { Effect: Allow, Action: states:StartExecution, Resource: !Ref Release }
            - { Effect: Allow, Action: [states:ListExecutions, states:DescribeStateMachine], Resource: [!Ref Machine] }
            - Effect: Allow
              Action: states:DescribeStateMachineForExecution
              Resource: [!Sub "arn:${AWS::Partition}:states:${AWS::Region}:${AWS::AccountId}:execution:${Machine.Name}:*"]
            - { Effect: Allow, Action: [dynamodb:GetItem, dynamodb:UpdateItem], Resource: !GetAtt Limits.Arn }
      Events:
        Tick: { Type: Schedule, Properties: { Schedule: rate(1 minute) } }
        # The hourly poll finds the tasks of a state machine that you forgot to list.
        Sweep: { Type: Schedule, Properties: { Schedule: rate(1 hour), Input: '{"worker": {"always_poll": true}}' } }
        Wake:
          Type: EventBridgeRule
          Properties:
            Pattern: { source: [aws.states], detail: { status: [RUNNING], stateMachineArn: [!Ref Machine] } }
        TaskScheduled:
          Type: EventBridgeRule
          Properties:
            Pattern: { source: [sfn-activity-worker], detail: { activity: [!Ref Queue] } }
  # The activity is the queue. Deleting the stack leaves it in place, because executions may still be waiting in it.
  Queue:
    Type: AWS::StepFunctions::Activity
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties: { Name: !Ref AWS::StackName }
  # Invocations overlap, so they share their limits through this table.
  Limits:
    Type: AWS::Serverless::SimpleTable
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
  Machine:
    Type: AWS::Serverless::StateMachine
    Properties:
      DefinitionUri: machine.asl.json
      DefinitionSubstitutions: { ActivityArn: !Ref Queue }
      Role: !GetAtt MachineRole.Arn
  # A poll can't be cancelled. The worker ends one by starting this state machine, which queues a no-op task.
  Release:
    Type: AWS::Serverless::StateMachine
    Properties:
      DefinitionUri: release.asl.json
      DefinitionSubstitutions: { ActivityArn: !Ref Queue }
      Role: !GetAtt MachineRole.Arn
  MachineRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{ Effect: Allow, Principal: { Service: states.amazonaws.com }, Action: sts:AssumeRole }]
Outputs:
  MachineArn: { Value: !Ref Machine }
  WorkerName: { Value: !Ref Worker }

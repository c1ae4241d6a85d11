AWSTemplateFormatVersion: "2010-09-09"
Description: A throwaway stack that tries what sfn-activity-worker assumes about AWS. It is safe to delete.

Resources:
  Work: { Type: AWS::StepFunctions::Activity, Properties: { Name: !Sub "${AWS::StackName}-work" } }
  Quiet: { Type: AWS::StepFunctions::Activity, Properties: { Name: !Sub "${AWS::StackName}-quiet" } }
  Abandoned: { Type: AWS::StepFunctions::Activity, Properties: { Name: !Sub "${AWS::StackName}-abandoned" } }
  Unpolled: { Type: AWS::StepFunctions::Activity, Properties: { Name: !Sub "${AWS::StackName}-unpolled" } }

  Key:
    Type: AWS::KMS::Key
    Properties:
      PendingWindowInDays: 7
      KeyPolicy:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { AWS: !Sub "arn:${AWS::Partition}:iam::${AWS::AccountId}:root" }
            Action: kms:*
            Resource: "*"

  ServiceRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: [states.amazonaws.com, lambda.amazonaws.com, scheduler.amazonaws.com] }
            Action: sts:AssumeRole
      Policies:
        - PolicyName: own
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - { Effect: Allow, Action: [kms:Decrypt, kms:GenerateDataKey], Resource: !GetAtt Key.Arn }
              - { Effect: Allow, Action: [logs:CreateLogStream, logs:PutLogEvents], Resource: !GetAtt Logs.Arn }
              - Effect: Allow
                Action: lambda:InvokeFunction
                Resource: !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}

  # What the deployments give a worker, with no permission for the key.
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { AWS: !Sub "arn:${AWS::Partition}:iam::${AWS::AccountId}:root" }
            Action: sts:AssumeRole
      Policies:
        - PolicyName: own
          PolicyDocument:
            Version: "2012-10-17"
            Statement: [{ Effect: Allow, Action: [states:SendTaskHeartbeat, states:SendTaskSuccess], Resource: !Ref Work }]

  WorkMachine:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      RoleArn: !GetAtt ServiceRole.Arn
      DefinitionString: !Sub '{"StartAt": "A", "TimeoutSeconds": 300, "States": {"A": {"Type": "Task", "Resource": "${Work}", "End": true}}}'

  # The rule that we ship, in fewer seconds.
  RetryMachine:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      RoleArn: !GetAtt ServiceRole.Arn
      DefinitionString: !Sub |
        {"StartAt": "A", "TimeoutSeconds": 300, "States": {"A": {"Type": "Task", "Resource": "${Work}", "End": true, "Retry": [
          {"ErrorEquals": ["Worker.Requeued"], "IntervalSeconds": 2, "BackoffRate": 2, "MaxDelaySeconds": 4,
           "JitterStrategy": "FULL", "MaxAttempts": 2500}]}}}

  EncryptedMachine:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      RoleArn: !GetAtt ServiceRole.Arn
      EncryptionConfiguration: { Type: CUSTOMER_MANAGED_KMS_KEY, KmsKeyId: !GetAtt Key.Arn }
      DefinitionString: !Sub '{"StartAt": "A", "TimeoutSeconds": 300, "States": {"A": {"Type": "Task", "Resource": "${Work}", "End": true}}}'

  AbandonedMachine:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      RoleArn: !GetAtt ServiceRole.Arn
      DefinitionString: !Sub '{"StartAt": "A", "TimeoutSeconds": 120, "States": {"A": {"Type": "Task", "Resource": "${Abandoned}", "End": true}}}'

  MarkerMachine:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      RoleArn: !GetAtt ServiceRole.Arn
      DefinitionString: !Sub '{"StartAt": "A", "TimeoutSeconds": 5, "States": {"A": {"Type": "Task", "Resource": "${Unpolled}", "End": true}}}'

  BranchesMachine:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      RoleArn: !GetAtt ServiceRole.Arn
      DefinitionString: !Sub |
        {"StartAt": "Both", "TimeoutSeconds": 20, "States": {"Both": {"Type": "Parallel", "End": true, "Branches": [
          {"StartAt": "Queued", "States": {"Queued": {"Type": "Task", "Resource": "${Quiet}", "End": true}}},
          {"StartAt": "Pause", "States": {"Pause": {"Type": "Wait", "Seconds": 1, "Next": "Fail"}, "Fail": {"Type": "Fail"}}}
        ]}}}

  InstantMachine:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      RoleArn: !GetAtt ServiceRole.Arn
      DefinitionString: '{"StartAt": "A", "States": {"A": {"Type": "Succeed"}}}'

  NoPayloadMachine:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      RoleArn: !GetAtt ServiceRole.Arn
      DefinitionString: !Sub |
        {"StartAt": "A", "States": {"A": {"Type": "Task", "Resource": "arn:${AWS::Partition}:states:::lambda:invoke",
          "Parameters": {"FunctionName": "${Function}"}, "OutputPath": "$.Payload", "End": true}}}

  Events:
    Type: AWS::SQS::Queue

  Started:
    Type: AWS::Events::Rule
    Properties:
      EventPattern: { source: [aws.states], detail: { status: [RUNNING], stateMachineArn: [!Ref InstantMachine] } }
      Targets: [{ Id: Queue, Arn: !GetAtt Events.Arn }]

  EventsPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref Events]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: events.amazonaws.com }
            Action: sqs:SendMessage
            Resource: !GetAtt Events.Arn
            Condition: { ArnEquals: { aws:SourceArn: !GetAtt Started.Arn } }

  Logs:
    Type: AWS::Logs::LogGroup
    Properties: { RetentionInDays: 1 }

  Function:
    Type: AWS::Lambda::Function
    Properties:
      FunctionName: !Ref AWS::StackName
      Runtime: python3.13
      Handler: index.handler
      Timeout: 10
      Role: !GetAtt ServiceRole.Arn
      KmsKeyArn: !GetAtt Key.Arn
      Environment: { Variables: { ENCRYPTED: "1" } }
      LoggingConfig: { LogGroup: !Ref Logs, LogFormat: JSON, ApplicationLogLevel: WARN }
      # main.py puts function.py here.
      Code: { ZipFile: "# @FUNCTION@" }

  Schedule:
    Type: AWS::Scheduler::Schedule
    Properties:
      ScheduleExpression: rate(1 minute)
      FlexibleTimeWindow: { Mode: "OFF" }
      Target: { Arn: !GetAtt Function.Arn, RoleArn: !GetAtt ServiceRole.Arn, RetryPolicy: { MaximumRetryAttempts: 0 } }

Outputs:
  WorkerRoleArn: { Value: !GetAtt WorkerRole.Arn }

AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: A queue of Step Functions tasks, and a worker that passes them to your handler at the rate that you set.

Resources:
  # This function is your handler. Give it the policies, variables and memory that it needs.
  Handler:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: handler
      Handler: app.handler
      Runtime: @RUNTIME@
      Timeout: 30

  # The activity is the queue. Deleting the stack leaves it in place, because executions may still be waiting in it.
  Queue:
    Type: AWS::StepFunctions::Activity
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Name: !Ref AWS::StackName

  Machine:
    Type: AWS::Serverless::StateMachine
    Properties:
      DefinitionUri: machine.asl.json
      DefinitionSubstitutions:
        ActivityArn: !Ref Queue
      Role: !GetAtt MachineRole.Arn

  # A state machine needs no permission to queue a task.
  MachineRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{ Effect: Allow, Principal: { Service: states.amazonaws.com }, Action: sts:AssumeRole }]

  # The worker takes tasks from the queue and invokes your function. worker/template.yaml lists its parameters.
  Worker:
    Type: AWS::Serverless::Application
    Properties:
      Location: worker/template.yaml
      Parameters:
        ActivityArn: !Ref Queue
        Function: !GetAtt Handler.Arn
        Concurrency: 3
        TasksPerSecond: 5
        # List every state machine that uses the queue, comma-separated. The worker follows their Retry rules.
        WatchArns: !Ref Machine
        PollMode: release
        Sample: "false"

Outputs:
  MachineArn:
    Description: Start an execution of this state machine to queue a task.
    Value: !Ref Machine
  WorkerName:
    Description: The name of the worker's Lambda function.
    Value: !GetAtt Worker.Outputs.FunctionName

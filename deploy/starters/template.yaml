AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: A queue of Step Functions tasks, drained by your function at a pace that you set.

Resources:
  # This is your function. Give it the policies, variables and memory that it needs.
  Handler:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: handler
      Handler: app.handler
      Runtime: @RUNTIME@
      Timeout: 30

  # It is retained, since executions may still wait in it when this template is reverted or deleted.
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

  # Scheduling a task takes no permission.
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
        # Every machine that uses the queue, with commas. Their Retry rules tell the worker what to requeue.
        WatchArns: !Ref Machine
        PollMode: release
        Sample: "false"

Outputs:
  MachineArn:
    Description: Start an execution of this machine to queue a task.
    Value: !Ref Machine
  WorkerName:
    Description: The worker's function, for status, pause and resume.
    Value: !GetAtt Worker.Outputs.FunctionName

  # The activity is the queue. Deleting the stack leaves it in place, because executions may still be waiting in it.
  Queue:
    Type: AWS::StepFunctions::Activity
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Name: !Ref AWS::StackName

  # worker/template.yaml lists its parameters, such as Concurrency and TasksPerSecond.
  Worker:
    Type: AWS::Serverless::Application
    Properties:
      Location: worker/template.yaml
      Parameters:
        ActivityArn: !Ref Queue
        Function: !GetAtt YourFunction.Arn
        WatchArns: !Ref YourMachine
        PollMode: release
        Sample: "false"

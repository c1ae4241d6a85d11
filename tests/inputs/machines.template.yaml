Parameters:
  Beat: { Type: Number, Default: 5 }
Resources:
  Queue:
    Type: AWS::StepFunctions::Activity
  # Its name would mislead a guess.
  LogActivity:
    Type: AWS::Serverless::Function
  BySub:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      DefinitionString: !Sub
        - |
          {"StartAt": "A", "TimeoutSeconds": 60, "States": {
            "A": {"Type": "Task", "Resource": "${Work}", "TimeoutSeconds": 900, "HeartbeatSeconds": ${Beat},
                  "Retry": [{"ErrorEquals": ["States.ALL"]}], "Next": "B"},
            "B": {"Type": "Task", "Resource": "${LogActivity.Arn}", "End": true}}}
        - Work: !Ref Queue
  ByJoin:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      StateMachineType: EXPRESS
      DefinitionString:
        Fn::Join:
          - ""
          - - '{"StartAt": "A", "TimeoutSeconds": 60, "States": {"A": {"Type": "Task", "Resource": "'
            - Fn::GetAtt: [Queue, Arn]
            - '", "TimeoutSeconds": 20, "Retry": [{"ErrorEquals": ["States.ALL"]}], "End": true}}}'
  ByUri:
    Type: AWS::Serverless::StateMachine
    Properties:
      DefinitionUri: function-by-its-retry.asl.json
      DefinitionSubstitutions:
        pack_activity_arn: !Ref Queue
        send_mail_arn: !GetAtt LogActivity.Arn
  InS3:
    Type: AWS::Serverless::StateMachine
    Properties:
      DefinitionUri: s3://definitions/machine.json
  OnlyFunctions:
    Type: AWS::Serverless::StateMachine
    Properties:
      Type: EXPRESS
      Definition:
        StartAt: Join
        States:
          Join: { Type: Task, Resource: !GetAtt LogActivity.Arn, End: true }
  Nested:
    Type: AWS::Serverless::Application
    Properties:
      Location: inline.template.yaml
  Remote:
    Type: AWS::CloudFormation::Stack
    Properties:
      TemplateURL: https://templates.example/orders.yaml

service: parcels
functions:
  log-activity:
    handler: app.handler
stepFunctions:
  activities: [pack]
  stateMachines:
    inline:
      definition:
        StartAt: Pack
        States:
          Pack:
            Type: Task
            Resource: { Ref: PackStepFunctionsActivity }
            TimeoutSeconds: 20
            Retry: [{ ErrorEquals: [States.ALL] }]
            Next: Log
          Log:
            Type: Task
            Resource:
              Fn::GetAtt: [log-activity, Arn]
            End: true
    included:
      definition: ${file(./no-task-timeout.asl.json)}
resources:
  - Outputs: {}
  - Resources: ${file(./inline.template.yaml):Resources}

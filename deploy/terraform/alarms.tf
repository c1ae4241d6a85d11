# The same alarms as deploy/sam/monitoring.yaml has, which gives the reasons for their shapes.
locals {
  plain_alarm = {
    period     = 300
    periods    = 1
    datapoints = null
    comparison = "GreaterThanThreshold"
    threshold  = 0
    missing    = "notBreaching"
    statistic  = "Sum"
    # With an expression, each of the metrics goes by its key.
    expression = null
    label      = null
  }
  of_function = { namespace = "AWS/Lambda", dimensions = { FunctionName = var.name }, period = 60, periods = var.longest_silence_minutes }
  of_activity = { for name, arn in local.activity_arns : name => { namespace = "AWS/States", dimensions = { ActivityArn = arn } } }
  of_worker   = { for name, arn in local.activity_arns : name => { namespace = var.metrics_namespace, dimensions = { Activity = split(":", arn)[6] } } }

  function_alarms = {
    failed-invocations = merge(local.of_function, {
      description = "An invocation of the worker's Lambda function failed. See 'Invocations fail' in docs/runbook.md of sfn-activity-worker."
      metrics     = { only = "Errors" }
      datapoints  = 1
    })
    no-invocations = merge(local.of_function, {
      description = "The worker's Lambda function is not being invoked, so tasks stay in the queue. See 'No invocations' in docs/runbook.md of sfn-activity-worker."
      metrics     = { only = "Invocations" }
      comparison  = "LessThanThreshold"
      threshold   = 1
      missing     = "breaching"
    })
  }
  activity_alarms = [for name in keys(var.activities) : {
    "${name}-timed-out-tasks" = merge(local.of_activity[name], {
      description = "A task exceeded its state's TimeoutSeconds or HeartbeatSeconds. See 'Tasks time out' in docs/runbook.md of sfn-activity-worker."
      metrics     = { timeouts = "ActivitiesTimedOut", heartbeats = "ActivitiesHeartbeatTimedOut" }
      expression  = "FILL(timeouts, 0) + FILL(heartbeats, 0)"
      label       = "Timed-out tasks"
    })
    "${name}-long-waits" = merge(local.of_activity[name], {
      description = "A task waited in the queue for too long before a worker took it. See 'Tasks wait too long' in docs/runbook.md of sfn-activity-worker."
      metrics     = { waited = "ActivityScheduleTime" }
      statistic   = "Maximum"
      expression  = "waited / 1000"
      label       = "Longest wait in seconds"
      threshold   = var.longest_wait_seconds
    })
    "${name}-no-starts" = merge(local.of_activity[name], {
      description = "Tasks were scheduled, but none has started for about 15 minutes. See 'No task starts' in docs/runbook.md of sfn-activity-worker."
      metrics     = { scheduled = "ActivitiesScheduled", started = "ActivitiesStarted" }
      expression  = "FILL(IF(FILL(scheduled, 0) + FILL(started, 0) > 0, FILL(started, 0) == 0), REPEAT)"
      label       = "Scheduled and not started"
      period      = 60
      periods     = 15
      datapoints  = 13
    })
    "${name}-every-task-fails" = merge(local.of_worker[name], {
      description = "In a five-minute period, at least three tasks failed and none succeeded. See 'Every task fails' in docs/runbook.md of sfn-activity-worker."
      metrics     = { failed = "Failed", succeeded = "Succeeded", deferred = "Deferred" }
      expression  = "IF(FILL(succeeded, 0) + FILL(deferred, 0) == 0, FILL(failed, 0), 0)"
      label       = "Failures without a success"
      comparison  = "GreaterThanOrEqualToThreshold"
      threshold   = 3
    })
    "${name}-paused" = merge(local.of_worker[name], {
      description = "The worker has stopped taking tasks. Either the circuit breaker opened, the API that your handler calls asked for a long wait, your account with that API has no credit left, or an operator paused the activity. Run sfn-activity-worker status to see the cause. See 'The queue is paused' in docs/runbook.md of sfn-activity-worker."
      metrics     = { only = "Paused" }
    })
    "${name}-unwatched" = merge(local.of_worker[name], {
      description = "A task came from a state machine that is not in the worker's list of watched state machines. See 'A machine is not watched' in docs/runbook.md of sfn-activity-worker."
      metrics     = { only = "Unwatched" }
    })
  }]
  alarms = { for name, alarm in merge(local.function_alarms, local.activity_alarms...) : name => merge(local.plain_alarm, alarm) }
}

resource "aws_cloudwatch_metric_alarm" "this" {
  for_each = { for name, alarm in local.alarms : name => alarm if var.alarm_actions != null }

  alarm_name          = "${var.name}-${each.key}"
  alarm_description   = each.value.description
  evaluation_periods  = each.value.periods
  datapoints_to_alarm = each.value.datapoints
  comparison_operator = each.value.comparison
  threshold           = each.value.threshold
  treat_missing_data  = each.value.missing
  alarm_actions       = var.alarm_actions
  ok_actions          = var.alarm_actions
  tags                = var.tags

  namespace   = each.value.expression == null ? each.value.namespace : null
  metric_name = each.value.expression == null ? values(each.value.metrics)[0] : null
  dimensions  = each.value.expression == null ? each.value.dimensions : null
  statistic   = each.value.expression == null ? each.value.statistic : null
  period      = each.value.expression == null ? each.value.period : null

  dynamic "metric_query" {
    for_each = each.value.expression[*]

    content {
      id          = "result"
      expression  = metric_query.value
      label       = each.value.label
      return_data = true
    }
  }

  dynamic "metric_query" {
    for_each = { for id, metric in each.value.metrics : id => metric if each.value.expression != null }

    content {
      id = metric_query.key

      metric {
        namespace   = each.value.namespace
        metric_name = metric_query.value
        dimensions  = each.value.dimensions
        stat        = each.value.statistic
        period      = each.value.period
      }
    }
  }
}

locals {
  alarms = merge(
    { failed-invocations = { namespace = "AWS/Lambda", metric = "Errors", dimensions = tomap({ FunctionName = var.name }) } },
    { for name, arn in local.activity_arns : "${name}-paused" => {
      namespace = var.metrics_namespace, metric = "Paused", dimensions = tomap({ Activity = split(":", arn)[6] })
    } },
  )
}

resource "aws_cloudwatch_metric_alarm" "this" {
  for_each = { for name, alarm in local.alarms : name => alarm if var.alarm_actions != null }

  alarm_name        = "${var.name}-${each.key}"
  alarm_description = "The worker's log gives the cause."
  namespace         = each.value.namespace
  metric_name       = each.value.metric
  dimensions        = each.value.dimensions
  statistic         = "Sum"
  # Lambda dates an error by its invocation's start, so the alarm looks back past the longest timeout.
  period              = 300
  evaluation_periods  = 4
  datapoints_to_alarm = 1
  comparison_operator = "GreaterThanThreshold"
  threshold           = 0
  treat_missing_data  = "notBreaching"
  alarm_actions       = var.alarm_actions
  ok_actions          = var.alarm_actions
  tags                = var.tags
}

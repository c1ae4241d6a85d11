locals {
  # Every key that an activity may have. `arn` and `kms_key_arn` describe an existing activity. The others are keys of
  # WORKER_ACTIVITIES, which docs/reference/settings.md explains.
  unset_activity = {
    arn                    = null
    kms_key_arn            = null
    function               = null
    command                = null
    runtime                = null
    state_machine          = null
    count_deferred         = null
    processes              = null
    concurrency            = null
    tasks_per_second       = null
    units_per_minute       = null
    units_key              = null
    limit                  = null
    weight                 = null
    group_key              = null
    group_concurrency      = null
    group_tasks_per_second = null
    task_seconds           = null
    task_timeout_seconds   = null
    heartbeat_seconds      = null
    requeue                = null
    throttle_errors        = null
    breaker_failures       = null
    breaker_ignore         = null
    pass_token             = null
    batch_size             = null
    batch_seconds          = null
    trace_key              = null
    log_key                = null
    poll_mode              = null
    poll_seconds           = null
    min_pollers            = null
    max_pollers            = null
  }
  unset_limit = { concurrency = null, tasks_per_second = null, units_per_minute = null }

  given = { for name, it in var.activities : name => merge(local.unset_activity, it) }
  activities = { for name, it in local.given : name => merge(it, {
    poll_mode = coalesce(it.poll_mode, "release")
  }) }
  limits = { for name, it in var.limits : name => merge(local.unset_limit, it) }

  # An ARN made from its parts is known at plan time, and with it each definition that `check` is to read.
  arn_start     = "arn:${data.aws_partition.current.partition}:states:${data.aws_region.current.region}:${data.aws_caller_identity.current.account_id}"
  activity_arns = { for name, it in local.activities : name => it.arn != null ? it.arn : "${local.arn_start}:activity:${aws_sfn_activity.this[name].name}" }

  # A handler's ARN is seldom known at plan time, but its key is. A caller that gives both keys passes nulls.
  calls_function = { for name, it in var.activities : name => (
    contains(keys(it), "function") && !contains(keys(it), "command") ? true : local.activities[name].function != null
  ) }
  with_key         = [for name, it in var.activities : name if lookup(it, "arn", null) != null && try(it.kms_key_arn, null) != null]
  with_job_machine = [for name, it in var.activities : name if contains(keys(it), "state_machine")]
  has_jobs         = { for name, it in local.activities : name => it.state_machine != null || tobool(it.count_deferred) == true }

  # The worker lowers its defaults to fit, so only what is set counts in full.
  descriptors = sum([for name, it in local.activities :
    min(coalesce(it.max_pollers, it.min_pollers, 1), coalesce(it.concurrency, 64))
    + (local.calls_function[name] ? coalesce(it.concurrency, max(coalesce(it.batch_size, 1), 1)) : 0)
  ])
}

resource "aws_sfn_activity" "this" {
  for_each = toset([for name, it in local.activities : name if it.arn == null])

  name = "${var.name}-${each.key}"
  tags = var.tags
}

resource "aws_sfn_state_machine" "release" {
  for_each = toset([for name, it in local.activities : name if it.poll_mode == "release"])

  name     = "${var.name}-${each.key}-release"
  role_arn = aws_iam_role.machines.arn
  tags     = var.tags
  definition = jsonencode({
    StartAt        = "Release"
    TimeoutSeconds = 15
    States = {
      Release = { Type = "Task", Comment = "sfn-activity-worker:release", Resource = local.activity_arns[each.key], End = true }
    }
  })
}

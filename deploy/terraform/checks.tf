locals {
  # The least and the most of each number, and whether it is whole.
  bounds = {
    concurrency            = [1, 100000, true]
    tasks_per_second       = [0.0001, 100000, false]
    units_per_minute       = [0.01, 1000000000000000, false]
    weight                 = [1, 1000000, true]
    group_concurrency      = [1, 100000, true]
    group_tasks_per_second = [0.0001, 100000, false]
    processes              = [1, 100000, true]
    breaker_failures       = [0, 1000000, true]
    batch_size             = [0, 10000, true]
    batch_seconds          = [0, 31536000, false]
    task_seconds           = [0.01, 31536000, false]
    task_timeout_seconds   = [0.01, 31536000, false]
    heartbeat_seconds      = [0, 31536000, false]
    poll_seconds           = [0.01, 31536000, false]
    min_pollers            = [1, 1000, true]
    max_pollers            = [1, 1000, true]
  }
  bad_numbers = flatten([for name, it in merge(local.limits, local.activities) : [
    for key, bounds in local.bounds :
    "${name}: ${key} is a ${bounds[2] ? "whole " : ""}number from ${bounds[0]} to ${bounds[1]}."
    if lookup(it, key, null) != null && !try(it[key] >= bounds[0] && it[key] <= bounds[1] && (!bounds[2] || it[key] % 1 == 0), false)
  ]])

  # A limit's name may be written in either case.
  limit_names = { for name in keys(var.limits) : lower(name) => name }
  limit_of    = { for name, it in local.activities : name => try(local.limits[local.limit_names[lower(it.limit)]], null) }

  # Each message with whether the activity is free of its fault.
  handler_checks = { for name, it in local.activities : name => {
    "kms_key_arn applies only to an existing activity. Set arn too, or remove the key." = it.kms_key_arn == null || it.arn != null
    "An activity can have only one handler. Set just one of function, command, runtime and state_machine." = (
      length(compact([it.function, it.command, it.runtime, it.state_machine])) <= 1
    )
    "function must be an ARN, because the worker's IAM policy has to name it." = (
      it.function == null || can(regex("^arn:[a-z-]+:lambda:", it.function))
    )
    "A Lambda function has its own timeout. If you set function, remove task_timeout_seconds." = (
      it.function == null || it.task_timeout_seconds == null
    )
    "state_machine must be an ARN, without a version or alias." = (
      it.state_machine == null || can(regex("^arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:stateMachine:[^:]+$", it.state_machine))
    )
    "With state_machine, each task starts its own execution. Remove batch_size, task_timeout_seconds and units_key." = (
      it.state_machine == null || (coalesce(it.batch_size, 0) < 1 && it.task_timeout_seconds == null && it.units_key == null)
    )
    "With state_machine or count_deferred, concurrency must be at most 1000." = (
      !local.has_jobs[name] || coalesce(it.concurrency, 64) <= 1000
    )
    "A named limit's concurrency can't count jobs or deferred tasks. Set concurrency on the activity instead." = (
      !local.has_jobs[name] || try(local.limit_of[name].concurrency, null) == null
    )
  } }

  activity_checks = { for name, it in local.activities : name => {
    "If you set limit, it must be a name in var.limits, and you must also set requeue = true." = (
      it.limit == null || (local.limit_of[name] != null && tobool(it.requeue) == true)
    )
    "units_per_minute needs units_key, a JSON pointer to the units in a task's output, like /usage/total_tokens." = (
      it.units_key != null || (it.units_per_minute == null && try(local.limit_of[name].units_per_minute, null) == null)
    )
    "units_key, group_key, log_key and trace_key must be JSON pointers, which start with a slash." = alltrue([
      for pointer in compact([it.units_key, it.group_key, it.log_key, it.trace_key]) : startswith(pointer, "/")
    ])
    "A limit for each group needs group_key, a JSON pointer to the group in a task's input, like /customer_id." = (
      it.group_key != null || (it.group_concurrency == null && it.group_tasks_per_second == null)
    )
    "A limit has this name too. Rename the limit." = !contains(keys(local.limit_names), lower(name))
    "poll_mode must be release, wait or hang-up."  = contains(["release", "wait", "hang-up"], it.poll_mode)
    "max_pollers must be at least min_pollers."    = coalesce(it.max_pollers, 1000) >= coalesce(it.min_pollers, 1)
    "concurrency must be at least batch_size, because it counts each task in a batch." = (
      coalesce(it.batch_size, 0) <= coalesce(it.concurrency, 64)
    )
    "pass_token passes one task's token, but a batch holds several tasks. Remove batch_size or pass_token." = (
      coalesce(it.batch_size, 0) < 1 || tobool(it.pass_token) != true
    )
    "The worker's timeout is too short to poll for a task and then run it. Raise it above task_seconds + 71." = (
      it.poll_mode == "hang-up" || coalesce(it.task_seconds, it.task_timeout_seconds, 30) + 71 < var.timeout
    )
  } }

  limit_checks = { for name in keys(var.limits) : name => {
    "A limit's name must be 1 to 80 characters long, and use only letters, digits, -, _ and dots." = can(regex("^[a-zA-Z0-9_.-]{1,80}$", name))
    "No activity uses this limit. Set it as an activity's limit, or remove it." = anytrue([
      for it in local.activities : lower(coalesce(it.limit, " ")) == lower(name)
    ])
  } }

  problems = { for kind, checks in { handlers = local.handler_checks, others = merge(local.limit_checks, local.activity_checks) } : kind => flatten([
    for name, it in checks : [for message, holds in it : "${name}: ${message}" if !holds]
  ]) }
}

# Settings with which every invocation would fail. The function waits for these checks.
resource "terraform_data" "checks" {
  lifecycle {
    # These may have to wait for the apply, since a handler's ARN is seldom known before.
    precondition {
      condition     = length(local.problems.handlers) == 0
      error_message = "The settings of ${var.name} can't work. ${join(" ", local.problems.handlers)}"
    }

    precondition {
      condition     = length(concat(local.bad_numbers, local.problems.others)) == 0
      error_message = "The settings of ${var.name} can't work. ${join(" ", concat(local.bad_numbers, local.problems.others))}"
    }

    precondition {
      condition     = local.descriptors <= 704
      error_message = "The settings of ${var.name} can't work. The activities need ${local.descriptors} file descriptors for polls and function calls, but only 704 are available in Lambda. Lower concurrency or max_pollers."
    }
  }
}

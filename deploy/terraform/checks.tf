# Settings with which every invocation would fail. The function waits for these checks.
resource "terraform_data" "checks" {
  lifecycle {
    precondition {
      condition     = alltrue([for it in local.activities : length(compact([it.function, it.command, it.runtime, it.state_machine])) <= 1])
      error_message = "An activity has one handler: give only one of function, command, runtime and state_machine."
    }

    precondition {
      condition     = alltrue([for it in local.activities : it.function == null || can(regex("^arn:[a-z-]+:lambda:", it.function))])
      error_message = "Give function as an ARN, since the worker's role must name it."
    }

    precondition {
      condition     = alltrue([for it in local.activities : it.function == null || it.task_timeout_seconds == null])
      error_message = "A function has a timeout of its own, so give function without task_timeout_seconds."
    }

    precondition {
      condition     = alltrue([for it in local.activities : it.state_machine == null || can(regex("^arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:stateMachine:[^:]+$", it.state_machine))])
      error_message = "Give state_machine as an ARN, with no version or alias."
    }

    precondition {
      condition     = alltrue([for it in local.activities : it.state_machine == null || (coalesce(it.batch_size, 0) < 1 && it.task_timeout_seconds == null && it.units_key == null)])
      error_message = "Each task starts a job of its own, so give state_machine without batch_size, task_timeout_seconds and units_key."
    }

    precondition {
      condition     = alltrue([for name, it in local.activities : !local.has_jobs[name] || (var.shared_limits && coalesce(it.concurrency, 64) <= 1000)])
      error_message = "state_machine and count_deferred need shared_limits, and a concurrency of at most 1000."
    }

    precondition {
      condition     = alltrue([for name, it in local.activities : !local.has_jobs[name] || try(local.limits[it.limit].concurrency, null) == null])
      error_message = "A shared limit's concurrency doesn't count open jobs: give the activity a concurrency of its own."
    }

    precondition {
      condition     = alltrue([for it in local.activities : it.limit == null ? true : contains(keys(var.limits), it.limit) && tobool(it.requeue) == true])
      error_message = "An activity's limit is a name in var.limits, and needs requeue = true."
    }

    precondition {
      condition     = alltrue([for it in local.activities : it.units_key != null || (it.units_per_minute == null && try(local.limits[it.limit].units_per_minute, null) == null)])
      error_message = "A limit on units needs units_key, like /usage/total_tokens."
    }

    precondition {
      condition     = alltrue([for it in local.activities : coalesce(it.concurrency, 1) >= 1 && coalesce(it.concurrency, 1) % 1 == 0 && coalesce(it.tasks_per_second, 1) >= 0.0001])
      error_message = "concurrency is a whole number from 1, and tasks_per_second at least 0.0001."
    }

    precondition {
      condition     = alltrue([for it in local.activities : contains(["release", "wait", "hang-up"], it.poll_mode)])
      error_message = "poll_mode is release, wait or hang-up."
    }

    precondition {
      condition     = alltrue([for it in local.activities : coalesce(it.batch_size, 0) <= coalesce(it.concurrency, 64)])
      error_message = "concurrency counts tasks, so it must be at least batch_size."
    }

    precondition {
      condition     = alltrue([for it in local.activities : it.poll_mode == "hang-up" || coalesce(it.task_seconds, it.task_timeout_seconds, 30) + 71 < var.timeout])
      error_message = "One poll and its task need task_seconds + 71 seconds: raise timeout."
    }

    precondition {
      condition     = local.descriptors <= 704
      error_message = "The activities need ${local.descriptors} file descriptors for polls and function calls, and Lambda leaves 704: lower concurrency or max_pollers."
    }
  }
}

variable "name" {
  description = "The name of the worker's Lambda function. The names of all other resources start with it."
  type        = string

  validation {
    condition     = can(regex("^[a-zA-Z0-9_-]{1,40}$", var.name))
    error_message = "name must be 1 to 40 characters long, and use only letters, digits, - and _."
  }
}

variable "function_zip" {
  description = <<-EOT
    The path to the worker's code: function-ARCHITECTURE.zip from scripts/dist, or a zip of your own Rust worker.
  EOT
  type        = string
}

# These two have no type, because Terraform would drop an attribute that a type doesn't list.
variable "limits" {
  description = <<-EOT
    Limits that several activities share, as a map from a name to any of concurrency, tasks_per_second and
    units_per_minute. To put an activity under one, set its `limit` to that name and its `requeue` to true.
  EOT
  type        = any
  default     = {}

  validation {
    condition     = alltrue([for it in var.limits : length(setsubtract(keys(it), keys(local.unset_limit))) == 0])
    error_message = "A limit has an unknown key. The valid keys are ${join(", ", keys(local.unset_limit))}."
  }
}

variable "activities" {
  description = <<-EOT
    The activities that the worker serves, as a map from a name to that activity's handler and limits, like { quote = {
    function = ARN, concurrency = 3 } }. activities.tf lists the keys. The module creates each activity, unless you give
    the `arn` of an existing one.
  EOT
  type        = any

  validation {
    condition     = length(var.activities) > 0 && alltrue([for name in keys(var.activities) : can(regex("^[a-zA-Z0-9_-]{1,30}$", name))])
    error_message = "Give at least one activity. Each name must be 1 to 30 characters long, and use only letters, digits, - and _."
  }

  validation {
    condition     = length(var.activities) <= 50
    error_message = "One worker can serve at most 50 activities, because its IAM role has no room for more. Use the module a second time for the rest."
  }

  validation {
    condition = alltrue([for it in var.activities : length(setsubtract(keys(it), keys(local.unset_activity))) == 0])
    error_message = format(
      "An activity has the unknown key %s. The valid keys are %s.",
      join(", ", setsubtract(flatten([for it in var.activities : keys(it)]), keys(local.unset_activity))),
      join(", ", keys(local.unset_activity)),
    )
  }
}

variable "watch_arns" {
  description = <<-EOT
    The ARNs of all state machines that use the activities. The worker reads their Retry rules to decide whether it may
    put throttled tasks back in the queue. While none of them is running, a scheduled invocation only checks for
    executions and returns. If this is empty, every scheduled invocation polls for tasks, which costs more when idle.
  EOT
  type        = list(string)
  default     = []

  validation {
    condition     = length(var.watch_arns) <= 30 && alltrue([for arn in var.watch_arns : can(regex("^arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:stateMachine:[^:]+$", arn))])
    error_message = "watch_arns must hold at most 30 state machine ARNs, without a version or alias."
  }
}

variable "machine_kms_key_arns" {
  description = <<-EOT
    The ARNs of any customer managed KMS keys that encrypt the state machines in watch_arns, or an activity's
    state_machine.
  EOT
  type        = list(string)
  default     = []
}

variable "payload_retention_days" {
  description = <<-EOT
    Set this to create an S3 bucket for task inputs and outputs larger than 256 KiB. Its objects expire after this many
    days. Null creates no bucket.
  EOT
  type        = number
  default     = null
}

variable "force_destroy" {
  description = <<-EOT
    Whether destroying the bucket for large payloads also deletes its objects. If false, destroying it fails while it
    holds any.
  EOT
  type        = bool
  default     = false
}

variable "settings_in_machine" {
  description = <<-EOT
    Whether to store the list of activities in the definition of a state machine that never runs, because Lambda allows
    only 4 KB of environment variables. Null does so when the list may not fit.
  EOT
  type        = bool
  default     = null
}

variable "schedule" {
  description = "How often EventBridge invokes the worker to look for tasks, as a schedule expression."
  type        = string
  default     = "rate(1 minute)"

  validation {
    condition     = can(regex("^(rate|cron)\\(.+\\)$", var.schedule))
    error_message = "schedule must be a rate(...) or cron(...) expression, like rate(5 minutes)."
  }
}

variable "architecture" {
  description = "The CPU architecture that function_zip was built for: x86_64 or arm64."
  type        = string
  default     = "x86_64"

  validation {
    condition     = contains(["x86_64", "arm64"], var.architecture)
    error_message = "architecture must be x86_64 or arm64."
  }
}

variable "memory_size" {
  description = "The memory of the worker's Lambda function in MB."
  type        = number
  default     = 128

  validation {
    condition     = var.memory_size >= 128 && var.memory_size <= 10240
    error_message = "memory_size must be from 128 to 10240 MB."
  }
}

variable "timeout" {
  description = <<-EOT
    The timeout of the worker's Lambda function in seconds. Keep it 140 seconds above your longest task, or above the
    longest timeout of a handler function.
  EOT
  type        = number
  default     = 300

  validation {
    condition     = var.timeout >= 3 && var.timeout <= 900
    error_message = "timeout must be from 3 to 900 seconds."
  }
}

variable "metrics_namespace" {
  description = "The CloudWatch namespace for the worker's metrics. Set it to 'off' to write no metrics."
  type        = string
  default     = "SfnActivityWorker"

  validation {
    condition     = can(regex("^[a-zA-Z0-9._/#:-]{1,255}$", var.metrics_namespace)) && !startswith(var.metrics_namespace, "AWS/")
    error_message = "metrics_namespace must be 'off', or a name made of letters, digits and ._/#:- that doesn't start with AWS/."
  }
}

variable "environment" {
  description = "More environment variables for the worker's function: your handler's, or other WORKER_* settings."
  type        = map(string)
  default     = {}

  validation {
    condition     = length(join("", concat(keys(var.environment), values(var.environment)))) <= 4096
    error_message = "environment exceeds Lambda's limit of 4 KB for all variables. Store the longest values somewhere else."
  }
}

variable "layers" {
  description = "The ARNs of Lambda layers for the worker, such as one whose bin folder holds an activity's command."
  type        = list(string)
  default     = []
}

variable "policy_arns" {
  description = <<-EOT
    The ARNs of managed IAM policies to attach to the worker's role. A command or a Rust handler runs with that role, so
    grant it what it needs here.
  EOT
  type        = list(string)
  default     = []
}

variable "permissions_boundary" {
  description = "The ARN of an IAM policy to set as the permissions boundary of every role that the module creates."
  type        = string
  default     = null
}

variable "vpc" {
  description = "Set this to run the worker in a VPC. The subnets need a route to the AWS services that it calls."
  type        = object({ subnet_ids = list(string), security_group_ids = list(string) })
  default     = null
}

variable "alarm_actions" {
  description = <<-EOT
    Set this to create the CloudWatch alarms that docs/runbook.md explains. It lists the ARNs, such as an SNS topic's,
    to notify when an alarm fires or clears. Null creates no alarms.
  EOT
  type        = list(string)
  default     = null
}

variable "longest_wait_seconds" {
  description = "If alarms are on, one fires when a task has waited in the queue for longer than this many seconds."
  type        = number
  default     = 300

  validation {
    condition     = var.longest_wait_seconds >= 20
    error_message = "longest_wait_seconds must be 20 or more, because the worker's own no-op tasks can wait for 15 seconds."
  }
}

variable "longest_silence_minutes" {
  description = <<-EOT
    If alarms are on, one fires when the worker has not been invoked for this many minutes. Make it longer than the
    schedule's interval plus the timeout.
  EOT
  type        = number
  default     = 20

  validation {
    condition     = var.longest_silence_minutes >= 2 && var.longest_silence_minutes <= 1440
    error_message = "longest_silence_minutes must be from 2 to 1440."
  }
}

variable "log_retention_days" {
  description = "How many days CloudWatch keeps the worker's logs."
  type        = number
  default     = 30
}

variable "tags" {
  description = "Tags to add to every resource that supports them."
  type        = map(string)
  default     = {}
}

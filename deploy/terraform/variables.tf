variable "name" {
  description = "The worker's function, and the start of every other name."
  type        = string

  validation {
    condition     = can(regex("^[a-zA-Z0-9_-]{1,40}$", var.name))
    error_message = "Use 1 to 40 letters, digits, - and _."
  }
}

variable "function_zip" {
  description = "The path of function-ARCHITECTURE.zip from scripts/dist, or of your own Rust worker."
  type        = string
}

# These two have no type, because Terraform would drop an attribute that a type doesn't list.
variable "limits" {
  description = "Limits that activities share, by name: concurrency, tasks_per_second and units_per_minute."
  type        = any
  default     = {}

  validation {
    condition     = alltrue([for it in var.limits : length(setsubtract(keys(it), keys(local.unset_limit))) == 0])
    error_message = "A limit has an unknown key. The keys are ${join(", ", keys(local.unset_limit))}."
  }
}

variable "activities" {
  description = "The activities by name, with the keys that activities.tf lists. Each is created unless it has an arn."
  type        = any

  validation {
    condition     = length(var.activities) > 0 && alltrue([for name in keys(var.activities) : can(regex("^[a-zA-Z0-9_-]{1,30}$", name))])
    error_message = "Give at least one activity, named with 1 to 30 letters, digits, - and _."
  }

  validation {
    condition     = length(var.activities) <= 50
    error_message = "One worker's role has room for 50 activities: use the module once more for the others."
  }

  validation {
    condition = alltrue([for it in var.activities : length(setsubtract(keys(it), keys(local.unset_activity))) == 0])
    error_message = format(
      "An activity has the unknown key %s. The keys are %s.",
      join(", ", setsubtract(flatten([for it in var.activities : keys(it)]), keys(local.unset_activity))),
      join(", ", keys(local.unset_activity)),
    )
  }
}

variable "watch_arns" {
  description = "Every state machine that uses the activities. Their Retry rules turn requeue on. While none runs, a tick costs one call. Empty polls at every tick."
  type        = list(string)
  default     = []

  validation {
    condition     = length(var.watch_arns) <= 30 && alltrue([for arn in var.watch_arns : can(regex("^arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:stateMachine:[^:]+$", arn))])
    error_message = "Give at most 30 state machines' ARNs, with no version or alias."
  }
}

variable "machine_kms_key_arns" {
  description = "The customer managed keys that encrypt the watched machines or the machines of jobs, if any."
  type        = list(string)
  default     = []
}

variable "payload_retention_days" {
  description = "Adds an S3 bucket for inputs and outputs past 256 KiB, whose objects expire after this long. Null adds none."
  type        = number
  default     = null
}

variable "force_destroy" {
  description = "Whether destroying that bucket deletes its objects too. Otherwise it fails while there are any."
  type        = bool
  default     = false
}

variable "settings_in_machine" {
  description = "Whether the list of activities lies in a state machine and not in the function's 4 KB of variables. Null goes by its size."
  type        = bool
  default     = null
}

variable "schedule" {
  description = "When the worker is invoked, as an EventBridge schedule expression."
  type        = string
  default     = "rate(1 minute)"

  validation {
    condition     = can(regex("^(rate|cron)\\(.+\\)$", var.schedule))
    error_message = "Write it like rate(5 minutes)."
  }
}

variable "architecture" {
  description = "The one that function_zip was built for."
  type        = string
  default     = "x86_64"

  validation {
    condition     = contains(["x86_64", "arm64"], var.architecture)
    error_message = "Use x86_64 or arm64."
  }
}

variable "memory_size" {
  description = "The worker's memory in MB."
  type        = number
  default     = 128

  validation {
    condition     = var.memory_size >= 128 && var.memory_size <= 10240
    error_message = "Use 128 to 10240."
  }
}

variable "timeout" {
  description = "The worker's timeout in seconds. Keep it 140 above the longest task, or the longest function's timeout."
  type        = number
  default     = 300

  validation {
    condition     = var.timeout >= 3 && var.timeout <= 900
    error_message = "Use 3 to 900."
  }
}

variable "metrics_namespace" {
  description = "The CloudWatch namespace of the worker's metrics. off writes none."
  type        = string
  default     = "SfnActivityWorker"

  validation {
    condition     = can(regex("^[a-zA-Z0-9._/#:-]{1,255}$", var.metrics_namespace)) && !startswith(var.metrics_namespace, "AWS/")
    error_message = "Use off, or letters, digits and ._/#:- that don't start with AWS/."
  }
}

variable "environment" {
  description = "Further variables: for a handler, or other WORKER_* settings."
  type        = map(string)
  default     = {}

  validation {
    condition     = length(join("", concat(keys(var.environment), values(var.environment)))) <= 4096
    error_message = "Lambda allows 4 KB of variables in all: keep the longest elsewhere."
  }
}

variable "layers" {
  description = "Layers, such as one whose bin folder holds a command."
  type        = list(string)
  default     = []
}

variable "policy_arns" {
  description = "Managed policies for a command or a Rust handler, which run with the worker's role."
  type        = list(string)
  default     = []
}

variable "permissions_boundary" {
  description = "A permissions boundary for every role."
  type        = string
  default     = null
}

variable "vpc" {
  description = "Puts the worker in a VPC, which needs a route to the AWS services that it calls."
  type        = object({ subnet_ids = list(string), security_group_ids = list(string) })
  default     = null
}

variable "alarm_actions" {
  description = "Adds the alarms that docs/runbook.md explains, with these actions. Null adds none."
  type        = list(string)
  default     = null
}

variable "longest_wait_seconds" {
  description = "A task that waited longer than this for a worker raises an alarm."
  type        = number
  default     = 300

  validation {
    condition     = var.longest_wait_seconds >= 20
    error_message = "Use 20 or more, since a release marker may wait for 15 s."
  }
}

variable "longest_silence_minutes" {
  description = "No invocation for this long raises an alarm. Keep it above the schedule's period plus the timeout."
  type        = number
  default     = 20

  validation {
    condition     = var.longest_silence_minutes >= 2 && var.longest_silence_minutes <= 1440
    error_message = "Use 2 to 1440."
  }
}

variable "log_retention_days" {
  description = "How long logs are kept."
  type        = number
  default     = 30
}

variable "tags" {
  description = "Tags for every resource that takes them."
  type        = map(string)
  default     = {}
}

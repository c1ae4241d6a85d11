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

variable "activities" {
  description = "The activities by name. Each is created unless it has an arn. The other attributes are keys of WORKER_ACTIVITIES."
  type = map(object({
    arn               = optional(string)
    function          = optional(string)
    command           = optional(string)
    concurrency       = optional(number)
    tasks_per_second  = optional(number)
    task_seconds      = optional(number)
    heartbeat_seconds = optional(number)
    breaker_failures  = optional(number, 10)
    breaker_ignore    = optional(list(string))
    pass_token        = optional(bool)
    batch_size        = optional(number)
    batch_seconds     = optional(number)
    trace_key         = optional(string)
    log_key           = optional(string)
    poll_mode         = optional(string, "release")
  }))

  validation {
    condition     = length(var.activities) > 0 && alltrue([for name in keys(var.activities) : can(regex("^[a-zA-Z0-9_-]{1,30}$", name))])
    error_message = "Give at least one activity, named with 1 to 30 letters, digits, - and _."
  }

  validation {
    condition     = alltrue([for it in var.activities : it.function == null || it.command == null])
    error_message = "An activity has one handler: give function or command, not both."
  }

  validation {
    condition     = alltrue([for it in var.activities : it.function == null || can(regex("^arn:[a-z-]+:lambda:", it.function))])
    error_message = "Give function as an ARN, since the worker's role must name it."
  }

  validation {
    condition     = alltrue([for it in var.activities : coalesce(it.concurrency, 1) >= 1 && coalesce(it.concurrency, 1) % 1 == 0 && coalesce(it.tasks_per_second, 1) >= 0.0001])
    error_message = "concurrency is a whole number from 1, and tasks_per_second at least 0.0001."
  }

  validation {
    condition     = alltrue([for it in var.activities : contains(["release", "wait", "hang-up"], it.poll_mode)])
    error_message = "poll_mode is release, wait or hang-up."
  }

  validation {
    condition     = alltrue([for it in var.activities : coalesce(it.batch_size, 0) <= coalesce(it.concurrency, 64)])
    error_message = "concurrency counts tasks, so it must be at least batch_size."
  }

  validation {
    condition     = alltrue([for it in var.activities : it.poll_mode == "hang-up" || coalesce(it.task_seconds, 30) + 71 < var.timeout])
    error_message = "One poll and its task need task_seconds + 71 seconds: raise timeout."
  }
}

variable "watch_arns" {
  description = "Every state machine that uses the activities. While none runs, a tick costs one call. Empty polls at every tick."
  type        = list(string)
  default     = []

  validation {
    condition     = length(var.watch_arns) <= 30 && alltrue([for arn in var.watch_arns : can(regex("^arn:[a-z-]+:states:[a-z0-9-]+:[0-9]{12}:stateMachine:[^:]+$", arn))])
    error_message = "Give at most 30 state machines' ARNs, with no version or alias."
  }
}

variable "shared_limits" {
  description = "Adds a DynamoDB table, so that limits and pauses hold across overlapping invocations."
  type        = bool
  default     = true
}

variable "payload_retention_days" {
  description = "Adds an S3 bucket for inputs and outputs past 256 KiB, whose objects expire after this long. Null adds none."
  type        = number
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
  description = "Adds alarms for failed invocations and for pauses, with these actions. Null adds none."
  type        = list(string)
  default     = null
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

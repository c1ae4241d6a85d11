variable "function_zip" {
  description = "The path to the worker's code: function-x86_64.zip from scripts/dist."
  type        = string
}

variable "handler_zip" {
  description = "The path to a zip of your app.py, which defines handler(event, context)."
  type        = string
}

variable "concurrency" {
  description = "The most tasks that may run at once."
  type        = number
  default     = 3
}

variable "payload_retention_days" {
  description = "Set this to create an S3 bucket for large payloads, which keeps objects for this many days."
  type        = number
  default     = null
}

variable "force_destroy" {
  description = "Whether destroying that bucket also deletes its objects."
  type        = bool
  default     = false
}

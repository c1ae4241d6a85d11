# One worker serves 25 activities: one for each of 24 regions, whose APIs each have their own rate limit,
# and a report that runs as a job in a state machine of its own.
terraform {
  required_version = ">= 1.9"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = ">= 6.0"
    }
  }
}

variable "function_zip" {
  description = "The path to the worker's code: function-x86_64.zip from scripts/dist."
  type        = string
}

variable "handler_zip" {
  description = "The path to a zip of your app.py, which defines handler(event, context)."
  type        = string
}

locals {
  regions = [for number in range(24) : format("region-%02d", number)]
  retry   = jsondecode(file("${path.module}/../python/machine.asl.json")).States.Work.Retry
}

module "worker" {
  source = "../.."

  name         = "regions"
  function_zip = var.function_zip
  watch_arns   = [aws_sfn_state_machine.regions.arn]
  activities = merge(
    { for name in local.regions : name => { function = aws_lambda_function.handler.arn, tasks_per_second = 5 } },
    { report = { state_machine = aws_sfn_state_machine.report.arn, concurrency = 1 } },
  )
}

resource "aws_sfn_state_machine" "regions" {
  name     = "regions"
  role_arn = aws_iam_role.this["states"].arn
  definition = jsonencode({
    StartAt        = "All"
    TimeoutSeconds = 604800
    States = { All = { Type = "Parallel", End = true, Branches = [for name in concat(local.regions, ["report"]) : {
      StartAt = name
      States = { (name) = {
        Type             = "Task"
        Resource         = module.worker.activity_arns[name]
        TimeoutSeconds   = 1800
        HeartbeatSeconds = name == "report" ? 600 : 30
        Retry            = local.retry
        End              = true
      } }
    }] } }
  })
}

resource "aws_sfn_state_machine" "report" {
  name       = "regions-report"
  role_arn   = aws_iam_role.this["states"].arn
  definition = jsonencode({ StartAt = "Report", TimeoutSeconds = 900, States = { Report = { Type = "Pass", Result = { cents = 1 }, End = true } } })
}

resource "aws_lambda_function" "handler" {
  function_name    = "regions-handler"
  filename         = var.handler_zip
  source_code_hash = filebase64sha256(var.handler_zip)
  handler          = "app.handler"
  runtime          = "python3.13"
  timeout          = 30
  role             = aws_iam_role.this["lambda"].arn
}

resource "aws_iam_role" "this" {
  for_each = toset(["lambda", "states"])

  name = "regions-${each.key}"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "${each.key}.amazonaws.com" }, Action = "sts:AssumeRole" }]
  })
}

resource "aws_cloudwatch_log_group" "handler" {
  name              = "/aws/lambda/regions-handler"
  retention_in_days = 30
}

resource "aws_iam_role_policy" "handler_logs" {
  name = "logs"
  role = aws_iam_role.this["lambda"].id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect   = "Allow"
      Action   = ["logs:CreateLogStream", "logs:PutLogEvents"]
      Resource = "${aws_cloudwatch_log_group.handler.arn}:*"
    }]
  })
}

output "machine_arn" {
  description = "Start an execution of this state machine to try the worker."
  value       = aws_sfn_state_machine.regions.arn
}

output "worker" {
  description = "The name of the worker's Lambda function. Pass it to sfn-activity-worker commands as --worker."
  value       = module.worker.function_name
}

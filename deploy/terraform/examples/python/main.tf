terraform {
  required_version = ">= 1.9"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = ">= 6.0"
    }
  }
}

module "worker" {
  source = "../.."

  name                   = "quotes"
  function_zip           = var.function_zip
  payload_retention_days = var.payload_retention_days
  force_destroy          = var.force_destroy
  watch_arns             = [aws_sfn_state_machine.quotes.arn]
  activities = {
    quote = {
      function         = aws_lambda_function.handler.arn
      concurrency      = var.concurrency
      tasks_per_second = 5
    }
  }
}

resource "aws_lambda_function" "handler" {
  function_name    = "quotes-handler"
  filename         = var.handler_zip
  source_code_hash = filebase64sha256(var.handler_zip)
  handler          = "app.handler"
  runtime          = "python3.13"
  timeout          = 30
  role             = aws_iam_role.this["lambda"].arn
}

resource "aws_sfn_state_machine" "quotes" {
  name       = "quotes"
  role_arn   = aws_iam_role.this["states"].arn
  definition = templatefile("${path.module}/machine.asl.json", { ActivityArn = module.worker.activity_arns["quote"] })
}

resource "aws_iam_role" "this" {
  for_each = toset(["lambda", "states"])

  name = "quotes-${each.key}"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "${each.key}.amazonaws.com" }, Action = "sts:AssumeRole" }]
  })
}

resource "aws_cloudwatch_log_group" "handler" {
  name              = "/aws/lambda/quotes-handler"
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

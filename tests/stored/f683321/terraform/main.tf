data "aws_region" "current" {}

locals {
  # An ARN made from its parts is known at plan time, and with it each definition that `check` is to read.
  arn_start     = "arn:${data.aws_partition.current.partition}:states:${data.aws_region.current.region}:${data.aws_caller_identity.current.account_id}"
  activity_arns = { for name, it in var.activities : name => it.arn != null ? it.arn : "${local.arn_start}:activity:${aws_sfn_activity.this[name].name}" }
  released      = { for name, it in var.activities : name => it if it.poll_mode == "release" }
  watches       = length(var.watch_arns) > 0
  has_gate      = local.watches && !var.shared_limits

  # A function's variables may hold 4 KB in all, so unset keys are left out.
  entries = [for name, it in var.activities : {
    for key, value in merge(it, {
      name        = name
      arn         = local.activity_arns[name]
      release_arn = try(aws_sfn_state_machine.release[name].arn, null)
    }) : key => value if value != null
  }]
}

resource "aws_sfn_activity" "this" {
  for_each = { for name, it in var.activities : name => it if it.arn == null }

  name = "${var.name}-${each.key}"
  tags = var.tags
}

resource "aws_sfn_state_machine" "release" {
  for_each = local.released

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

resource "aws_sfn_state_machine" "gate" {
  count = local.has_gate ? 1 : 0

  name       = "${var.name}-gate"
  role_arn   = aws_iam_role.machines.arn
  definition = jsonencode({ StartAt = "Taken", States = { Taken = { Type = "Succeed" } } })
  tags       = var.tags
}

resource "aws_dynamodb_table" "this" {
  count = var.shared_limits ? 1 : 0

  name         = "${var.name}-limits"
  billing_mode = "PAY_PER_REQUEST"
  hash_key     = "id"
  tags         = var.tags

  attribute {
    name = "id"
    type = "S"
  }
}

resource "aws_s3_bucket" "payloads" {
  count = var.payload_retention_days == null ? 0 : 1

  bucket_prefix = "${substr(lower(replace(var.name, "_", "-")), 0, 30)}-"
  tags          = var.tags
}

resource "aws_s3_bucket_lifecycle_configuration" "payloads" {
  count = length(aws_s3_bucket.payloads)

  bucket = aws_s3_bucket.payloads[0].id

  rule {
    id     = "expire"
    status = "Enabled"

    filter {}

    expiration {
      days = var.payload_retention_days
    }
  }
}

resource "aws_cloudwatch_log_group" "this" {
  name              = "/aws/lambda/${var.name}"
  retention_in_days = var.log_retention_days
  tags              = var.tags
}

resource "aws_lambda_function" "this" {
  function_name    = var.name
  filename         = var.function_zip
  source_code_hash = filebase64sha256(var.function_zip)
  handler          = "bootstrap"
  runtime          = "provided.al2023"
  architectures    = [var.architecture]
  memory_size      = var.memory_size
  timeout          = var.timeout
  layers           = var.layers
  role             = aws_iam_role.worker.arn
  tags             = var.tags

  environment {
    variables = merge(
      { WORKER_ACTIVITIES = jsonencode(local.entries), WORKER_ECHO = "false", WORKER_METRICS_NAMESPACE = var.metrics_namespace },
      var.shared_limits ? { WORKER_TABLE = aws_dynamodb_table.this[0].name } : {},
      local.watches ? { WORKER_WATCH_ARNS = join(",", var.watch_arns) } : {},
      local.has_gate ? { WORKER_WAKE_GATE_ARN = aws_sfn_state_machine.gate[0].arn } : {},
      { for bucket in aws_s3_bucket.payloads : "WORKER_PAYLOAD_BUCKET" => "s3://${bucket.id}" },
      var.environment,
    )
  }

  logging_config {
    log_format = "JSON"
    log_group  = aws_cloudwatch_log_group.this.name
  }

  dynamic "vpc_config" {
    for_each = var.vpc[*]

    content {
      subnet_ids         = vpc_config.value.subnet_ids
      security_group_ids = vpc_config.value.security_group_ids
    }
  }

  depends_on = [aws_iam_role_policy.worker, aws_iam_role_policy_attachment.vpc]
}

# The next tick does the same work, so a tick that failed or was throttled must not pile up.
resource "aws_lambda_function_event_invoke_config" "this" {
  function_name                = aws_lambda_function.this.function_name
  maximum_event_age_in_seconds = 60
  maximum_retry_attempts       = 0
}

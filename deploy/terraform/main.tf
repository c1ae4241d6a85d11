data "aws_region" "current" {}

locals {
  watches = length(var.watch_arns) > 0

  entries = [for name, it in local.activities : {
    for key, value in merge(it, {
      name        = name
      kms_key_arn = null
      # coalesce would turn a number into a string.
      breaker_failures = [for value in [it.breaker_failures, "on"] : value if value != null][0]
      arn              = local.activity_arns[name]
      release_arn      = try(aws_sfn_state_machine.release[name].arn, null)
    }) : key => value if value != null
  }]
  lists = merge(
    { WORKER_ACTIVITIES = jsonencode(local.entries) },
    length(var.limits) > 0 ? { WORKER_LIMITS = jsonencode(local.limits) } : {},
    local.watches ? { WORKER_WATCH_ARNS = join(",", var.watch_arns) } : {},
  )

  # The ARNs in those lists are not known at plan time, so their size is estimated from what is.
  estimated_bytes = sum(concat(
    [for name, it in var.activities : 290 + 2 * length("${var.name}${name}") + 25 * length(keys(it))],
    [110 * length(var.watch_arns), 100 * length(var.limits), 50 * length(var.environment)],
  ))
  has_settings_machine = coalesce(var.settings_in_machine, local.estimated_bytes > 3600)

  environment = merge(
    { WORKER_TABLE = aws_dynamodb_table.this.name, WORKER_METRICS_NAMESPACE = var.metrics_namespace },
    { for name, value in local.lists : name => value if !local.has_settings_machine },
    { for machine in aws_sfn_state_machine.settings : "WORKER_SETTINGS_ARN" => machine.arn },
    # The worker reads that machine as it starts, and a change of any variable starts it again.
    local.has_settings_machine ? { SETTINGS_REVISION = sha1(jsonencode(local.lists)) } : {},
    { for bucket in aws_s3_bucket.payloads : "WORKER_PAYLOAD_BUCKET" => "s3://${bucket.id}" },
    var.environment,
  )
}

# It never runs. Its definition holds what would not fit the function's 4 KB of variables.
resource "aws_sfn_state_machine" "settings" {
  count = local.has_settings_machine ? 1 : 0

  name       = "${var.name}-settings"
  role_arn   = aws_iam_role.machines.arn
  definition = jsonencode({ StartAt = "Settings", States = { Settings = { Type = "Pass", Result = local.lists, End = true } } })
  tags       = var.tags
}

# The table once had a count. Without this, an update from such a state would destroy it.
moved {
  from = aws_dynamodb_table.this[0]
  to   = aws_dynamodb_table.this
}

resource "aws_dynamodb_table" "this" {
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
  force_destroy = var.force_destroy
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
    variables = local.environment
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

  lifecycle {
    precondition {
      condition     = length(join("", concat(keys(local.environment), values(local.environment)))) <= 4096
      error_message = "The worker's environment variables exceed Lambda's limit of 4 KB. Set settings_in_machine = true."
    }
  }

  depends_on = [
    terraform_data.checks,
    aws_iam_role_policy.worker,
    aws_iam_role_policy_attachment.activities,
    aws_iam_role_policy_attachment.definitions,
    aws_iam_role_policy_attachment.vpc,
  ]
}

# The next scheduled invocation does the same work, so one that failed or was throttled is not retried.
resource "aws_lambda_function_event_invoke_config" "this" {
  function_name                = aws_lambda_function.this.function_name
  maximum_event_age_in_seconds = 60
  maximum_retry_attempts       = 0
}

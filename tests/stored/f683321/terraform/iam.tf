data "aws_partition" "current" {}

data "aws_caller_identity" "current" {}

locals {
  grants = [
    { Action = ["logs:CreateLogStream", "logs:PutLogEvents"], Resource = ["${aws_cloudwatch_log_group.this.arn}:*"] },
    {
      Action   = ["states:GetActivityTask", "states:SendTaskHeartbeat", "states:SendTaskSuccess", "states:SendTaskFailure"]
      Resource = values(local.activity_arns)
    },
    { Action = ["states:StartExecution"], Resource = concat(values(aws_sfn_state_machine.release)[*].arn, aws_sfn_state_machine.gate[*].arn) },
    { Action = ["states:ListExecutions"], Resource = var.watch_arns },
    { Action = ["dynamodb:GetItem", "dynamodb:UpdateItem"], Resource = aws_dynamodb_table.this[*].arn },
    # Without ListBucket, S3 answers a missing object as it does a missing permission.
    { Action = ["s3:GetObject", "s3:PutObject", "s3:ListBucket"], Resource = flatten([for it in aws_s3_bucket.payloads : [it.arn, "${it.arn}/*"]]) },
    { Action = ["lambda:InvokeFunction", "lambda:GetFunctionConfiguration"], Resource = compact(values(var.activities)[*].function) },
  ]
}

resource "aws_iam_role" "worker" {
  name                 = "${var.name}-worker"
  permissions_boundary = var.permissions_boundary
  tags                 = var.tags
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "lambda.amazonaws.com" }, Action = "sts:AssumeRole" }]
  })
}

resource "aws_iam_role_policy" "worker" {
  name = "worker"
  role = aws_iam_role.worker.id
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for grant in local.grants : merge(grant, { Effect = "Allow" }) if length(grant.Resource) > 0]
  })
}

resource "aws_iam_role_policy_attachment" "handler" {
  count = length(var.policy_arns)

  role       = aws_iam_role.worker.name
  policy_arn = var.policy_arns[count.index]
}

resource "aws_iam_role_policy_attachment" "vpc" {
  count = var.vpc == null ? 0 : 1

  role       = aws_iam_role.worker.name
  policy_arn = "arn:${data.aws_partition.current.partition}:iam::aws:policy/service-role/AWSLambdaVPCAccessExecutionRole"
}

# Scheduling an activity's task takes no permission.
resource "aws_iam_role" "machines" {
  name                 = "${var.name}-machines"
  permissions_boundary = var.permissions_boundary
  tags                 = var.tags
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Service = "states.amazonaws.com" }
      Action    = "sts:AssumeRole"
      Condition = { StringEquals = { "aws:SourceAccount" = data.aws_caller_identity.current.account_id } }
    }]
  })
}

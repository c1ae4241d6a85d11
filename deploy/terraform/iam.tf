data "aws_partition" "current" {}

data "aws_caller_identity" "current" {}

locals {
  # A role's own policy holds 10,240 characters and a managed one 6,144. That is room for eight activities in each.
  groups       = chunklist(keys(var.activities), 8)
  job_machines = [for names in local.groups : compact([for name in names : local.activities[name].state_machine])]
  group_grants = [for index, names in local.groups : [
    {
      Action   = ["states:GetActivityTask", "states:SendTaskHeartbeat", "states:SendTaskSuccess", "states:SendTaskFailure"]
      Resource = [for name in names : local.activity_arns[name]]
    },
    { Action = ["states:StartExecution"], Resource = [for name, it in aws_sfn_state_machine.release : it.arn if contains(names, name)] },
    { Action = ["lambda:InvokeFunction", "lambda:GetFunctionConfiguration"], Resource = compact([for name in names : local.activities[name].function]) },
    { Action = ["states:DescribeStateMachine", "states:StartExecution"], Resource = local.job_machines[index] },
    {
      Action   = ["states:DescribeExecution", "states:StopExecution"]
      Resource = [for arn in local.job_machines[index] : "${replace(arn, ":stateMachine:", ":execution:")}:*"]
    },
  ]]
  worker_grants = [
    { Action = ["logs:CreateLogStream", "logs:PutLogEvents"], Resource = ["${aws_cloudwatch_log_group.this.arn}:*"] },
    { Action = ["states:DescribeStateMachine"], Resource = aws_sfn_state_machine.settings[*].arn },
    { Action = ["states:ListExecutions", "states:DescribeStateMachine"], Resource = var.watch_arns },
    { Action = ["dynamodb:GetItem", "dynamodb:UpdateItem"], Resource = [aws_dynamodb_table.this.arn] },
    { Action = ["dynamodb:DeleteItem"], Resource = anytrue(values(local.has_jobs)) ? [aws_dynamodb_table.this.arn] : [] },
    # Without ListBucket, S3 answers a missing object as it does a missing permission.
    { Action = ["s3:GetObject", "s3:PutObject", "s3:ListBucket"], Resource = flatten([for it in aws_s3_bucket.payloads : [it.arn, "${it.arn}/*"]]) },
  ]
  # What is encrypted with an activity's key, and with a machine's.
  activity_keys = { for name in local.with_key : name => {
    Resource  = compact([local.activities[name].kms_key_arn])
    Condition = { StringEquals = { "kms:EncryptionContext:aws:states:activityArn" = local.activity_arns[name] } }
  } }
  machine_keys = {
    Resource  = var.machine_kms_key_arns
    Condition = { Null = { "kms:EncryptionContext:aws:states:stateMachineArn" = "false" } }
  }
  key_grants = [for index, names in local.groups : [
    for it in concat([for name, key in local.activity_keys : key if contains(names, name)], [for it in [local.machine_keys] : it if index == 0]) :
    merge(it, { Action = ["kms:Decrypt"] })
  ]]
  policies = [for index, grants in local.group_grants : jsonencode({
    Version = "2012-10-17"
    Statement = [
      for grant in concat(grants, local.key_grants[index], [for it in local.worker_grants : it if index == 0]) :
      merge(grant, { Effect = "Allow" }) if length(grant.Resource) > 0
    ]
  })]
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
  name   = "worker"
  role   = aws_iam_role.worker.id
  policy = local.policies[0]
}

resource "aws_iam_policy" "activities" {
  count = length(local.groups) - 1

  name   = "${var.name}-activities-${count.index + 1}"
  policy = local.policies[count.index + 1]
  tags   = var.tags
}

resource "aws_iam_role_policy_attachment" "activities" {
  count = length(aws_iam_policy.activities)

  role       = aws_iam_role.worker.name
  policy_arn = aws_iam_policy.activities[count.index].arn
}

# An execution keeps the definition that it started with. With 30 machines, the role's own policy has no room for this.
resource "aws_iam_policy" "definitions" {
  count = local.watches ? 1 : 0

  name = "${var.name}-definitions"
  tags = var.tags
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect   = "Allow"
      Action   = ["states:DescribeStateMachineForExecution"]
      Resource = [for arn in var.watch_arns : "${replace(arn, ":stateMachine:", ":execution:")}:*"]
    }]
  })
}

resource "aws_iam_role_policy_attachment" "definitions" {
  count = length(aws_iam_policy.definitions)

  role       = aws_iam_role.worker.name
  policy_arn = aws_iam_policy.definitions[0].arn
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

# Scheduling an activity's task takes no permission, unless the activity is encrypted.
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

resource "aws_iam_role_policy" "machines" {
  count = length(local.with_key) > 0 ? 1 : 0

  name = "keys"
  role = aws_iam_role.machines.id
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for it in local.activity_keys : merge(it, { Effect = "Allow", Action = ["kms:Decrypt", "kms:GenerateDataKey"] })]
  })
}

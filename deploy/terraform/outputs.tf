output "activity_arns" {
  description = "Each activity's ARN, by name. Use it as the Resource of a Task state that the worker should run."
  value       = local.activity_arns
}

output "function_name" {
  description = "The name of the worker's Lambda function. Pass it to sfn-activity-worker commands as --worker."
  value       = aws_lambda_function.this.function_name
}

output "role_name" {
  description = "The name of the worker's IAM role, so that you can attach more policies to it."
  value       = aws_iam_role.worker.name
}

output "table_name" {
  description = <<-EOT
    The DynamoDB table through which workers share limits and pauses. If you run other workers for these activities, set
    their WORKER_TABLE to it.
  EOT
  value       = aws_dynamodb_table.this.name
}

output "log_group_name" {
  description = "The CloudWatch log group that holds the worker's logs."
  value       = aws_cloudwatch_log_group.this.name
}

output "payload_bucket" {
  description = "The S3 bucket in which to put task inputs larger than 256 KiB, or null if there is none."
  value       = one(aws_s3_bucket.payloads[*].id)
}

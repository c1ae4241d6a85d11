output "machine_arn" {
  description = "Start an execution of this state machine to try the worker."
  value       = aws_sfn_state_machine.quotes.arn
}

output "worker" {
  description = "The name of the worker's Lambda function. Pass it to sfn-activity-worker commands as --worker."
  value       = module.worker.function_name
}

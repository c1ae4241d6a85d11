output "machine_arn" {
  description = "Start an execution of this machine to try the worker."
  value       = aws_sfn_state_machine.quotes.arn
}

output "worker" {
  description = "The worker's function, for --worker."
  value       = module.worker.function_name
}

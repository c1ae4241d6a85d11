# shellcheck shell=sh
# The worker's settings. Set CHECKOUT and BACKFILL to the two activities' ARNs before you source this file.
export WORKER_LIMITS='{"model": {"concurrency": 3, "units_per_minute": 54000}}'
export WORKER_ACTIVITIES='[
  {"name": "checkout", "arn": "'"$CHECKOUT"'", "weight": 100},
  {"name": "backfill", "arn": "'"$BACKFILL"'"}
]'
export WORKER_LIMIT=model WORKER_UNITS_KEY=/usage/total_tokens WORKER_REQUEUE=true WORKER_TABLE=limits
# This handler uses no file and no port, so its processes may run side by side.
export WORKER_RUNTIME='python -m awslambdaric summarise.handler' WORKER_PROCESSES=4 WORKER_TASK_TIMEOUT_SECONDS=30

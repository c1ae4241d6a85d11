# shellcheck shell=bash
# Sourced by every script that runs the worker or an AWS tool. It leaves no default that could reach AWS.

unset AWS_PROFILE AWS_SESSION_TOKEN
export AWS_ACCESS_KEY_ID=local AWS_SECRET_ACCESS_KEY=local AWS_REGION=us-east-1 AWS_DEFAULT_REGION=us-east-1
export AWS_ENDPOINT_URL=http://127.0.0.1:0 AWS_EC2_METADATA_DISABLED=true SAM_CLI_TELEMETRY=0

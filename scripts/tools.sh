# shellcheck shell=bash
# Sourced from the project's root. Installs the Python-packaged tools under the user's cache, puts
# them on PATH, and leaves no default that could reach AWS.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/sfn-activity-worker/tools
if ! cmp -s scripts/requirements.txt "$tools/installed.txt"; then
  python3 -m venv "$tools"
  "$tools/bin/pip" install --quiet --requirement scripts/requirements.txt
  cp scripts/requirements.txt "$tools/installed.txt"
fi
export PATH=$tools/bin:$PATH

unset AWS_PROFILE AWS_SESSION_TOKEN
export AWS_ACCESS_KEY_ID=local AWS_SECRET_ACCESS_KEY=local AWS_REGION=us-east-1 AWS_DEFAULT_REGION=us-east-1
export AWS_ENDPOINT_URL=http://127.0.0.1:0 AWS_EC2_METADATA_DISABLED=true SAM_CLI_TELEMETRY=0

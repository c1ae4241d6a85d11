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
source scripts/loopback.sh

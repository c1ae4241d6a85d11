# shellcheck shell=bash
# Sourced from the project's root. Installs the Python-packaged tools under the user's cache, puts
# them on PATH, and leaves no default that could reach AWS.

export TOOLS_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/sfn-activity-worker

# python_env NAME REQUIREMENTS
python_env() {
  cmp -s "$2" "$TOOLS_CACHE/$1/installed.txt" && return
  python3 -m venv "$TOOLS_CACHE/$1"
  "$TOOLS_CACHE/$1/bin/pip" install --quiet --requirement "$2"
  cp "$2" "$TOOLS_CACHE/$1/installed.txt"
}

# conda_env NAME PACKAGE...
conda_env() {
  local prefix=$TOOLS_CACHE/$1
  shift
  [[ -e $prefix/installed.txt && $(< "$prefix/installed.txt") == "$*" ]] && return
  rm -rf "$prefix"
  micromamba create -q -y -p "$prefix" -c conda-forge "$@"
  echo "$*" > "$prefix/installed.txt"
}

# AWS's runtime clients for Python and Node.js. Node's is compiled, against that Node's own headers.
runtime_clients() {
  local node=$TOOLS_CACHE/node
  python_env python-handler scripts/handler-requirements.txt
  conda_env node nodejs=24 cmake
  # Vendors' clients, for the tests of what their errors mean.
  [[ -e $node/clients/node_modules/axios ]] ||
    PATH=$node/bin:$PATH npm install --silent --prefix "$node/clients" openai@6.49.0 @anthropic-ai/sdk@1.25.0 axios@1.23.0
  [[ -e $node/ric/node_modules/aws-lambda-ric/rapid-client.node ]] && return
  mkdir -p "$node/ric" "$node/uv"
  cp -R "$node"/include/uv* "$node/uv"
  PATH=$node/bin:$PATH npm_config_nodedir=$node CPLUS_INCLUDE_PATH=$node/uv \
    npm install --silent --prefix "$node/ric" aws-lambda-ric@4.0.2
}

# OpenTofu, the linters for it and for workflows, and the CDK construct's dependencies.
deployment_tools() {
  conda_env tofu opentofu=1.11.5 terraform-provider-aws=6.46.0 tflint=0.62.1 actionlint=1.7.12
  # The provider comes from that package, and from no registry.
  export TF_CLI_CONFIG_FILE=$TOOLS_CACHE/tofu/tofurc PATH=$PATH:$TOOLS_CACHE/tofu/bin
  local plugins=$TOOLS_CACHE/tofu/plugins
  [[ -e $plugins/registry.opentofu.org ]] || cp -R -l "$plugins/registry.terraform.io" "$plugins/registry.opentofu.org"
  printf 'provider_installation {\n  filesystem_mirror {\n    path = "%s"\n  }\n}\n' "$plugins" > "$TF_CLI_CONFIG_FILE"
  (cd deploy/cdk && npm install --silent)
}

python_env tools scripts/requirements.txt
export PATH=$TOOLS_CACHE/tools/bin:$PATH
source scripts/loopback.sh

# SAM would otherwise look for a newer version of itself.
export __SAM_CLI_APP_DIR=$TOOLS_CACHE/sam
mkdir -p "$__SAM_CLI_APP_DIR"
echo "{\"telemetryEnabled\": false, \"lastVersionCheck\": $(date +%s)}" > "$__SAM_CLI_APP_DIR/metadata.json"

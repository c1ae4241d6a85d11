//! Keeps a handler's own AWS calls from reaching AWS during `invoke --local`.
//!
//! The worker's calls go to the stand-in in any case. But a handler makes its own clients, from the environment, and
//! a Rust program may have made them before it reached us. Safe Rust can't change a running process's environment, so
//! the program starts again with a clean one.

use std::env;
use std::process::Command;

use serde_json::{Map, Value};

use super::error::CliResult;
use super::local::aws_variables;
use crate::config::settings::ENVIRONMENT;

/// Nothing can listen on port 0, so each call fails at once.
const NOWHERE: &str = "http://127.0.0.1:0";

/// Runs the same `invoke` with `--isolated`, in an environment that names no AWS account. It returns only an error.
pub(super) fn start_again_without_aws() -> CliResult {
    let mut command = Command::new(env::current_exe()?);
    command.args(["invoke", "--isolated"]).args(env::args_os().skip(2));
    for (name, _) in env::vars_os().filter(|(name, _)| leads_to_aws(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    if let Some(variables) = handlers_variables() {
        command.env(ENVIRONMENT.variable(), variables);
    }
    command.envs(aws_variables(NOWHERE));
    // Without these, an SDK reads the profiles in ~/.aws, and a handler may ask for one by name.
    command.env("AWS_CONFIG_FILE", "/dev/null").env("AWS_SHARED_CREDENTIALS_FILE", "/dev/null");
    // The handler keeps its proxy for other APIs, but calls to loopback must not go through it.
    let exempt = env::var("NO_PROXY").or_else(|_| env::var("no_proxy")).unwrap_or_default();
    let exempt = format!("127.0.0.1,{exempt}");
    command.env("NO_PROXY", &exempt).env("no_proxy", &exempt);
    replace_process(command)
}

/// The variables that start with `AWS_LAMBDA_` only describe the function, such as its log level.
fn leads_to_aws(variable: &str) -> bool {
    variable.starts_with("AWS_") && !variable.starts_with("AWS_LAMBDA_")
}

/// `WORKER_ENVIRONMENT` without what leads to AWS. If it is malformed, the worker says so later.
fn handlers_variables() -> Option<String> {
    let mut variables: Map<String, Value> = serde_json::from_str(&env::var(ENVIRONMENT.variable()).ok()?).ok()?;
    variables.retain(|name, _| !leads_to_aws(name));
    Some(Value::Object(variables).to_string())
}

#[cfg(unix)]
fn replace_process(mut command: Command) -> CliResult {
    let error = std::os::unix::process::CommandExt::exec(&mut command);
    Err(format!("can't start this program again without your AWS settings: {error}").into())
}

#[cfg(not(unix))]
fn replace_process(mut command: Command) -> CliResult {
    std::process::exit(command.status()?.code().unwrap_or(1))
}

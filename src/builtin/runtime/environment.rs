//! The command line and the variables that a runtime client starts with.

use std::env;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tempfile::TempDir;
use tokio::process::Command;
use tracing::warn;

use crate::builtin::process::{Program, new_folder_in};
use crate::config::ActivitySpec;

/// A shared log descriptor garbles lines, and a client that takes several invocations at once would get one.
const REMOVED: [&str; 3] = ["_LAMBDA_TELEMETRY_LOG_FD", "AWS_LAMBDA_MAX_CONCURRENCY", "AWS_LAMBDA_EXEC_WRAPPER"];

/// With the process's own `TMPDIR`.
pub(super) fn command(program: &Program, spec: &ActivitySpec, api: SocketAddr) -> (Command, Option<TempDir>) {
    let mut command = Command::new(&program.path);
    command.args(&program.arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let current_folder = env::current_dir().unwrap_or_default();
    // Node's client needs these outside Lambda too.
    let defaults = [
        ("LAMBDA_TASK_ROOT", &*current_folder.to_string_lossy()),
        ("AWS_LAMBDA_FUNCTION_NAME", &spec.name),
        ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST"),
        ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "128"),
        ("AWS_LAMBDA_LOG_GROUP_NAME", "local"),
        ("AWS_LAMBDA_LOG_STREAM_NAME", "local"),
        ("PYTHONUNBUFFERED", "1"),
    ];
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    let is_managed = env::var("AWS_EXECUTION_ENV").is_ok_and(|name| is_managed_runtime(&name));
    command.env("_HANDLER", handler(&program.arguments, env::var("_HANDLER").ok(), is_managed));
    command.envs(&spec.environment);
    for name in REMOVED {
        command.env_remove(name);
    }
    command.env("AWS_LAMBDA_RUNTIME_API", api.to_string());
    let folder = own_folder(spec);
    if let Some(folder) = &folder {
        command.env("TMPDIR", folder.path());
    }
    (command, folder)
}

/// Where nothing can be written, as in a read-only container, there are no files to keep apart.
fn own_folder(spec: &ActivitySpec) -> Option<TempDir> {
    let parent = spec.environment.get("TMPDIR").map_or_else(env::temp_dir, PathBuf::from);
    let folder = new_folder_in(&parent);
    if let Err(error) = &folder {
        warn!(activity = spec.name, ?parent, %error, "a runtime process gets no TMPDIR of its own");
    }
    folder.ok()
}

/// A managed runtime's name ends in its version, as `AWS_Lambda_java21` or `AWS_Lambda_nodejs22.x` does.
fn is_managed_runtime(execution_env: &str) -> bool {
    execution_env.starts_with("AWS_Lambda_") && execution_env.contains(|letter: char| letter.is_ascii_digit())
}

/// Some clients read the handler's name only from `_HANDLER`. On a `provided` runtime the inherited one is the
/// worker's own, such as `bootstrap`, so a name on the command line comes first.
fn handler(arguments: &[String], inherited: Option<String>, is_managed: bool) -> String {
    let last = arguments.last().cloned().unwrap_or_default();
    let names_a_handler = last.contains('.') && !last.starts_with('-') && !Path::new(&last).exists();
    match inherited {
        Some(inherited) if is_managed || !names_a_handler => inherited,
        _ => last,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_lines_handler_comes_before_an_inherited_one_except_on_a_managed_runtime() {
        for (last, inherited, execution_env, expected) in [
            ("app.handler", None, "", "app.handler"),
            ("app.handler", Some("bootstrap"), "", "app.handler"),
            ("app.handler", Some("rust.handler"), "AWS_Lambda_rapid", "app.handler"),
            ("Cargo.toml", Some("app.handler"), "", "app.handler"),
            ("awslambdaric", Some("app.handler"), "", "app.handler"),
            ("lambdainternal.AWSLambda", Some("shop.App::run"), "AWS_Lambda_java21", "shop.App::run"),
        ] {
            let found = handler(&[last.to_owned()], inherited.map(str::to_owned), is_managed_runtime(execution_env));
            assert_eq!(found, expected, "{last} with {inherited:?}");
        }
    }
}

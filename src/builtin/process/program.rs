//! Finding a command's or a runtime's program at start, so that one that can't run claims no task.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::telemetry::inside_lambda;

/// As much of a script's first line as Linux reads.
const FIRST_LINE_BYTES: u64 = 256;

pub(crate) struct Program {
    pub(crate) path: PathBuf,
    pub(crate) arguments: Vec<String>,
}

impl Program {
    pub(crate) fn find(command_line: &str) -> Result<Self, String> {
        let mut words =
            shlex::split(command_line).ok_or("close its quotes, and don't end it with a backslash")?.into_iter();
        let name = words.next().ok_or("name a program")?;
        let path = in_layer(&name).or_else(|| which::which(&name).ok()).ok_or_else(|| not_found(&name))?;
        require_interpreter(&path)?;
        Ok(Self { path, arguments: words.collect() })
    }
}

/// Lambda puts a layer's `bin` last on the PATH, where a system program of the same name would hide the user's.
fn in_layer(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").filter(|_| inside_lambda() && !name.contains('/'))?;
    let layer = std::env::split_paths(&path).find(|folder| folder.ends_with("opt/bin"))?;
    which::which(layer.join(name)).ok()
}

fn not_found(name: &str) -> String {
    match (Path::new(name).is_file(), name.contains('/')) {
        (true, true) => format!("{name:?} is not executable; run chmod +x on it, or put its interpreter first"),
        (true, false) => format!("{name:?} is not on PATH; write it as \"./{name}\""),
        (false, _) => format!(
            "there is no program {name:?}; give its path, or a name on PATH. No shell reads the command, \
             so for pipes, ~ and variables write sh -c '…'"
        ),
    }
}

/// The system says only "no such file" or "bad format" of these, and only once a task has been taken.
fn require_interpreter(script: &Path) -> Result<(), String> {
    let mut start = Vec::new();
    // A program need not be readable.
    let _ = File::open(script).and_then(|file| file.take(FIRST_LINE_BYTES).read_to_end(&mut start));
    let start = String::from_utf8_lossy(&start);
    let first_line = start.split('\n').next().unwrap_or_default();
    if start.starts_with("\u{feff}#!") || (start.starts_with("#!") && first_line.contains('\r')) {
        return Err(format!(
            "{script:?} has CR line endings or a byte-order mark; save it as plain UTF-8 with LF line endings"
        ));
    }
    let Some(words) = first_line.strip_prefix("#!") else {
        let is_text = !start.is_empty() && !start.contains('\0');
        return if is_text {
            Err(format!("{script:?} has no #! line; start it with one, like #!/bin/sh"))
        } else {
            Ok(())
        };
    };
    let interpreter = match words.split_whitespace().collect::<Vec<_>>()[..] {
        [env, name, ..] if env.ends_with("/env") && !name.starts_with('-') && !name.contains('=') => name,
        [path, ..] => path,
        [] => "",
    };
    let missing =
        |_| format!("{script:?} needs {interpreter:?}, which is not installed here; install it, or change the #! line");
    which::which(interpreter).map(drop).map_err(missing)
}

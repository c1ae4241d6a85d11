//! A folder of its own for a command's task, or for a runtime's process.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Once;

use tempfile::TempDir;
use tracing::warn;

const PREFIX: &str = "sfn-task-";

pub(crate) fn new_folder() -> io::Result<TempDir> {
    new_folder_in(&std::env::temp_dir())
}

pub(crate) fn new_folder_in(parent: &Path) -> io::Result<TempDir> {
    tempfile::Builder::new().prefix(&format!("{PREFIX}{}-", std::process::id())).tempdir_in(parent)
}

/// Tries a folder out. The error says what is wrong, and the fix.
pub(crate) fn require_folders() -> Result<(), String> {
    let tried = new_folder().and_then(|folder| fs::write(folder.path().join("probe"), "-"));
    tried.map_err(|error| no_folder(&error))
}

pub(crate) fn no_folder(error: &io::Error) -> String {
    format!(
        "the worker can't create temporary folders for tasks in {:?} ({error}); set TMPDIR to a writable folder that \
         has room",
        std::env::temp_dir()
    )
}

/// Lambda keeps `/tmp` when it restarts a process that was killed.
pub(crate) fn remove_leftovers() {
    static ONCE: Once = Once::new();
    let is_abandoned = |name: &str| {
        let owner: u32 = name.strip_prefix(PREFIX)?.split('-').next()?.parse().ok()?;
        Some(owner == std::process::id() || !Path::new(&format!("/proc/{owner}")).exists())
    };
    ONCE.call_once(|| {
        let entries = fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_str().and_then(is_abandoned) == Some(true))
            .for_each(|it| remove(&it.path()));
    });
}

/// This blocks for as long as the folder is large.
pub(super) fn remove(folder: &Path) {
    let removed = fs::remove_dir_all(folder).or_else(|_| {
        make_writable(folder);
        fs::remove_dir_all(folder)
    });
    if let Err(error) = removed
        && error.kind() != io::ErrorKind::NotFound
    {
        warn!(%error, "a process's temporary folder could not be removed");
    }
}

/// Links are not followed, so nothing outside the folder changes.
fn make_writable(folder: &Path) {
    let mut folders = vec![folder.to_owned()];
    while let Some(folder) = folders.pop() {
        if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            // Removing it will say what is wrong.
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
            folders.extend(fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
}

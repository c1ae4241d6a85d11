//! `worker/`: the worker's own template, as a user's project nests it. Its files are part of the binary.

use std::fs;
use std::path::{Path, PathBuf};

use super::error::CliResult;
use crate::adopt::WORKERS_TEMPLATE;

pub(super) const ZIP: &str = "worker/function.zip";

/// Each file's place in the project, and its content. The zip is among them only if this binary came with it.
pub(super) fn files() -> CliResult<Vec<(&'static str, Vec<u8>)>> {
    let template = without_build_steps(include_str!("../../template.yaml"));
    let texts = [
        (WORKERS_TEMPLATE, template.as_str()),
        ("worker/deploy/sam/monitoring.yaml", include_str!("../../deploy/sam/monitoring.yaml")),
        ("worker/statemachines/job.asl.json", include_str!("../../statemachines/job.asl.json")),
        ("worker/statemachines/release.asl.json", include_str!("../../statemachines/release.asl.json")),
        ("worker/statemachines/sample.asl.json", include_str!("../../statemachines/sample.asl.json")),
        ("worker/commands/bin/.keep", ""),
    ];
    let mut files = Vec::from_iter(texts.map(|(name, text)| (name, text.as_bytes().to_vec())));
    if let Some(zip) = installed_zip() {
        files.push((ZIP, fs::read(&zip).map_err(|error| format!("can't read {zip:?}: {error}"))?));
    }
    Ok(files)
}

/// The template as `scripts/dist` ships it: with a built zip, and no resource's `Metadata`.
fn without_build_steps(template: &str) -> String {
    let mut is_metadata = false;
    let lines = template.split_inclusive('\n').filter(|line| {
        is_metadata = *line == "    Metadata:\n" || (is_metadata && *line != "    Properties:\n");
        !is_metadata
    });
    String::from_iter(lines).replace("CodeUri: .\n", "CodeUri: function.zip\n")
}

/// The worker's function, if this binary came in the wheel, which puts that beside it.
pub(super) fn installed_zip() -> Option<PathBuf> {
    let binary = std::env::current_exe().ok()?.canonicalize().ok()?;
    let zip = binary.parent()?.parent()?.join("share/sfn-activity-worker/function-x86_64.zip");
    zip.is_file().then_some(zip)
}

/// The commands that build the zip from source, when they are run in the user's project.
pub(super) fn zip_commands() -> CliResult<String> {
    let manifest = format!("{}/Cargo.toml", source());
    Ok(format!(
        "cargo lambda build --release --x86-64 --output-format zip --lambda-dir .aws-sam --manifest-path {}\n\
         mv .aws-sam/sfn-activity-worker/bootstrap.zip {ZIP}\n",
        shlex::try_quote(&manifest)?
    ))
}

/// The folder that this binary was built from. If that is gone, a clone beside the new project is the best guess.
pub(super) fn source() -> &'static str {
    let built_from = env!("CARGO_MANIFEST_DIR");
    if Path::new(built_from).join("src/lib.rs").exists() { built_from } else { "../sfn-activity-worker" }
}

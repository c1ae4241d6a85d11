//! Imports point down: a folder of `src` uses only those that `lib.rs` declares after it.

use std::fs;
use std::path::{Path, PathBuf};

fn source_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(Some(path.to_owned()).filter(|path| path.extension().is_some_and(|end| end == "rs"))),
    }
}

fn folders_from_the_top() -> Vec<&'static str> {
    let declared = include_str!("../../src/lib.rs").lines().map(|line| line.trim_start_matches("pub "));
    declared.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect()
}

/// The paths in `code` that reach past its folder to anything but the `allowed` ones. `depth` is
/// how many modules lie between the code and the crate's root.
fn bad_imports(code: &str, depth: usize, allowed: &[&str]) -> Vec<String> {
    let (code, tests) = code.split_once("\nmod tests {").unwrap_or((code, ""));
    let mut bad = Vec::new();
    for (code, depth) in [(code, depth), (tests, depth + 1)] {
        for line in code.lines().filter(|line| !line.trim_start().starts_with("//")) {
            let roots = ["crate::".to_owned(), "super::".repeat(depth)];
            let mut paths = roots.iter().flat_map(|root| line.split(root.as_str()).skip(1));
            let first = |path: &str| path.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect::<String>();
            if paths.any(|path| !allowed.contains(&first(path).as_str())) {
                bad.push(line.trim().to_owned());
            }
        }
    }
    bad
}

#[test]
fn every_import_points_down_by_its_own_path() {
    let folders = folders_from_the_top();
    for (index, folder) in folders.iter().enumerate().filter(|(_, folder)| **folder != "tests") {
        for file in files(&source_folder().join(folder)) {
            let depth = file.strip_prefix(source_folder()).unwrap().iter().filter(|part| *part != "mod.rs").count();
            let bad = bad_imports(&fs::read_to_string(&file).unwrap(), depth, &folders[index..]);
            assert!(bad.is_empty(), "{file:?} may use only {:?}, and has {bad:?}", &folders[index..]);
        }
    }
}

#[test]
fn no_file_lies_beside_lib_and_main() {
    let folders = folders_from_the_top();
    for entry in fs::read_dir(source_folder()).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(["lib.rs", "main.rs"].iter().chain(&folders).any(|known| *known == name), "move {name} into a folder");
    }
}

#[test]
fn the_check_notices_each_way_up() {
    for line in
        ["use crate::worker::Worker;", "use crate::Error;", "use crate::{model::Arn};", "super::super::worker::x()"]
    {
        assert_eq!(bad_imports(line, 2, &["model"]), [line]);
    }
    assert!(bad_imports("use crate::model::Arn;\nuse super::Own;\n/// [crate::Worker]", 2, &["model"]).is_empty());
}

#[test]
fn no_imports_go_in_a_circle_inside_admission() {
    let name_of = |file: &PathBuf| {
        let module = if file.ends_with("mod.rs") { file.parent().unwrap() } else { file };
        module.file_stem().unwrap().to_str().unwrap().to_owned()
    };
    let files = files(&source_folder().join("admission"));
    let mut left = Vec::from_iter(files.iter().map(|file| (name_of(file), fs::read_to_string(file).unwrap())));
    left.retain(|(name, _)| !["admission", "tests"].contains(&name.as_str()));
    let imports = |code: &str, name: &str| {
        let mut lines = code.lines().filter(|line| line.starts_with("use super::"));
        lines.any(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name))
    };
    // Take away each file that imports none of those that are left.
    while let Some(leaf) = left.iter().position(|(_, code)| !left.iter().any(|(name, _)| imports(code, name))) {
        left.remove(leaf);
    }
    assert_eq!(Vec::from_iter(left.iter().map(|(name, _)| name.as_str())), [""; 0]);
}

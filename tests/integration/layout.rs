//! Imports point down: a folder of `src` uses only those that `lib.rs` declares after it. Inside a folder, no imports go
//! in a circle.

use std::collections::{BTreeMap, BTreeSet};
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

/// Each module of a folder, with the others that it imports from. The folder's own file is `mod`.
type Imports = BTreeMap<String, BTreeSet<String>>;

fn without_comments_and_tests(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("\nmod tests {").next().unwrap();
    Vec::from_iter(code.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n")
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that follows `prefix`, also where the paths are in braces.
fn names_after<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for (position, _) in code.match_indices(prefix).filter(|(position, _)| !code[..*position].ends_with("::")) {
        let rest = &code[position + prefix.len()..];
        let paths = match rest.strip_prefix('{') {
            Some(list) => Vec::from_iter(list.split(';').next().unwrap().split(',')),
            None => vec![rest],
        };
        names.extend(paths.into_iter().filter_map(|path| words(path).next()).filter(|name| *name != "super"));
    }
    names
}

fn imports_inside(folder: &Path) -> Imports {
    let name_of = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let modules = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    let mut defined_in = BTreeMap::from_iter(modules.iter().map(|module| (name_of(module), name_of(module))));
    let mut imports = Imports::new();

    // A name that `mod.rs` only passes on belongs to the module that defines it.
    let own_code = without_comments_and_tests(&folder.join("mod.rs"));
    let is_passed_on = |statement: &&str| statement.contains("pub use ") || statement.contains(") use ");
    let (passed_on, own): (Vec<_>, Vec<_>) = own_code.split(';').partition(is_passed_on);
    for statement in passed_on {
        let mut names = words(statement).skip_while(|word| *word != "use").skip(1).filter(|word| *word != "self");
        let module = names.next().unwrap();
        names.for_each(|name| _ = defined_in.entry(name.to_owned()).or_insert(module.to_owned()));
    }
    let own = own.join(";");
    let is_used = |name: &&String| {
        let is_type = name.starts_with(char::is_uppercase) && words(&own).any(|word| word == *name);
        is_type || [" ", "(", "<"].iter().any(|before| own.contains(&format!("{before}{name}::")))
    };
    imports.insert("mod".to_owned(), defined_in.keys().filter(is_used).map(|name| defined_in[name].clone()).collect());

    let in_src = folder.strip_prefix(source_folder()).unwrap().to_str().unwrap();
    let from_root = format!("crate::{}::", in_src.replace(std::path::MAIN_SEPARATOR, "::"));
    for module in modules.iter().filter(|module| !["mod", "tests"].contains(&name_of(module).as_str())) {
        let mut used = BTreeSet::new();
        for file in files(module) {
            let depth = file.strip_prefix(folder).unwrap().iter().filter(|part| *part != "mod.rs").count();
            let code = without_comments_and_tests(&file);
            let names = [names_after(&code, &"super::".repeat(depth)), names_after(&code, &from_root)].concat();
            used.extend(names.into_iter().map(|name| defined_in.get(name).map_or("mod", String::as_str).to_owned()));
        }
        used.remove(&name_of(module));
        imports.insert(name_of(module), used);
    }
    imports
}

/// Takes away each module that imports none of those that are left. The rest are in a circle, or lead to one.
fn circles(mut imports: Imports) -> Imports {
    while let Some((leaf, _)) = imports.iter().find(|(_, used)| !used.iter().any(|name| imports.contains_key(name))) {
        imports.remove(&leaf.clone());
    }
    imports
}

#[test]
fn no_imports_go_in_a_circle_inside_a_folder() {
    let mod_files = files(&source_folder()).into_iter().filter(|file| file.ends_with("mod.rs"));
    let is_product = |file: &PathBuf| !file.strip_prefix(source_folder()).unwrap().iter().any(|part| part == "tests");
    for file in mod_files.filter(is_product) {
        let folder = file.parent().unwrap();
        assert_eq!(circles(imports_inside(folder)), Imports::new(), "in {folder:?}");
    }
}

#[test]
fn the_check_notices_a_circle_through_a_name_that_is_passed_on() {
    let mut imports = imports_inside(&source_folder().join("admission"));
    assert!(imports["queue"].contains("lanes"));
    imports.entry("lanes".to_owned()).or_default().insert("queue".to_owned());
    assert!(circles(imports).contains_key("lanes"));
    assert!(imports_inside(&source_folder().join("jobs"))["counted"].contains("open"));
}

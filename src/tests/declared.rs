//! Holds everything that names a setting against the one list that declares them.

use std::collections::BTreeSet;

use crate::config::settings::{ALL, Declared, Scope, per_activity};

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn words(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').collect()
}

#[track_caller]
fn assert_each_activity_setting(is_there: impl Fn(&Declared) -> bool, fix: &str) {
    let missing = Vec::from_iter(per_activity().filter(|setting| !is_there(setting)).map(|setting| setting.variable));
    assert!(missing.is_empty(), "{missing:?}: {fix}");
}

#[test]
fn the_docs_have_a_row_for_each_setting_with_its_default_in_the_table_of_its_scope() {
    let page = read("docs/reference/settings.md");
    let (for_worker, for_activity) = page.split_once("## For each activity").unwrap();
    for setting in ALL {
        let table = if setting.scope == Scope::Worker { for_worker } else { for_activity };
        let start = format!("| `{}` |", setting.variable);
        let row = table.lines().find_map(|line| line.strip_prefix(&start));
        let row = row.unwrap_or_else(|| panic!("add a row for {} to docs/reference/settings.md", setting.variable));
        let documented = row.split(['|', ',']).next().unwrap().trim().trim_matches('`');
        assert!(setting.default.is_empty() || documented == setting.default, "{start}{row}");
    }
}

#[test]
fn every_setting_of_an_activity_has_a_setter() {
    let setters = read("src/worker/setters.rs") + &read("src/worker/activity.rs");
    let is_set = |setting: &Declared| setters.contains(&format!("settings::{},", setting.key().to_uppercase()));
    assert_each_activity_setting(is_set, "add a setter to src/worker/setters.rs");
}

#[test]
fn every_setting_of_an_activity_is_reachable_from_each_deployment() {
    let sam = read("template.yaml");
    let is_in_sam = |setting: &Declared| sam.contains(&format!(" {}: !", setting.variable));
    assert_each_activity_setting(is_in_sam, "add a parameter and its variable to template.yaml");

    // A deployment sets what it creates itself, such as the bucket, for the whole worker.
    let terraform = read("deploy/terraform/activities.tf") + &read("deploy/terraform/main.tf");
    let is_in_terraform = |setting: &Declared| {
        let is_attribute = |line: &str| line.split_once('=').is_some_and(|(name, _)| name.trim() == setting.key());
        terraform.lines().any(is_attribute) || terraform.contains(setting.variable)
    };
    assert_each_activity_setting(is_in_terraform, "add a key to `unset_activity` in deploy/terraform/activities.tf");

    let cdk = read("deploy/cdk/src/options.ts") + &read("deploy/cdk/src/worker.ts");
    let is_in_cdk =
        |setting: &Declared| cdk.contains(&format!(" {}: ", setting.key())) || cdk.contains(setting.variable);
    assert_each_activity_setting(is_in_cdk, "add an option and its key to deploy/cdk/src/options.ts");
}

#[test]
fn no_deployment_and_no_page_of_settings_names_a_variable_that_is_not_declared() {
    let files = ["docs/reference/settings.md", "template.yaml", "deploy/terraform/main.tf", "deploy/cdk/src/worker.ts"];
    for path in files {
        let text = read(path);
        for name in words(&text).into_iter().filter(|word| word.starts_with("WORKER_") && *word != "WORKER_") {
            assert!(ALL.iter().any(|setting| setting.variable == name), "{path} names {name}");
        }
    }
}

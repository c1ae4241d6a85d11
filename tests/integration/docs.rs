//! The manual's links and the alarms' descriptions lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{path:?}: {error}"))
}

fn manual() -> Vec<PathBuf> {
    let pages = fs::read_dir(in_project("docs")).unwrap().map(|entry| entry.unwrap().path());
    pages.chain([in_project("README.md")]).collect()
}

fn headings(page: &Path) -> Vec<String> {
    let text = read(page);
    let headings = text.lines().filter(|line| line.starts_with('#'));
    headings.map(|line| line.trim_start_matches(['#', ' ']).to_owned()).collect()
}

#[test]
fn the_readme_shows_the_set_up_that_init_prints() {
    let readme = read(&in_project("README.md"));
    let first_screen = Vec::from_iter(readme.lines().take(30));
    let printed = read(&in_project("deploy/starters/worker.yaml"));
    for line in printed.lines().filter(|line| !line.trim().starts_with('#')) {
        assert!(first_screen.contains(&line), "{line}");
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let examples = fs::read_dir(in_project("examples")).unwrap().map(|entry| entry.unwrap().path().join("README.md"));
    let anchor = |heading: &String| heading.to_lowercase().replace(['\'', ',', ':', '(', ')'], "").replace(' ', "-");
    for page in manual().into_iter().chain(examples.filter(|page| page.exists())) {
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("http")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let is_there = target.exists()
                && (fragment.is_empty() || headings(&target).iter().map(anchor).any(|it| it == fragment));
            assert!(is_there, "{page:?} links to {link}");
        }
    }
}

#[test]
fn each_alarm_names_an_entry_of_the_runbook() {
    let entries = headings(&in_project("docs/runbook.md"));
    let template = read(&in_project("deploy/sam/monitoring.yaml"));
    let descriptions = Vec::from_iter(template.lines().filter(|line| line.contains("AlarmDescription")));
    assert_eq!(descriptions.len(), template.matches("AWS::CloudWatch::Alarm").count());
    for description in descriptions {
        assert!(entries.iter().any(|entry| description.contains(&format!("See '{entry}'"))), "{description}");
    }
}

#[test]
fn every_template_that_users_copy_retains_its_activity() {
    let starters = ["worker.yaml", "template.yaml", "rust/template.yaml"].map(|name| format!("deploy/starters/{name}"));
    for path in starters.iter().map(String::as_str).chain(["README.md", "template.yaml"]) {
        let text = read(&in_project(path));
        let (_, activity) = text.split_once("Type: AWS::StepFunctions::Activity").unwrap();
        let (policies, _) = activity.split_once("Properties").unwrap();
        for policy in ["DeletionPolicy: RetainExceptOnCreate", "UpdateReplacePolicy: Retain"] {
            assert!(policies.contains(policy), "{path} lacks {policy}");
        }
    }
}

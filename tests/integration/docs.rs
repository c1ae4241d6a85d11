//! The manual agrees with itself and with the files that users copy. tests/e2e/test_manual.py runs its commands.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{path:?}: {error}"))
}

fn pages_in(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| pages_in(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|end| end == "md") => vec![path.to_owned()],
        Err(_) => Vec::new(),
    }
}

fn headings(page: &Path) -> Vec<String> {
    let text = read(page);
    let headings = text.lines().filter(|line| line.starts_with('#'));
    headings.map(|line| line.trim_start_matches(['#', ' ']).to_owned()).collect()
}

fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(|c: char| c.is_ascii_punctuation() && c != '-', "").replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let places =
        ["README.md", "CHANGELOG.md", "docs", "examples", "deploy/cdk/README.md", "deploy/terraform/README.md"];
    for page in places.map(in_project).iter().flat_map(|place| pages_in(place)) {
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("http")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let is_there =
                target.exists() && (fragment.is_empty() || headings(&target).iter().any(|it| anchor(it) == fragment));
            assert!(is_there, "{page:?} links to {link}");
        }
    }
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = read(&in_project("README.md"));
    for page in pages_in(&in_project("docs")) {
        let path = page.strip_prefix(in_project("")).unwrap();
        assert!(readme.contains(&format!("]({})", path.display())), "add {path:?} to the README's table");
    }
}

/// Without the rules' comments.
fn recommended_task() -> Value {
    let definition: Value = serde_json::from_str(&read(&in_project("statemachines/recommended.asl.json"))).unwrap();
    let mut task = definition["States"]["Work"].clone();
    for rule in task["Retry"].as_array_mut().unwrap() {
        rule.as_object_mut().unwrap().remove("Comment");
    }
    task
}

#[test]
fn the_readme_shows_the_recommended_task_whole() {
    let readme = read(&in_project("README.md"));
    let (_, from_block) = readme.split_once("```json\n").unwrap();
    let (block, _) = from_block.split_once("```").unwrap();
    assert_eq!(serde_json::from_str::<Value>(block).unwrap(), recommended_task());
}

#[test]
fn the_terraform_example_has_the_recommended_state_machine() {
    let [example, recommended] = ["deploy/terraform/examples/python/machine", "statemachines/recommended"]
        .map(|name| read(&in_project(&format!("{name}.asl.json"))));
    assert_eq!(example, recommended);
}

#[cfg(feature = "cli")]
#[test]
fn adopt_makes_the_recommended_task_of_one_that_has_no_rules() {
    use crate::common::{binary, run};
    use serde_json::json;

    let function = "arn:aws:lambda:us-east-1:123456789012:function:quote";
    let definition =
        json!({"StartAt": "Work", "States": {"Work": {"Type": "Task", "Resource": function, "End": true}}});
    let adopted = run(&mut binary(&["adopt", "-", "--state", "Work", "--retry-any-error"]), definition.to_string());
    let mut expected = recommended_task();
    // That one is the sample handler's own error.
    assert_eq!(expected["Retry"][3]["ErrorEquals"].as_array_mut().unwrap().remove(0), "InvalidOrder");
    assert_eq!(serde_json::from_str::<Value>(&adopted.stdout).unwrap()["States"]["Work"], expected);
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
    for path in starters.iter().map(String::as_str).chain(["template.yaml"]) {
        let text = read(&in_project(path));
        let (_, activity) = text.split_once("Type: AWS::StepFunctions::Activity").unwrap();
        let (policies, _) = activity.split_once("Properties").unwrap();
        for policy in ["DeletionPolicy: RetainExceptOnCreate", "UpdateReplacePolicy: Retain"] {
            assert!(policies.contains(policy), "{path} lacks {policy}");
        }
    }
}

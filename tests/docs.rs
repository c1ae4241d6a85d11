//! The manual stays short, and its links and the alarms' descriptions lead somewhere.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// All that a user with one vendor and one function has to read.
const FIRST_PAGES: [&str; 3] = ["README.md", "docs/tutorial.md", "docs/runbook.md"];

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

fn words(pages: &[PathBuf]) -> usize {
    pages.iter().map(|page| read(page).split_whitespace().count()).sum()
}

fn headings(page: &Path) -> Vec<String> {
    let text = read(page);
    let headings = text.lines().filter(|line| line.starts_with('#'));
    headings.map(|line| line.trim_start_matches(['#', ' ']).to_owned()).collect()
}

#[test]
fn the_first_pages_and_the_whole_manual_keep_to_their_lengths() {
    let [first, all] = [words(&FIRST_PAGES.map(in_project)), words(&manual())];
    assert!(first < 3_000 && all <= 14_666, "the first pages have {first} words, and the manual {all}");
}

#[test]
fn the_first_pages_need_at_most_six_settings() {
    let text = FIRST_PAGES.map(|page| read(&in_project(page))).concat();
    let template = read(&in_project("template.yaml"));
    let parameters = template.split("\nParameters:\n").nth(1).unwrap().split("\nRules:").next().unwrap();
    let names = parameters.lines().filter_map(|line| line.strip_prefix("  ")?.strip_suffix(':'));
    let parameters = names.filter(|name| text.contains(&format!("`{name}`")) || text.contains(&format!("{name}=")));
    let variables =
        text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter_map(|it| it.strip_prefix("WORKER_"));
    let settings = BTreeSet::from_iter(parameters.chain(variables).map(|name| name.replace('_', "").to_lowercase()));
    assert!((1..=6).contains(&settings.len()), "{settings:?}");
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

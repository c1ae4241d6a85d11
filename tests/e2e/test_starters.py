"""Each project from `init` runs as its README says, and is a valid template."""

import os
import re
from pathlib import Path

import pytest
from deploying import as_a_user, assert_checks_clean
from harness import run, shell_blocks


def init(language: str, tmp_path: Path) -> tuple[dict[str, str], Path]:
    user, project = as_a_user(dict(os.environ), tmp_path), tmp_path / "mine"
    run(["sfn-activity-worker", "init", project, "--language", language], user)
    return user, project


def assert_is_valid(user: dict[str, str], project: Path) -> None:
    run("sam validate --lint", user, project)
    assert_checks_clean(project / "template.yaml", user)


@pytest.mark.parametrize("language", ["python", "node"])
def test_a_lambda_handlers_project(language: str, tmp_path: Path) -> None:
    user, project = init(language, tmp_path)
    local = shell_blocks(project / "README.md")[0]
    assert re.search(r'"succeeded":20\b', run(local, user, project))
    assert_is_valid(user, project)


def test_the_rust_project_is_a_valid_template(tmp_path: Path) -> None:
    """test_manual.py builds it, runs it and deploys it."""
    assert_is_valid(*init("rust", tmp_path))

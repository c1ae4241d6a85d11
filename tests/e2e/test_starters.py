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


HABITS = {
    "python": (
        "handler/app.py",
        """
from decimal import Decimal

def handler(event, context):
    token = len(context.client_context.custom)
    return [open("data.txt").read(), Decimal("1.5"), context.function_name, token, event["x"]]
""",
        'app.py", line 6',
    ),
    "node": (
        "handler/app.mjs",
        """
import { readFileSync } from "node:fs";
export async function handler(event, context) {
  const token = Object.keys(context.clientContext.custom).length;
  return [readFileSync("data.txt", "utf8"), 1.5, context.functionName, token, event.x.valueOf()];
}
""",
        "app.mjs:5",
    ),
}


@pytest.mark.parametrize("language", HABITS)
def test_the_local_script_gives_a_handler_what_lambda_would_and_shows_where_it_threw(
    language: str, tmp_path: Path
) -> None:
    user, project = init(language, tmp_path)
    file, source, place = HABITS[language]
    (project / file).write_text(source)
    (project / "handler/data.txt").write_text("beside it")
    (project / "tasks.jsonl").write_text('{"x": 7}\n{}')
    invoke = shell_blocks(project / "README.md")[0].splitlines()[-1]
    printed = run(f"WORKER_PASS_TOKEN=true {invoke} 2>&1", user, project)
    assert re.search(r'-> \["beside it", ?1.5, ?"sample", ?1, ?7\]', printed), printed
    assert place in printed

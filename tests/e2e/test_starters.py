"""Each project from `init` runs as its README says, and is a valid template."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from deploying import as_a_user, assert_checks_clean
from harness import building, free_port, is_listening, process, run, shell_blocks, wait_until
from template import ROOT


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
    local, deploy, _ = shell_blocks(project / "README.md")
    run(deploy.splitlines()[0], user, project)
    assert re.search(r'"succeeded":20\b', run(local, user, project))
    assert_is_valid(user, project)


@building()
def test_each_way_of_running_the_rust_project_uses_its_handler(tmp_path: Path) -> None:
    user, project = init("rust", tmp_path)
    user |= {"PATH": os.environ["PATH"], "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))}
    assert_is_valid(user, project)
    # With the same versions and the tests' feature of Tokio, the dependencies are built once.
    shutil.copy(ROOT / "Cargo.lock", project)
    run("cargo add --offline tokio --features test-util", user, project)
    here, serve, invoke, through_lambda, _, _ = shell_blocks(project / "README.md")
    printed = run(here, user, project)
    assert "1 passed" in printed
    assert '{"cents":500}' in printed
    assert '"succeeded":20,' in printed

    # Only the ports differ from the README, since other tests run beside this one.
    port, lambdas_port = free_port(), free_port()
    settings = project / "events/local.env"
    settings.write_text(settings.read_text().replace(":8083", f":{port}"))
    watch, call = through_lambda.splitlines()
    # The handler refuses the second, which echo would not.
    (project / "tasks.jsonl").write_text('{"items": 1}\n{"items": 0}\n')

    def assert_drains(command: str) -> None:
        with process(["bash", "-c", f"cd '{project}'; {serve.strip()} --port {port}"], tmp_path / "local.log", user):
            wait_until(lambda: "The stand-in serves" in (tmp_path / "local.log").read_text(), 900)
            summary = json.loads(run(command, user, project))
        assert (summary["succeeded"], summary["failed"]) == (1, 1)

    assert_drains(invoke)
    with process(["bash", "-c", f"cd '{project}'; {watch} --invoke-port {lambdas_port}"], tmp_path / "watch.log", user):
        wait_until(lambda: is_listening(lambdas_port), 900)
        assert_drains(f"{call} --invoke-port {lambdas_port}")

"""The Terraform module, really applied."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pytest
from deploying import DIST, KEPT, SETTINGS, assert_alarms_are_sams, assert_checks_clean, last_release, without_rust
from harness import run
from ministack_stack import TIMED_HANDLER, Ministack, zipped
from template import ROOT

MODULE = ROOT / "deploy/terraform"


class Example:
    def __init__(self, ministack: Ministack, folder: Path, name: str) -> None:
        self.module = shutil.copytree(MODULE, folder / "module", ignore=shutil.ignore_patterns(".terraform*"))
        self.folder = self.module / "examples" / name
        # For a bucket's tags, the provider puts the account before the host's name. The proxy keeps that on loopback.
        settings = f'skip_metadata_api_check = true\nhttp_proxy = "{ministack.environment["AWS_ENDPOINT_URL"]}"'
        (self.folder / "provider.tf").write_text(f'provider "aws" {{\n{settings}\n}}\n')
        self.user = without_rust(ministack.shell)
        self.user["TF_VAR_function_zip"] = str(DIST / "function-x86_64.zip")
        self.user["TF_VAR_handler_zip"] = str(zipped(folder / "handler.zip", {"app.py": TIMED_HANDLER}))
        self.tofu("init")

    def tofu(self, arguments: str) -> str:
        return run(f"TF_CLI_ARGS=-no-color tofu {arguments}", self.user, self.folder)

    def plan(self) -> Path:
        self.tofu("plan -out plan")
        (self.folder / "plan.json").write_text(self.tofu("show -json plan"))
        return self.folder / "plan.json"

    def outputs(self) -> tuple[str, str]:
        return self.tofu("output -raw machine_arn"), self.tofu("output -raw worker")

    def replace(self, old: str, new: str) -> None:
        main = self.folder / "main.tf"
        assert old in main.read_text()
        main.write_text(main.read_text().replace(old, new))

    def use_module(self, source: Path) -> None:
        for file in self.module.glob("*.tf"):
            file.unlink()
        for file in source.glob("*.tf"):
            shutil.copy(file, self.module)


def test_terraform(ministack: Ministack, tmp_path: Path) -> None:
    example = Example(ministack, tmp_path, "python")
    assert_checks_clean(example.plan(), example.user)
    example.tofu("apply plan")
    assert "logs:PutLogEvents" in ministack.grants("quotes-handler")
    # The scenario leaves objects in the bucket.
    ministack.play_scenario(
        *example.outputs(),
        lambda: example.tofu(
            "apply -auto-approve -var concurrency=1 -var payload_retention_days=30 -var force_destroy=true"
        ),
        lambda: example.tofu("destroy -auto-approve"),
    )


def test_terraform_updates_a_stack_of_the_last_release(ministack: Ministack, tmp_path: Path) -> None:
    example, apply = Example(ministack, tmp_path, "python"), "apply -auto-approve -var payload_retention_days=30"
    example.replace(
        "function         = aws_lambda_function.handler.arn", f'state_machine = "{ministack.create_job_machine()}"'
    )
    example.use_module(last_release(tmp_path) / "deploy/terraform")
    example.tofu(apply)
    example.use_module(MODULE)
    ministack.assert_update_keeps_data(*example.outputs(), lambda: example.tofu(apply))
    assert {f"module.worker.{address}" for address in KEPT["terraform"]} <= set(example.tofu("state list").split())


def test_a_plan_takes_the_good_settings_and_refuses_the_bad_ones(ministack: Ministack, tmp_path: Path) -> None:
    example, modules = Example(ministack, tmp_path, "python"), {}
    for number, case in enumerate(SETTINGS):
        given = {"activities": {"quote": case["activity"]}, "limits": case.get("limits", {})}
        modules[f"case{number}"] = {"source": "../..", "name": f"case{number}", "function_zip": "unused", **given}
    (example.folder / "cases.tf.json").write_text(json.dumps({"module": modules}))
    example.tofu("init")
    plan = ["tofu", "plan", "-json", *(f"-target=module.{name}.terraform_data.checks" for name in modules)]
    printed = subprocess.run(plan, env=example.user, cwd=example.folder, capture_output=True, text=True).stdout
    errors = [it["diagnostic"] for it in map(json.loads, printed.splitlines()) if it["@level"] == "error"]
    assert {error["summary"] for error in errors} == {"Resource precondition failed"}, errors
    refused = set(re.findall(r"The settings of case(\d+) can't work", json.dumps([it["detail"] for it in errors])))
    assert [case["why"] for number, case in enumerate(SETTINGS) if case["good"] == (str(number) in refused)] == []


def test_terraform_deploys_25_activities(ministack: Ministack, tmp_path: Path) -> None:
    example = Example(ministack, tmp_path, "many")
    example.tofu("apply -auto-approve")
    ministack.play_many_activities(*example.outputs())


def test_a_plan_refuses_what_could_not_work_and_has_sams_alarms(ministack: Ministack, tmp_path: Path) -> None:
    example = Example(ministack, tmp_path, "python")
    with pytest.raises(AssertionError, match="concurrency is a whole number"):
        example.tofu("plan -var concurrency=0")
    with pytest.raises(AssertionError, match="705 file descriptors"):
        example.tofu("plan -var concurrency=704")

    example.replace("  activities = {", "  alarm_actions = []\n  activities = {")
    [worker] = json.loads(example.plan().read_text())["planned_values"]["root_module"]["child_modules"]
    alarms = [it["values"] for it in worker["resources"] if it["type"] == "aws_cloudwatch_metric_alarm"]
    assert_alarms_are_sams([as_in_cloudformation(alarm) for alarm in alarms])

    example.replace("tasks_per_second", "tasks_a_second")
    with pytest.raises(AssertionError, match="unknown key tasks_a_second"):
        example.tofu("plan")


def as_in_cloudformation(fields: dict[str, Any]) -> dict[str, Any]:
    renamed = {name.title().replace("_", ""): value for name, value in fields.items()}
    renamed["Dimensions"] = [{"Name": name} for name in fields.get("dimensions") or []]
    renamed["Metrics"] = []
    for query in fields.get("metric_query", []):
        metrics = map(as_in_cloudformation, query["metric"])
        stats = [{"MetricStat": {"Metric": it, "Stat": it["Stat"], "Period": it["Period"]}} for it in metrics]
        renamed["Metrics"] += stats or [{"Expression": query["expression"]}]
    return renamed

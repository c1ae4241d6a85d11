"""The wheel, SAM and cargo-lambda, really deployed."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from deploying import DIST, RELEASED, assert_checks_clean, delete, unzipped_template, wait_for, without_rust
from harness import WORKER, StepFunctions, run, shell_blocks, wait_until
from ministack_stack import TIMED_HANDLER, Ministack
from samcli.yamlhelper import yaml_parse
from template import ROOT, Template

RELEASED_TEMPLATE = ROOT / "tests/stored/template-0.1.0.yaml"


def as_a_user(shell: dict[str, str], folder: Path) -> dict[str, str]:
    """The binary is installed, and there is no Rust on PATH."""
    (folder / "bin").mkdir()
    shutil.copy(WORKER, folder / "bin/sfn-activity-worker")
    user = without_rust(shell)
    return {**user, "PATH": f"{folder / 'bin'}:{user['PATH']}"}


def test_the_wheel_and_sam_by_the_tutorial(ministack: Ministack, tmp_path: Path) -> None:
    user, project = without_rust(ministack.shell), tmp_path / "quotes"
    assert not any(shutil.which(tool, path=user["PATH"]) for tool in ["cargo", "rustc", "sfn-activity-worker"])
    install, init, local, deploy, start, operate, _delete = shell_blocks(ROOT / "docs/tutorial.md")
    # The later commands run in the shell that the first have set up.
    user["PATH"] = run(install + 'echo "$PATH"', user, tmp_path).splitlines()[-1]
    zips = Path(run(["sfn-activity-worker-dist"], user).strip())
    assert {"function-x86_64.zip", "layer-x86_64.zip"} <= {file.name for file in zips.iterdir()}
    run(init, user, tmp_path)
    assert '"received":20,"succeeded":20' in run(local, user, project)
    template = project / "template.yaml"
    assert_checks_clean(template, user)

    (project / "handler/app.py").write_text(TIMED_HANDLER)
    run(deploy, user, project)
    printed = run(start + operate, {**user, "AWS_ACCESS_KEY_ID": "operator"}, project)
    assert "1 activity Task(s), no problem" in printed
    outputs = ministack.outputs("quotes")
    started = ministack.client.list_executions(stateMachineArn=outputs["MachineArn"])["executions"]
    assert len(ministack.drain(outputs["WorkerName"], [it["executionArn"] for it in started])) == 20

    def update() -> None:
        template.write_text(
            template.read_text().replace("Concurrency: 3", 'Concurrency: 1\n        LargePayloads: "true"')
        )
        run(deploy, user, project)

    # `sam delete` can't read a nested template's URL on loopback, so this makes the call that it would.
    ministack.play_scenario(outputs["MachineArn"], outputs["WorkerName"], update, lambda: delete(ministack, "quotes"))


def test_sam_updates_a_stack_of_release_f683321_and_both_commands_find_an_unlisted_machine(
    ministack: Ministack, tmp_path: Path
) -> None:
    user, folder = without_rust(ministack.shell), unzipped_template(tmp_path)
    released = yaml_parse((RELEASED / "template.yaml").read_text().replace("CodeUri: .", "CodeUri: function.zip"))
    for resource in released["Resources"].values():
        resource.pop("Metadata", None)
    (folder / "released.json").write_text(json.dumps(released))
    deploy = "sam deploy --stack-name worker --resolve-s3 --capabilities CAPABILITY_IAM"
    deploy += " --parameter-overrides SharedLimits=true LargePayloads=true"
    run(f"{deploy} -t released.json", user, folder)
    outputs = ministack.outputs("worker")
    worker = outputs["FunctionName"]
    ministack.assert_update_keeps_data(outputs["SampleMachineArn"], worker, lambda: run(deploy, user, folder))

    ministack.operate("pause", "--worker", worker)
    wait_until(lambda: "lease:   free" in ministack.operate("status", "--worker", worker), 120)
    unlisted = ministack.create_machine(Template(ActivityArn=outputs["ActivityArn"]).definition("SampleMachine"))
    ministack.create_machine(json.dumps({"StartAt": "A", "States": {"A": {"Type": "Succeed"}}}))
    ministack.start(unlisted, {})
    wait_until(lambda: "waiting: 1 task(s)" in ministack.operate("status", "--worker", worker))
    assert f"unwatched: {unlisted}" in ministack.operate("status", "--worker", worker)
    assert "waiting: no task" in ministack.operate("status", "--no-search", "--worker", worker)
    checked = subprocess.run(
        [WORKER, "check", "--json", "--worker", worker], env=ministack.environment, capture_output=True
    )
    codes = {
        it["source"]: [finding["code"] for finding in it["findings"]] for it in json.loads(checked.stdout)["machines"]
    }
    assert (checked.returncode, codes) == (1, {outputs["SampleMachineArn"]: [], unlisted: ["unwatched"]})


def test_a_released_stack_updates_to_the_built_template_with_the_documented_command(
    ministack: Ministack, tmp_path: Path
) -> None:
    user, folder = without_rust(ministack.shell), unzipped_template(tmp_path)
    run("sha256sum --check SHA256SUMS", user, DIST)
    activity = ministack.client.create_activity(name="theirs")["activityArn"]
    machine = ministack.create_machine(Template(ActivityArn=activity).definition("SampleMachine"))
    (folder / "released.yaml").write_text(RELEASED_TEMPLATE.read_text().replace("CodeUri: .", "CodeUri: function.zip"))
    deploy = "sam deploy --stack-name worker --resolve-s3 --capabilities CAPABILITY_IAM"
    run(
        f"{deploy} -t released.yaml --parameter-overrides ActivityArn={activity} WatchArns={machine} PollMode=release",
        user,
        folder,
    )
    before = ministack.outputs("worker")

    [documented] = [block for block in shell_blocks(ROOT / "docs/deployment.md") if "rate(5 minutes)" in block]
    run(documented, user, folder)
    assert before.items() <= ministack.outputs("worker").items()
    assert "rate(5 minutes)" in [
        rule.get("ScheduleExpression") for rule in ministack.connect("events").list_rules()["Rules"]
    ]
    # With an existing activity and no handler, echo answers nothing unless it is asked to.
    run(f"{deploy} --parameter-overrides Echo=true", user, folder)
    assert ministack.drain(before["FunctionName"], [ministack.start(machine, {"value": 1})]) == [
        {"result": "SUCCESS", "echo": 1}
    ]


def test_no_update_deletes_the_activity_and_the_alarms_deploy(sfn: StepFunctions) -> None:
    """LocalStack has the activity and these alarms, but no Lambda, so it gets those parts of the templates."""
    formation = sfn.connect("cloudformation")

    def deploy(verb: str, path: Path, **parameters: str) -> None:
        source = yaml_parse(path.read_text())
        part = {
            "Parameters": {"ActivityArn": source["Parameters"]["ActivityArn"]},
            "Conditions": {"CreatesActivity": source["Conditions"]["CreatesActivity"]},
            "Resources": {
                "Activity": source["Resources"]["Activity"],
                "Other": {"Type": "AWS::CloudFormation::WaitConditionHandle"},
            },
        }
        values = [{"ParameterKey": name, "ParameterValue": value} for name, value in parameters.items()]
        getattr(formation, f"{verb}_stack")(StackName="kept", TemplateBody=json.dumps(part), Parameters=values)
        wait_for(formation, "kept")

    deploy("create", ROOT / "template.yaml")
    [created] = [it for it in sfn.client.list_activities(maxResults=1000)["activities"] if it["name"] == "kept"]
    deploy("update", ROOT / "template.yaml", ActivityArn=created["activityArn"])
    assert sfn.client.describe_activity(activityArn=created["activityArn"])["creationDate"] == created["creationDate"]

    released, today = yaml_parse(RELEASED_TEMPLATE.read_text()), Template().source
    assert all(
        released["Resources"]["Activity"][field] == today["Resources"]["Activity"][field]
        for field in ["Type", "Condition", "Properties"]
    )
    assert all(today["Parameters"][name]["Default"] == spec["Default"] for name, spec in released["Parameters"].items())
    assert released["Outputs"].keys() <= today["Outputs"].keys()
    assert (
        released["Resources"].keys()
        <= today["Resources"].keys() | Template(Alarms="true").monitoring().source["Resources"].keys()
    )

    given = Template(
        AlarmTopicArn="arn:aws:sns:us-east-1:000000000000:alarms", ActivityArn=created["activityArn"]
    ).properties("Monitoring")["Parameters"]
    values = [{"ParameterKey": name, "ParameterValue": value} for name, value in given.items()]
    formation.create_stack(
        StackName="alarms", TemplateBody=(ROOT / "deploy/sam/monitoring.yaml").read_text(), Parameters=values
    )
    wait_for(formation, "alarms")
    assert len(sfn.connect("cloudwatch").describe_alarms()["MetricAlarms"]) == 7


def test_cargo_lambda_deploy_as_documented(ministack: Ministack, tmp_path: Path) -> None:
    [documented] = [block for block in shell_blocks(ROOT / "docs/deployment.md") if "cargo lambda deploy" in block]
    activity = ministack.client.create_activity(name="theirs")["activityArn"]
    machine = ministack.create_machine(Template(ActivityArn=activity).definition("SampleMachine"))
    role = ministack.connect("iam").create_role(RoleName="worker", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    given = {"ACTIVITY_ARN": activity, "ROLE_ARN": role, "MACHINE_ROLE_ARN": role, "TMPDIR": str(tmp_path)}
    run(documented, {**ministack.shell, **given})
    assert ministack.drain("sfn-activity-worker", [ministack.start(machine, {"value": 1})]) == [
        {"result": "SUCCESS", "echo": 1}
    ]


@pytest.mark.parametrize("language", ["python", "node", "rust"])
def test_each_project_from_init_runs_as_its_readme_says_and_is_a_valid_template(language: str, tmp_path: Path) -> None:
    user, project = as_a_user(dict(os.environ), tmp_path), tmp_path / "mine"
    run(["sfn-activity-worker", "init", project, "--language", language], user)
    local, deploy, _ = shell_blocks(project / "README.md")
    if language == "rust":
        # The same versions, so that the dependencies are built once.
        shutil.copy(ROOT / "Cargo.lock", project)
        user |= {
            "PATH": os.environ["PATH"],
            "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target")),
        }
    else:
        run(deploy.splitlines()[0], user, project)
    assert re.search(r'"succeeded":20\b', run(local, user, project))
    run("sam validate --lint", user, project)
    assert_checks_clean(project / "template.yaml", user)

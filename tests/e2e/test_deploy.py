"""The wheel and SAM, really deployed."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from deploying import (
    DIST,
    RECOMMENDED,
    as_a_user,
    assert_checks_clean,
    delete,
    last_release,
    python_project_of_last_release,
    unzipped_template,
    wait_for,
    without_rust,
    yaml_blocks,
)
from harness import WORKER, StepFunctions, most_at_once, run, shell_blocks, wait_until
from ministack_stack import ACTIONS, TIMED_HANDLER, Ministack, zipped
from samcli.yamlhelper import yaml_parse
from template import ROOT, Template


def test_the_wheel_and_sam_without_rust(ministack: Ministack, tmp_path: Path) -> None:
    user, project = without_rust(ministack.shell), tmp_path / "quotes"
    assert not any(shutil.which(tool, path=user["PATH"]) for tool in ["cargo", "rustc", "sfn-activity-worker"])
    install = shell_blocks(ROOT / "docs/reference/deployment.md")[0]
    # The later commands run in the shell that the first have set up.
    user["PATH"] = run(install + 'echo "$PATH"', user, tmp_path).splitlines()[-1]
    zips = Path(run(["sfn-activity-worker-dist"], user).strip())
    assert {"function-x86_64.zip", "layer-x86_64.zip"} <= {file.name for file in zips.iterdir()}
    run("sfn-activity-worker init quotes --language python", user, tmp_path)
    local, deploy, _ = shell_blocks(project / "README.md")
    assert '"received":20,"succeeded":20' in run(local, user, project)
    template = project / "template.yaml"
    assert_checks_clean(template, user)

    (project / "handler/app.py").write_text(TIMED_HANDLER)
    run(deploy, user, project)
    outputs = ministack.outputs("quotes")
    started = [ministack.start(outputs["MachineArn"], {"items": items}) for items in range(1, 21)]
    assert "1 activity Task(s), no problem" in ministack.operate("check", "--stack", "quotes")
    assert len(ministack.drain(outputs["WorkerName"], started)) == 20

    def update() -> None:
        template.write_text(
            template.read_text().replace("Concurrency: 3", 'Concurrency: 1\n        LargePayloads: "true"')
        )
        run(deploy, user, project)

    # `sam delete` can't read a nested template's URL on loopback, so this makes the call that it would.
    ministack.play_scenario(outputs["MachineArn"], outputs["WorkerName"], update, lambda: delete(ministack, "quotes"))


DEPLOY = "sam deploy --stack-name worker --resolve-s3 --capabilities CAPABILITY_IAM"
DEPLOY_PROJECT = "sam deploy --stack-name quotes --resolve-s3 --capabilities CAPABILITY_IAM CAPABILITY_AUTO_EXPAND"


def documented(words: str) -> str:
    [block] = [block for block in shell_blocks(ROOT / "docs/reference/deployment.md") if words in block]
    return block


def deploy_last_release(ministack: Ministack, tmp_path: Path, parameters: str) -> Path:
    """Its template, with today's worker. Returns the folder of today's template."""
    folder, released = unzipped_template(tmp_path), last_release(tmp_path)
    shutil.copy(folder / "function.zip", released)
    template = yaml_parse((released / "template.yaml").read_text().replace("CodeUri: .", "CodeUri: function.zip"))
    for resource in template["Resources"].values():
        resource.pop("Metadata", None)
    (released / "built.json").write_text(json.dumps(template))
    run(f"{DEPLOY} -t built.json --parameter-overrides {parameters}", without_rust(ministack.shell), released)
    return folder


def test_sam_updates_a_stack_of_the_last_release_and_both_commands_find_an_unlisted_machine(
    ministack: Ministack, tmp_path: Path
) -> None:
    parameters = f"LargePayloads=true StateMachine={ministack.create_job_machine()}"
    folder, user = deploy_last_release(ministack, tmp_path, parameters), without_rust(ministack.shell)
    outputs = ministack.outputs("worker")
    worker, sample = outputs["FunctionName"], outputs["SampleMachineArn"]
    update = f"{DEPLOY} --parameter-overrides {parameters} WatchArns={sample}"
    ministack.assert_update_keeps_data(sample, worker, lambda: run(update, user, folder))
    for running in ministack.client.list_executions(stateMachineArn=sample, statusFilter="RUNNING")["executions"]:
        ministack.client.stop_execution(executionArn=running["executionArn"])

    ministack.operate("pause", "--worker", worker)
    ministack.wait_for_free_leases("--worker", worker)
    unlisted = ministack.create_machine(
        Template(ActivityArn=outputs["ActivityArn"], CountDeferred="true").definition("JobSampleMachine")
    )
    ministack.create_machine(json.dumps({"StartAt": "A", "States": {"A": {"Type": "Succeed"}}}))
    ministack.start(unlisted, {})

    def waiting(*options: str) -> Any:
        status = json.loads(ministack.operate("status", "--json", *options, "--worker", worker))
        return status["activities"][0]["waiting"]["tasks"]

    wait_until(lambda: waiting() == 1)
    assert f"{unlisted} is not watched" in ministack.operate("status", "--worker", worker)
    assert waiting("--no-search") == 0
    checked = subprocess.run(
        [WORKER, "check", "--json", "--worker", worker], env=ministack.environment, capture_output=True
    )
    codes = {
        it["source"]: [finding["code"] for finding in it["findings"]] for it in json.loads(checked.stdout)["machines"]
    }
    assert (checked.returncode, codes) == (1, {outputs["SampleMachineArn"]: [], unlisted: ["unwatched"]})


def test_the_documented_command_updates_a_stack_of_the_last_release(ministack: Ministack, tmp_path: Path) -> None:
    user = without_rust(ministack.shell)
    run("sha256sum --check SHA256SUMS", user, DIST)
    code = zipped(tmp_path / "handler.zip", {"app.py": TIMED_HANDLER}).read_bytes()
    function = {"Runtime": "python3.13", "Handler": "app.handler", "Role": "arn:aws:iam::000000000000:role/handler"}
    ministack.functions.create_function(FunctionName="theirs", Code={"ZipFile": code}, Timeout=30, **function)
    folder = deploy_last_release(ministack, tmp_path, "Function=theirs Concurrency=3")
    before = ministack.outputs("worker")

    run(documented("rate(5 minutes)"), user, folder)
    executions = [ministack.start(before["SampleMachineArn"], {"items": 40}) for _ in range(15)]
    assert most_at_once([result["span"] for result in ministack.drain(before["FunctionName"], executions)]) == 3
    assert before.items() <= ministack.outputs("worker").items()
    assert "rate(5 minutes)" in [
        rule.get("ScheduleExpression") for rule in ministack.connect("events").list_rules()["Rules"]
    ]

    assert ministack.settings(before["FunctionName"])["WORKER_POLL_SECONDS"] == "5"
    run(documented("PollSeconds"), user, folder)
    assert ministack.settings(before["FunctionName"])["WORKER_POLL_SECONDS"] == ""


def test_the_documented_step_upgrades_a_project_of_the_last_release(ministack: Ministack, tmp_path: Path) -> None:
    user, project = as_a_user(ministack.shell, tmp_path), python_project_of_last_release(tmp_path)
    (project / "worker/commands/bin/theirs").touch()
    run(DEPLOY_PROJECT, user, project)
    outputs = ministack.outputs("quotes")
    worker, dynamodb = outputs["WorkerName"], ministack.connect("dynamodb")
    before, activities = ministack.settings(worker), ministack.client.list_activities()["activities"]
    assert before["WORKER_POLL_SECONDS"] == "5"
    item = {"id": {"S": "kept"}}
    dynamodb.put_item(TableName=before["WORKER_TABLE"], Item=item)
    ministack.operate("pause", "--worker", worker)
    ministack.wait_for_free_leases("--worker", worker)
    waiting = ministack.start(outputs["MachineArn"], {"items": 2})

    run(documented("--worker-only"), user, project)
    assert (project / "worker/commands/bin/theirs").exists()
    run(DEPLOY_PROJECT, user, project)

    after, kept = ministack.settings(worker), ["WORKER_ACTIVITY_ARN", "WORKER_RELEASE_ARN", "WORKER_TABLE"]
    assert (after["WORKER_POLL_SECONDS"], after["WORKER_ACTIVITIES"]) == ("", "")
    assert [after[name] for name in kept] == [before[name] for name in kept]
    assert ministack.outputs("quotes") == outputs
    assert ministack.client.list_activities()["activities"] == activities
    assert dynamodb.get_item(TableName=after["WORKER_TABLE"], Key=item).get("Item") == item
    assert ministack.invoke(worker)["stopped"] == "paused"
    assert ministack.is_running(waiting)
    assert "ended the pause" in ministack.operate("resume", "--worker", worker)
    assert ministack.drain(worker, [waiting]) == [{"cents": 500}]


def test_the_guides_worker_serves_two_activities(ministack: Ministack, tmp_path: Path) -> None:
    """ministack has no alarms with metric math, so test_template.py covers the guide's monitoring."""
    user, project = as_a_user(ministack.shell, tmp_path), tmp_path / "quotes"
    run("sfn-activity-worker init quotes --worker-only", user, tmp_path)
    starter = yaml_parse((ROOT / "deploy/starters/template.yaml").read_text().replace("@RUNTIME@", "python3.13"))
    resources = {name: starter["Resources"][name] for name in ["Machine", "MachineRole"]}
    resources |= yaml_blocks("docs/guides/several-activities.md")[0]["Resources"]
    for name in ["Ocr", "Llm"]:
        (project / name).mkdir()
        (project / name / "app.py").write_text(f"def handler(steps, _):\n    return [*steps, {name!r}]\n")
        handler = starter["Resources"]["Handler"]
        resources[name] = {**handler, "Properties": {**handler["Properties"], "CodeUri": name}}
    task = {key: value for key, value in RECOMMENDED["States"]["Work"].items() if key != "End"}
    states = {"Ocr": {**task, "Resource": "${Ocr}", "Next": "Llm"}, "Llm": {**task, "Resource": "${Llm}", "End": True}}
    (project / "machine.asl.json").write_text(json.dumps({**RECOMMENDED, "StartAt": "Ocr", "States": states}))
    resources["Machine"]["Properties"]["DefinitionSubstitutions"] = {name: {"Ref": f"{name}Queue"} for name in states}
    (project / "template.yaml").write_text(json.dumps({**starter, "Resources": resources}))
    assert_checks_clean(project / "template.yaml", user)
    run(DEPLOY_PROJECT, user, project)

    outputs = ministack.outputs("quotes")
    worker, machine = outputs["WorkerName"], outputs["MachineArn"]
    assert {it["name"] for it in ministack.client.list_activities()["activities"]} == {"quotes-ocr", "quotes-llm"}
    assert [it["stateMachineArn"] for it in ministack.client.list_state_machines()["stateMachines"]] == [machine]
    assert ministack.drain(worker, [ministack.start(machine, [])]) == [["Ocr", "Llm"]]
    granted = {it for it in ACTIONS if not it.startswith("s3:")} - {"states:StartExecution"} | {"dynamodb:DeleteItem"}
    ministack.assert_granted(worker, granted, {"lambda:GetFunctionConfiguration", "lambda:InvokeFunction"})


def test_no_update_deletes_the_activity_and_the_alarms_deploy(sfn: StepFunctions) -> None:
    """LocalStack has the activity and these alarms, but no Lambda, so it gets those parts of the templates."""
    formation = sfn.connect("cloudformation")

    def deploy(verb: str, path: Path, **parameters: str) -> None:
        source = yaml_parse(path.read_text())
        part = {
            "Parameters": {name: source["Parameters"][name] for name in ["ActivityArn", "Activities"]},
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

    given = Template(
        AlarmTopicArn="arn:aws:sns:us-east-1:000000000000:alarms", ActivityArn=created["activityArn"]
    ).properties("Monitoring")["Parameters"]
    values = [{"ParameterKey": name, "ParameterValue": value} for name, value in given.items()]
    formation.create_stack(
        StackName="alarms", TemplateBody=(ROOT / "deploy/sam/monitoring.yaml").read_text(), Parameters=values
    )
    wait_for(formation, "alarms")
    assert len(sfn.connect("cloudwatch").describe_alarms()["MetricAlarms"]) == 8

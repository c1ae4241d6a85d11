"""The wheel and SAM, really deployed."""

import json
import shutil
import subprocess
from pathlib import Path

from deploying import (
    DIST,
    assert_checks_clean,
    delete,
    last_release,
    unzipped_template,
    wait_for,
    without_rust,
)
from harness import WORKER, StepFunctions, most_at_once, run, shell_blocks, wait_until
from ministack_stack import TIMED_HANDLER, Ministack, zipped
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
    wait_until(lambda: "lease:   free" in ministack.operate("status", "--worker", worker), 120)
    unlisted = ministack.create_machine(
        Template(ActivityArn=outputs["ActivityArn"], CountDeferred="true").definition("JobSampleMachine")
    )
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


def test_the_documented_command_updates_a_stack_of_the_last_release(ministack: Ministack, tmp_path: Path) -> None:
    user = without_rust(ministack.shell)
    run("sha256sum --check SHA256SUMS", user, DIST)
    code = zipped(tmp_path / "handler.zip", {"app.py": TIMED_HANDLER}).read_bytes()
    function = {"Runtime": "python3.13", "Handler": "app.handler", "Role": "arn:aws:iam::000000000000:role/handler"}
    ministack.functions.create_function(FunctionName="theirs", Code={"ZipFile": code}, Timeout=30, **function)
    folder = deploy_last_release(ministack, tmp_path, "Function=theirs Concurrency=3")
    before = ministack.outputs("worker")

    [documented] = [
        block for block in shell_blocks(ROOT / "docs/reference/deployment.md") if "rate(5 minutes)" in block
    ]
    run(documented, user, folder)
    executions = [ministack.start(before["SampleMachineArn"], {"items": 40}) for _ in range(15)]
    assert most_at_once([result["span"] for result in ministack.drain(before["FunctionName"], executions)]) == 3
    assert before.items() <= ministack.outputs("worker").items()
    assert "rate(5 minutes)" in [
        rule.get("ScheduleExpression") for rule in ministack.connect("events").list_rules()["Rules"]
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

    given = Template(
        AlarmTopicArn="arn:aws:sns:us-east-1:000000000000:alarms", ActivityArn=created["activityArn"]
    ).properties("Monitoring")["Parameters"]
    values = [{"ParameterKey": name, "ParameterValue": value} for name, value in given.items()]
    formation.create_stack(
        StackName="alarms", TemplateBody=(ROOT / "deploy/sam/monitoring.yaml").read_text(), Parameters=values
    )
    wait_for(formation, "alarms")
    assert len(sfn.connect("cloudwatch").describe_alarms()["MetricAlarms"]) == 8

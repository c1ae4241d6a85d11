"""SAM, Terraform and the CDK, really deployed. ministack's CloudFormation has no activities, so its API makes them."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

import pytest
from harness import WORKER, StepFunctions, run, shell_blocks, wait_until
from ministack_stack import TIMED_HANDLER, Ministack, zipped
from samcli.yamlhelper import yaml_parse
from template import ROOT, Template

DIST = ROOT / "dist"
RELEASED_TEMPLATE = ROOT / "tests/stored/template-0.1.0.yaml"


def with_activities_made(stack: Ministack, template: dict[str, Any]) -> str:
    resources = template["Resources"]
    activities = [name for name, resource in resources.items() if resource["Type"] == "AWS::StepFunctions::Activity"]
    text = json.dumps({**template, "Resources": {name: it for name, it in resources.items() if name not in activities}})
    for name in activities:
        arn = stack.client.create_activity(name=name)["activityArn"]
        text = text.replace(json.dumps({"Ref": name}), json.dumps(arn))
    return text


def as_a_user(shell: dict[str, str], folder: Path) -> dict[str, str]:
    """The binary is installed, and there is no Rust on PATH."""
    (folder / "bin").mkdir()
    shutil.copy(WORKER, folder / "bin/sfn-activity-worker")
    paths = [path for path in shell["PATH"].split(":") if not Path(path, "cargo").exists()]
    return {**shell, "PATH": ":".join([str(folder / "bin"), *paths]), "DIST": str(DIST)}


def assert_checks_clean(file: Path, env: dict[str, str]) -> None:
    report = json.loads(run([WORKER, "check", "--json", file], env))
    assert (report["errors"], report["warnings"]) == (0, 0), report
    assert any(machine["activity_tasks"] for machine in report["machines"])


def test_sam_by_the_tutorial(ministack: Ministack, tmp_path: Path) -> None:
    user, project = as_a_user(ministack.shell, tmp_path), tmp_path / "quotes"
    _install, init, local, deploy, start, operate, _delete = shell_blocks(ROOT / "docs/tutorial.md")
    run(init, user, tmp_path)
    assert '"received":20,"succeeded":20' in run(local, user, project)
    template = project / "template.yaml"
    assert_checks_clean(template, user)

    template.write_text(with_activities_made(ministack, yaml_parse(template.read_text())))
    (project / "handler/app.py").write_text(TIMED_HANDLER)
    run(deploy, user, project)
    run(start + operate, {**user, "AWS_ACCESS_KEY_ID": "operator"}, project)
    outputs = ministack.outputs("quotes")
    started = ministack.client.list_executions(stateMachineArn=outputs["MachineArn"])["executions"]
    assert len(ministack.drain(outputs["WorkerName"], [it["executionArn"] for it in started])) == 20

    def update() -> None:
        template.write_text(
            template.read_text().replace('"Concurrency": 3', '"Concurrency": 1, "LargePayloads": "true"')
        )
        run(deploy, user, project)

    # `sam delete` can't read a nested template's URL on loopback, so this makes the call that it would.
    ministack.play_scenario(outputs["MachineArn"], outputs["WorkerName"], update, lambda: delete(ministack, "quotes"))


def test_terraform(ministack: Ministack, tmp_path: Path) -> None:
    user = as_a_user(ministack.shell, tmp_path)
    example = shutil.copytree(ROOT / "deploy/terraform", tmp_path / "module") / "examples/python"
    # For a bucket's tags, the provider puts the account before the host's name. The proxy keeps that call on loopback.
    settings = f'skip_metadata_api_check = true\nhttp_proxy = "{ministack.environment["AWS_ENDPOINT_URL"]}"'
    (example / "provider.tf").write_text(f'provider "aws" {{\n{settings}\n}}\n')
    user["TF_VAR_function_zip"] = str(DIST / "function-x86_64.zip")
    user["TF_VAR_handler_zip"] = str(zipped(tmp_path / "handler.zip", {"app.py": TIMED_HANDLER}))
    run("tofu init && tofu plan -out plan && tofu show -json plan > plan.json && tofu apply plan", user, example)
    assert_checks_clean(example / "plan.json", user)
    machine, worker = (run(f"tofu output -raw {name}", user, example) for name in ["machine_arn", "worker"])
    with pytest.raises(AssertionError, match="concurrency is a whole number"):
        run("tofu plan -no-color -var concurrency=0", user, example)
    ministack.play_scenario(
        machine,
        worker,
        lambda: run("tofu apply -auto-approve -var concurrency=1 -var payload_retention_days=30", user, example),
        lambda: run("tofu destroy -auto-approve", user, example),
    )


def test_the_cdk_from_its_package(ministack: Ministack, tmp_path: Path) -> None:
    """`cdk deploy` would need the activity in CloudFormation, so this deploys what `cdk synth` writes."""
    user, app, construct = as_a_user(ministack.shell, tmp_path), tmp_path / "app", ROOT / "deploy/cdk"
    (app / "handler").mkdir(parents=True)
    (app / "handler/app.py").write_text(TIMED_HANDLER)
    shutil.copy(construct / "example/app.ts", app)
    run(["npm", "pack", "--pack-destination", tmp_path], user, construct)
    versions = json.loads((construct / "package.json").read_text())["devDependencies"]
    packages = [f"{name}@{versions[name]}" for name in ["aws-cdk", "aws-cdk-lib", "constructs", "typescript"]]
    run(["npm", "install", "--prefer-offline", "--prefix", app, *tmp_path.glob("*.tgz"), *packages], user, app)
    run("npx tsc app.ts --strict --skipLibCheck --module node20", user, app)
    formation, s3, out = ministack.connect("cloudformation"), ministack.connect("s3"), app / "cdk.out"
    bucket = "cdk-hnb659fds-assets-000000000000-us-east-1"
    s3.create_bucket(Bucket=bucket)
    ministack.connect("ssm").put_parameter(Name="/cdk-bootstrap/hnb659fds/version", Value="99", Type="String")

    def deploy(verb: str, options: str = "") -> None:
        context = f"-c worker={DIST}/function-x86_64.zip -c handler=handler {options}"
        run(
            f"npx cdk synth --quiet --app 'node app.js' --no-notices --no-lookups --no-version-reporting {context}",
            user,
            app,
        )
        assert_checks_clean(out / "Quotes.template.json", user)
        for asset in out.glob("asset.*"):
            archive = Path(shutil.make_archive(str(tmp_path / "asset"), "zip", asset)) if asset.is_dir() else asset
            s3.put_object(Bucket=bucket, Key=asset.name.split(".")[1] + ".zip", Body=archive.read_bytes())
        body = with_activities_made(ministack, json.loads((out / "Quotes.template.json").read_text()))
        getattr(formation, f"{verb}_stack")(StackName="Quotes", TemplateBody=body, Capabilities=["CAPABILITY_IAM"])
        wait_for(formation, "Quotes")

    deploy("create")
    outputs = ministack.outputs("Quotes")
    assert ministack.settings(outputs["WorkerName"])["WORKER_WATCH_ARNS"] == outputs["MachineArn"]
    ministack.play_scenario(
        outputs["MachineArn"],
        outputs["WorkerName"],
        lambda: deploy("update", "-c concurrency=1 -c largePayloads=true"),
        lambda: delete(ministack, "Quotes"),
    )


def delete(ministack: Ministack, stack: str) -> None:
    formation = ministack.connect("cloudformation")
    formation.delete_stack(StackName=stack)
    formation.get_waiter("stack_delete_complete").wait(StackName=stack, WaiterConfig={"Delay": 1})


def wait_for(formation: Any, stack: str) -> None:
    def status() -> str:
        return formation.describe_stacks(StackName=stack)["Stacks"][0]["StackStatus"]

    wait_until(lambda: "IN_PROGRESS" not in status(), 120)
    events = formation.describe_stack_events(StackName=stack)["StackEvents"]
    assert status() in ["CREATE_COMPLETE", "UPDATE_COMPLETE"], [it for it in events if "FAILED" in it["ResourceStatus"]]


def test_a_released_stack_updates_to_the_built_template_with_the_documented_command(
    ministack: Ministack, tmp_path: Path
) -> None:
    with zipfile.ZipFile(DIST / "sam-x86_64.zip") as archive:
        archive.extractall(tmp_path)
    user, folder = as_a_user(ministack.shell, tmp_path), tmp_path / "sam-x86_64"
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
    assert len(sfn.connect("cloudwatch").describe_alarms()["MetricAlarms"]) == 6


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

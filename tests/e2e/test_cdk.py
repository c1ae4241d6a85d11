"""The CDK construct from its package, with the real `cdk bootstrap` and `cdk deploy`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from deploying import (
    DIST,
    KEPT,
    RECOMMENDED,
    RECOMMENDED_RETRY,
    SETTINGS_FILE,
    assert_alarms_are_sams,
    assert_checks_clean,
    last_release,
    retry_shape,
    without_rust,
)
from harness import run
from ministack_stack import TIMED_HANDLER, Ministack
from template import ROOT

CONSTRUCT = ROOT / "deploy/cdk"


@pytest.fixture(scope="session")
def cdk_packages(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A project that has installed the packed construct, with the examples and the tests compiled in it."""
    project, user = tmp_path_factory.mktemp("cdk"), without_rust(dict(os.environ))
    (project / "handler").mkdir()
    (project / "handler/app.py").write_text(TIMED_HANDLER)
    for source in [*CONSTRUCT.glob("example/*.ts"), *CONSTRUCT.glob("test/*.ts"), SETTINGS_FILE]:
        shutil.copy(source, project)
    run(["npm", "pack", "--pack-destination", project], user, CONSTRUCT)
    versions = json.loads((CONSTRUCT / "package.json").read_text())["devDependencies"]
    packages = [
        f"{name}@{versions[name]}" for name in ["@types/node", "aws-cdk", "aws-cdk-lib", "constructs", "typescript"]
    ]
    run(["npm", "install", "--prefer-offline", "--prefix", project, *project.glob("*.tgz"), *packages], user, project)
    run("npx tsc *.ts --strict --skipLibCheck --module node20 --types node", user, project)
    return project


@pytest.fixture(scope="session")
def cdk_updates(cdk_packages: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The same project with the last release's construct too, and an app that takes either."""
    released = last_release(tmp_path_factory.mktemp("cdk-released")) / "deploy/cdk/src"
    shutil.copytree(released, cdk_packages / "released")
    compile_it = "npx tsc released/index.ts --strict --skipLibCheck --module node20 --types node"
    run(compile_it, without_rust(dict(os.environ)), cdk_packages)
    app = (cdk_packages / "app.js").read_text()
    for old, new in [
        ('require("sfn-activity-worker-cdk")', 'require(process.env.OLD ? "./released" : "sfn-activity-worker-cdk")'),
        ("{ handler, ...limits", "{ ...(process.env.JOB ? { stateMachine: job() } : { handler }), ...limits"),
    ]:
        assert old in app
        app = app.replace(old, new)
    job = 'require("aws-cdk-lib").aws_stepfunctions.StateMachine.fromStateMachineArn(stack, "Job", process.env.JOB)'
    (cdk_packages / "either.js").write_text(f"{app}\nfunction job() {{ return {job}; }}\n")
    return cdk_packages


class App:
    def __init__(self, ministack: Ministack, project: Path, name: str, out: Path) -> None:
        self.project, self.name, self.out = project, name, out
        self.user = without_rust(ministack.shell) | {"AWS_S3_FORCE_PATH_STYLE": "true", "CDK_HOME": str(out / "home")}
        run("npx cdk bootstrap aws://000000000000/us-east-1 --no-notices", self.user, project)

    def cdk(self, command: str) -> None:
        context = f"-c worker={DIST}/function-x86_64.zip -c handler=handler"
        options = f"--app 'node {self.name}.js' --output {self.out} --no-notices --no-lookups --no-version-reporting"
        run(f"npx cdk {command} {options} {context}", self.user, self.project)

    def deploy(self, context: str = "") -> None:
        self.cdk(f"deploy --require-approval never {context}")


def test_the_cdk(ministack: Ministack, cdk_packages: Path, tmp_path: Path) -> None:
    app = App(ministack, cdk_packages, "app", tmp_path / "out")
    app.deploy()
    assert_checks_clean(app.out / "Quotes.template.json", app.user)
    outputs = ministack.outputs("Quotes")
    assert ministack.settings(outputs["WorkerName"])["WORKER_WATCH_ARNS"] == outputs["MachineArn"]

    def destroy() -> None:
        ministack.empty_buckets()
        app.cdk("destroy --force")

    ministack.play_scenario(
        outputs["MachineArn"],
        outputs["WorkerName"],
        lambda: app.deploy("-c concurrency=1 -c largePayloads=true"),
        destroy,
    )


def test_the_cdk_updates_a_stack_of_the_last_release(ministack: Ministack, cdk_updates: Path, tmp_path: Path) -> None:
    app = App(ministack, cdk_updates, "either", tmp_path / "out")
    app.user |= {"OLD": "true", "JOB": ministack.create_job_machine()}
    app.deploy("-c largePayloads=true")
    del app.user["OLD"]
    outputs = ministack.outputs("Quotes")
    ministack.assert_update_keeps_data(
        outputs["MachineArn"], outputs["WorkerName"], lambda: app.deploy("-c largePayloads=true")
    )
    assert set(KEPT["cdk"]) <= json.loads((app.out / "Quotes.template.json").read_text())["Resources"].keys()


def test_the_cdk_deploys_25_activities(ministack: Ministack, cdk_packages: Path, tmp_path: Path) -> None:
    App(ministack, cdk_packages, "many", tmp_path / "out").deploy()
    outputs = ministack.outputs("Regions")
    ministack.play_many_activities(outputs["MachineArn"], outputs["WorkerName"])


def test_what_the_construct_synthesises(cdk_packages: Path) -> None:
    assert "# pass 10" in run("node --test --test-reporter tap synth.js", dict(os.environ), cdk_packages)
    synthesised = json.loads((cdk_packages / "synthesised.json").read_text())
    assert_alarms_are_sams(synthesised["alarms"])
    assert retry_shape(synthesised["definition"]) == RECOMMENDED_RETRY
    [task] = [state for state in synthesised["definition"]["States"].values() if "Retry" in state]
    for field in ["TimeoutSeconds", "HeartbeatSeconds"]:
        assert task[field] == RECOMMENDED["States"]["Work"][field]

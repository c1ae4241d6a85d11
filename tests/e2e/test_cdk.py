"""The CDK construct from its package, with the real `cdk bootstrap` and `cdk deploy`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from deploying import (
    DIST,
    RELEASED,
    SAMPLE_RETRY,
    assert_alarms_are_sams,
    assert_checks_clean,
    retry_shape,
    wait_for,
    without_rust,
)
from harness import run
from ministack_stack import TIMED_HANDLER, Ministack, zipped
from template import ROOT

CONSTRUCT = ROOT / "deploy/cdk"
ASSETS = "cdk-hnb659fds-assets-000000000000-us-east-1"


@pytest.fixture(scope="session")
def cdk_packages(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A project that has installed the packed construct, with the examples and the tests compiled in it."""
    project, user = tmp_path_factory.mktemp("cdk"), without_rust(dict(os.environ))
    (project / "handler").mkdir()
    (project / "handler/app.py").write_text(TIMED_HANDLER)
    for source in [*CONSTRUCT.glob("example/*.ts"), *CONSTRUCT.glob("test/*.ts")]:
        shutil.copy(source, project)
    run(["npm", "pack", "--pack-destination", project], user, CONSTRUCT)
    versions = json.loads((CONSTRUCT / "package.json").read_text())["devDependencies"]
    packages = [
        f"{name}@{versions[name]}" for name in ["@types/node", "aws-cdk", "aws-cdk-lib", "constructs", "typescript"]
    ]
    run(["npm", "install", "--prefer-offline", "--prefix", project, *project.glob("*.tgz"), *packages], user, project)
    run("npx tsc *.ts --strict --skipLibCheck --module node20 --types node", user, project)
    return project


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


def test_the_cdk_updates_a_stack_of_release_f683321(ministack: Ministack, cdk_packages: Path, tmp_path: Path) -> None:
    """That release's example app synthesised the stored template. Its two assets have plain names there."""
    app = App(ministack, cdk_packages, "app", tmp_path / "out")
    s3, formation = ministack.connect("s3"), ministack.connect("cloudformation")
    s3.upload_file(DIST / "function-x86_64.zip", ASSETS, "worker.zip")
    s3.upload_file(zipped(tmp_path / "handler.zip", {"app.py": TIMED_HANDLER}), ASSETS, "handler.zip")
    template = (RELEASED / "cdk.template.json").read_text()
    formation.create_stack(StackName="Quotes", TemplateBody=template, Capabilities=["CAPABILITY_IAM"])
    wait_for(formation, "Quotes")
    outputs = ministack.outputs("Quotes")
    ministack.assert_update_keeps_data(
        outputs["MachineArn"], outputs["WorkerName"], lambda: app.deploy("-c largePayloads=true")
    )


def test_the_cdk_deploys_25_activities(ministack: Ministack, cdk_packages: Path, tmp_path: Path) -> None:
    App(ministack, cdk_packages, "many", tmp_path / "out").deploy()
    outputs = ministack.outputs("Regions")
    ministack.play_many_activities(outputs["MachineArn"], outputs["WorkerName"])


def test_what_the_construct_synthesises(cdk_packages: Path) -> None:
    assert "# pass 7" in run("node --test --test-reporter tap synth.js", dict(os.environ), cdk_packages)
    synthesised = json.loads((cdk_packages / "synthesised.json").read_text())
    assert_alarms_are_sams(synthesised["alarms"])
    assert retry_shape(synthesised["definition"]) == SAMPLE_RETRY

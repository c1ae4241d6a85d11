import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest
import samcli
from harness import (
    CREDENTIALS,
    TOOLS,
    WORKER,
    Function,
    StandIn,
    StepFunctions,
    building,
    free_port,
    is_listening,
    process,
    wait_until,
)
from ministack_stack import Ministack
from reader import Reader
from template import ROOT, Template


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Tests that share something which is slow to set up go to the same process."""
    for item in items:
        for fixture in {"sfn", "cdk_packages", "in_clone"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(fixture))


@pytest.fixture(scope="session")
def sfn(tmp_path_factory: pytest.TempPathFactory) -> Iterator[StepFunctions]:
    port, log = free_port(), tmp_path_factory.mktemp("localstack") / "log"
    with process([Path(__file__).parent / "localstack/start", str(port)], log, dict(os.environ)) as localstack:
        # The first start installs it.
        wait_until(lambda: "Ready." in log.read_text() or localstack.poll() is not None, 900)
        assert localstack.poll() is None, log.read_text()
        yield StepFunctions(port)


@pytest.fixture
def ministack(tmp_path: Path) -> Iterator[Ministack]:
    """A fresh one for each test, so that no other stack's schedule makes calls."""
    port, state = free_port(), tmp_path / "ministack"
    state.mkdir()
    stack = Ministack(port, state / "calls")
    settings = {name: str(state) for name in ["TMPDIR", "STATE_DIR", "S3_DATA_DIR"]}
    settings |= {
        "BIND_HOST": "127.0.0.1",
        "MINISTACK_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "CALLS": str(stack.calls_file),
    }
    settings |= {"SFTP_ENABLED": "0", "IOT_MTLS_ENABLED": "0", "DOCKER_HOST": f"unix://{state}/no-docker"}
    command = [TOOLS / "ministack/bin/python", Path(__file__).parent / "ministack/recording.py"]
    with process(command, state / "log", {**stack.environment, **settings}):
        wait_until(lambda: is_listening(port))
        yield stack


@pytest.fixture
def in_clone(ministack: Ministack, tmp_path: Path) -> Iterator[Reader]:
    """A reader with Rust and an AWS account, who has installed the command as the README says."""
    cargo = {
        "CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target")),
        "CARGO_INSTALL_ROOT": str(tmp_path / "installed"),
        "CARGO_TERM_QUIET": "true",
        "PATH": f"{tmp_path}/installed/bin:{os.environ['PATH']}",
    }
    # With this key, the reader's own calls are not taken for the worker's.
    reader = Reader({**ministack.shell, **cargo, "AWS_ACCESS_KEY_ID": "operator"}, ROOT, tmp_path)
    [install] = [line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("cargo install")]
    with building():
        reader.run(install)
        yield reader


@pytest.fixture
def stand_in(tmp_path: Path) -> Iterator[StandIn]:
    machine, log = tmp_path / "machine.json", tmp_path / "stand-in.log"
    work = {"Type": "Task", "Resource": "${ActivityArn}", "End": True}
    machine.write_text(json.dumps({"StartAt": "Work", "States": {"Work": work}}))
    with process([WORKER, "local", "--port", "0", "--machine", machine], log, CREDENTIALS):
        wait_until(lambda: "The stand-in serves" in log.read_text())
        yield StandIn(log.read_text())


@pytest.fixture
def emulate(tmp_path: Path) -> Iterator[Callable[[list[Any], dict[str, str]], Function]]:
    """Starts a command as a function, under the Runtime Interface Emulator that ships inside SAM."""
    emulator = tmp_path / "emulator"
    shutil.copy(Path(samcli.__file__).parent / "local/rapid/aws-lambda-rie-x86_64", emulator)
    emulator.chmod(0o755)
    with ExitStack() as running:

        def start(command: list[Any], environment: dict[str, str]) -> Function:
            port = free_port()
            function = Function(port, tmp_path / f"{port}.log")
            addresses = ["--runtime-interface-emulator-address", f"127.0.0.1:{port}"]
            addresses += ["--runtime-api-address", f"127.0.0.1:{free_port()}"]
            running.enter_context(process([emulator, *addresses, *command], function.log, environment))
            wait_until(lambda: is_listening(port))
            return function

        yield start


@pytest.fixture
def launch(sfn: StepFunctions, emulate: Callable[..., Function]) -> Callable[..., Function]:
    """Starts a function with the template's settings."""

    def start(template: Template, binary: Path = WORKER, *arguments: str, **settings: str) -> Function:
        worker = template.properties("Worker")
        host = {
            "AWS_LAMBDA_FUNCTION_TIMEOUT": worker["Timeout"],
            "AWS_LAMBDA_LOG_FORMAT": worker["LoggingConfig"]["LogFormat"],
            "AWS_LAMBDA_LOG_LEVEL": worker["LoggingConfig"]["ApplicationLogLevel"],
        }
        return emulate([binary, *arguments], {**sfn.environment, **host, **template.environment(), **settings})

    return start

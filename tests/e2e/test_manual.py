"""The README's and the guides' own commands work, and print what the pages show."""

import json
import os
from pathlib import Path

import pytest
from deploying import as_a_user
from harness import TOOLS, free_port, is_listening, process, wait_until
from ministack_stack import ACTIONS, Ministack
from reader import Reader, Step, matches, share_dependencies, steps
from template import ROOT

# These have tests of their own, here or in test_pipeline.py.
NEED_A_PROJECT = ["run-locally", "deploy-with-sam", "deploy-with-cargo-lambda", "operate", "existing-workflow"]
NEED_A_PROJECT += ["remove-the-worker", "run-a-whole-workflow-locally"]
OTHER_GUIDES = sorted(page.stem for page in (ROOT / "docs/guides").iterdir() if page.stem not in NEED_A_PROJECT)
WITH_COMMANDS = [name for name in OTHER_GUIDES if steps(f"docs/guides/{name}.md")]


def test_the_comparison_notices_a_change_and_allows_only_what_varies() -> None:
    shown = "first\n...\n2 tasks in 0.3 s: ... failed.\n"
    assert matches(shown, "first\nany\nlines\n2 tasks in 12.5 s: 1 succeeded, 1 failed.\n")
    assert not matches(shown, "first\n3 tasks in 0.3 s: 1 failed.\n")
    assert not matches(shown, "warning\nfirst\n2 tasks in 0.3 s: 1 failed.\n")
    assert not matches(shown, "first\n2 tasks in 0.3 s: 1 failed.\nmore\n")


@pytest.mark.parametrize("name", WITH_COMMANDS)
def test_a_guide_that_needs_only_the_command(name: str, tmp_path: Path) -> None:
    Reader(as_a_user(dict(os.environ), tmp_path), tmp_path, tmp_path).follow(*steps(f"docs/guides/{name}.md"))


def assert_prices_an_order(ministack: Ministack, machine: str, worker: str) -> None:
    assert ministack.drain(worker, [ministack.start(machine, {"items": 3})]) == [{"cents": 750}]


def test_the_readme(in_clone: Reader, ministack: Ministack, tmp_path: Path) -> None:
    demo, rate_demo, create, invoke, with_sam, with_cargo_lambda = steps("README.md")
    in_clone.follow(demo, create)
    share_dependencies(tmp_path / "quotes")
    in_clone.follow(invoke, with_sam)
    outputs = ministack.outputs("quotes")
    assert_prices_an_order(ministack, outputs["MachineArn"], outputs["WorkerName"])
    # test_examples.py checks the output of the one, and the test of that guide runs the other.
    assert rate_demo.commands == "cargo run -- demo --vendor\n"
    assert with_cargo_lambda in steps("docs/guides/deploy-with-cargo-lambda.md")


def test_invoking_locally(in_clone: Reader, tmp_path: Path) -> None:
    create, invoke, *other_languages, serve, watch, call = steps("docs/guides/run-locally.md")
    project = tmp_path / "quotes"
    in_clone.follow(create)
    share_dependencies(project)
    in_clone.follow(invoke, *other_languages)

    in_clone.run(f"cd '{project}'")
    events = [event.name for event in (ROOT / "events").glob("*.json")]
    assert len(events) == 5
    for event in events:
        assert f"`{event}`" in (ROOT / "docs/guides/run-locally.md").read_text()
        assert "1 succeeded, 1 failed." in in_clone.run(f"cargo run -- invoke events/{event} --local")
    assert "1 passed" in in_clone.run(steps(project / "README.md")[0].commands)

    # Only the ports differ from the page, since other tests run beside this one.
    port, lambdas_port = free_port(), free_port()
    settings = project / "events/local.env"
    settings.write_text(settings.read_text().replace(":8083", f":{port}"))
    serving = in_clone.command_line(f"{serve.commands.strip()} --port {port}")
    watching = in_clone.command_line(f"{watch.commands.strip()} --invoke-port {lambdas_port}")
    with (
        process(serving, tmp_path / "local.log", in_clone.environment),
        process(watching, tmp_path / "watch.log", in_clone.environment),
    ):
        wait_until(lambda: is_listening(port) and is_listening(lambdas_port), 900)
        in_clone.follow(Step(f"{call.commands.strip()} --invoke-port {lambdas_port}", call.shown))


def test_running_a_whole_workflow_on_an_emulator_without_our_patches(tmp_path: Path) -> None:
    # Only the port and the folder differ from the page, since other tests run beside this one.
    port, project = free_port(), tmp_path / "pipeline"
    copy, install, emulate, *create, work, start, results = (
        Step(step.commands.replace("4566", str(port)).replace("../pipeline-local", str(project)), step.shown)
        for step in steps("docs/guides/run-a-whole-workflow-locally.md")
    )
    reader = Reader(as_a_user({**os.environ, "TMPDIR": str(tmp_path)}, tmp_path), ROOT, tmp_path)
    reader.follow(copy)
    # The release that the page installs is here already.
    assert install.commands.split()[-1] in (TOOLS / "ministack/installed.txt").read_text().splitlines()
    (project / ".venv").symlink_to(TOOLS / "ministack")

    with process(reader.command_line(emulate.commands), tmp_path / "emulator.log", reader.environment):
        wait_until(lambda: is_listening(port), 120)
        reader.follow(*create)
        with process(reader.command_line(work.commands), tmp_path / "worker.log", reader.environment):
            reader.follow(start)
            reader.repeat(results, seconds=120)


@pytest.mark.parametrize("language", ["rust", "python"])
def test_deploying_with_sam_and_operating(language: str, in_clone: Reader, tmp_path: Path) -> None:
    create, build, create_and_build, deploy, start, result, check = steps("docs/guides/deploy-with-sam.md")
    if language == "rust":
        in_clone.follow(create)
        share_dependencies(tmp_path / "quotes")
        in_clone.follow(build)
    else:
        in_clone.follow(create_and_build)
    in_clone.follow(deploy, start)
    # Nothing but the stack's own rules invokes the worker.
    in_clone.repeat(result, seconds=180)
    in_clone.follow(check)
    status, details, *steering = steps("docs/guides/operate.md")
    in_clone.repeat(status, seconds=120)
    in_clone.repeat(details, seconds=120)
    in_clone.follow(*steering)


def test_deploying_with_cargo_lambda(in_clone: Reader, ministack: Ministack, tmp_path: Path) -> None:
    create, *deploy_and_start, result, deploy_again, clean_up = steps("docs/guides/deploy-with-cargo-lambda.md")
    in_clone.follow(create)
    share_dependencies(tmp_path / "quotes")
    in_clone.follow(*deploy_and_start)
    in_clone.repeat(result, seconds=180)
    # Unlike Lambda, ministack kills an invocation that is running when the code is updated.
    ministack.wait_for_free_leases("--worker", "quotes-worker")
    in_clone.follow(deploy_again)

    assert_prices_an_order(ministack, in_clone.run('echo "$machine"').strip(), "quotes-worker")
    assert ministack.functions.get_function_configuration(FunctionName="quotes-worker")["Timeout"] == 300
    granted = {action for action in ACTIONS if not action.startswith(("s3:", "lambda:"))} | {"logs:CreateLogGroup"}
    used = {"dynamodb:UpdateItem", "states:StartExecution", "states:DescribeStateMachine", "states:ListExecutions"}
    ministack.assert_granted("quotes-worker", granted, used)
    [hourly] = ministack.connect("events").list_targets_by_rule(Rule="quotes-hourly")["Targets"]
    assert json.loads(hourly["Input"]) == {"worker": {"always_poll": True}}
    assert "no problem" in in_clone.run("sfn-activity-worker check --worker quotes-worker")

    in_clone.follow(clean_up)
    assert not ministack.functions.list_functions()["Functions"]
    assert not ministack.client.list_state_machines()["stateMachines"]
    assert not ministack.connect("events").list_rules()["Rules"]

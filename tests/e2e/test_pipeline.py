"""examples/pipeline goes behind the worker, gets a named limit and comes out again, by the guides' own commands.

Nothing here invokes the worker. Only the stack's own rules do.
"""

import json
import os
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploying import as_a_user, assert_checks_clean
from harness import WORKER, most_at_once, wait_until
from ministack_stack import Ministack
from reader import Reader, Step, steps
from template import ROOT

ADDING, REMOVING = "docs/guides/existing-workflow.md", "docs/guides/remove-the-worker.md"
GIT = {f"GIT_{who}_{what}": "reader" for who in ["AUTHOR", "COMMITTER"] for what in ["NAME", "EMAIL"]}
# Each way through the state machine: the Map with one item and with several, the Choice's default, and the Catch.
DOCUMENTS = [
    ({"document": "note", "pages": 1}, {"filed": "note", "notes": ["Page 1"]}),
    ({"document": "lease", "pages": 3}, {"filed": "lease", "notes": ["Page 1", "Page 2", "Page 3"]}),
    ({"document": "blank", "pages": 0}, {"skipped": "blank"}),
    ({"document": "photo"}, {"skipped": "photo"}),
]
LETTER, FILED_LETTER = {"document": "letter", "pages": 2}, {"filed": "letter", "notes": ["Page 1", "Page 2"]}
MOST_SECONDS_ADDED = 3
POLL_SECONDS = 60
# The guide's named limit.
VENDORS_CONCURRENCY = 2


@dataclass
class Stack:
    aws: Ministack
    name: str

    def __post_init__(self) -> None:
        self.machine = self.aws.outputs(self.name)["MachineArn"]

    def start(self, document: Any) -> str:
        return self.aws.start(self.machine, document)

    def resources(self, kind: str, nested: str | None = None) -> dict[str, str]:
        """Physical ids by the path of their logical ids, through nested stacks."""
        found = {}
        listed = self.aws.connect("cloudformation").describe_stack_resources(StackName=nested or self.name)
        for resource in listed["StackResources"]:
            name, physical_id = resource["LogicalResourceId"], resource["PhysicalResourceId"]
            if resource["ResourceType"] == kind:
                found[name] = physical_id
            if resource["ResourceType"] == "AWS::CloudFormation::Stack":
                found |= {f"{name}/{path}": it for path, it in self.resources(kind, physical_id).items()}
        return found

    def calls(self, function: str, since: float) -> list[tuple[float, float]]:
        """When each call to its API began and ended, by the handler's own log."""
        group = "/aws/lambda/" + self.resources("AWS::Lambda::Function")[function]
        events = self.aws.connect("logs").filter_log_events(logGroupName=group)["events"]
        calls = [json.loads(line) for event in events for line in re.findall(r'\{"api".*?\}', event["message"])]
        return [(call["began"], call["ended"]) for call in calls if call["began"] >= since]

    def operate(self, *arguments: str) -> str:
        return self.aws.operate(*arguments, "--stack", self.name)

    def wait_for_the_worker_to_leave(self) -> None:
        """Its last poll has ended, and it holds no lease."""
        wait_until(lambda: time.monotonic() - times_of(self.aws, "states:GetActivityTask")[-1] > POLL_SECONDS + 1, 200)
        self.aws.wait_for_free_leases("--stack", self.name)


def times_of(aws: Ministack, action: str) -> list[float]:
    """When the worker made that call."""
    return [at for at, made, _ in aws.worker_calls() if made == action] if aws.calls_file.exists() else []


def seconds_taken(aws: Ministack, execution: str) -> float:
    described = aws.describe(execution)
    return (described["stopDate"] - described["startDate"]).total_seconds()


def files_in(project: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in project.rglob("*") if file.is_file() and ".git" not in file.parts}


def assert_same_outputs(*stacks: Stack) -> list[list[str]]:
    """Starts each document in all the stacks at once, and returns each document's executions."""
    executions = [[stack.start(document) for stack in stacks] for document, _ in DOCUMENTS]
    for started, (_, output) in zip(executions, DOCUMENTS, strict=True):
        assert [stacks[0].aws.result(execution) for execution in started] == [output] * len(stacks)
    return executions


def assert_no_step_waits_for_a_tick(plain: Stack, converted: Stack) -> None:
    """The two run side by side, so that whatever else the computer is doing slows both.

    Both have run their functions before, and a tick has run the worker, as in any stack that is a minute old. So no
    side pays for ministack's cold start. The worker has no poll open yet, so its time includes waking it.
    """
    aws, added = plain.aws, {}
    wait_until(lambda: times_of(aws, "states:ListExecutions"), 150)
    assert not times_of(aws, "states:GetActivityTask")
    for (before, after), (document, _) in zip(assert_same_outputs(plain, converted), DOCUMENTS, strict=True):
        assert not aws.events(after, "TaskScheduled"), "a state still calls its function directly"
        times = [seconds_taken(aws, execution) for execution in [before, after]]
        print(f"{document}: {times[0]:.2f} s without the worker, and {times[1]:.2f} s with it")
        added[document["document"]] = times[1] - times[0]
    assert max(added.values()) <= MOST_SECONDS_ADDED, added


def set_the_guides_limits(template: Path) -> None:
    [limits] = re.findall(r"```yaml\n(.*?)```", (ROOT / ADDING).read_text(), re.DOTALL)
    text, replaced = re.subn(r" +Activities: !Sub \|\n.*?\n +\]\n", limits, template.read_text(), flags=re.DOTALL)
    assert replaced == 1
    template.write_text(text)


def assert_two_queues_share_the_limit(plain: Stack, converted: Stack) -> None:
    since = time.time()
    executions = [stack.start(LETTER) for _ in range(6) for stack in [plain, converted]]
    assert [plain.aws.result(execution) for execution in executions] == [FILED_LETTER] * 12
    assert most_at_once(plain.calls("Ocr", since) + plain.calls("Llm", since)) > VENDORS_CONCURRENCY

    ocr, llm = converted.calls("Ocr", since), converted.calls("Llm", since)
    assert (len(ocr), len(llm)) == (6, 12)
    assert most_at_once(ocr + llm) == VENDORS_CONCURRENCY
    # The queues competed. If one had emptied before the other began, a limit on each would have passed too.
    assert min(llm)[0] < max(ocr)[0]


def remove_the_worker_while_executions_wait(reader: Reader, stack: Stack) -> None:
    old_definition, resume, redrive, count, remove, delete_activities = steps(REMOVING)
    aws = stack.aws
    [table] = stack.resources("AWS::DynamoDB::Table").values()
    activities = sorted(stack.resources("AWS::StepFunctions::Activity").values())

    # One execution waits at its last step. Two wait at their first, so they have yet to go through the Wait state.
    stack.operate("pause", "crm")
    # A worker learns of a pause within 10 s, and an execution takes as long to get there.
    time.sleep(3)
    waiting = [stack.start(LETTER)]
    wait_until(lambda: aws.events(waiting[0], "WaitStateEntered"))
    stack.operate("pause")
    time.sleep(11)
    waiting += [stack.start(LETTER) for _ in range(2)]

    reader.follow(old_definition)
    direct = stack.start(LETTER)
    assert reader.run(count.commands) == "3 running executions still need the worker.\n"
    assert aws.result(direct) == FILED_LETTER
    assert not aws.events(direct, "ActivityScheduled")
    assert all(map(aws.is_running, waiting))

    reader.follow(resume, redrive)
    reader.repeat(count, seconds=150)
    assert not any(map(aws.is_running, waiting))
    during_the_deploy = stack.start(LETTER)
    reader.follow(remove)
    assert stack.resources("AWS::Lambda::Function").keys() == {"Ocr", "Llm", "Crm"}
    assert not aws.connect("events").list_rules()["Rules"]
    assert [aws.result(execution) for execution in [*waiting, during_the_deploy]] == [FILED_LETTER] * 4
    ended = aws.client.list_executions(stateMachineArn=stack.machine)["executions"]
    assert {execution["status"] for execution in ended} == {"SUCCEEDED"}

    assert aws.connect("dynamodb").list_tables()["TableNames"] == [table]
    assert table.startswith("pipeline-Worker")
    assert sorted(it["activityArn"] for it in aws.client.list_activities()["activities"]) == activities
    reader.follow(delete_activities)
    assert not aws.client.list_activities()["activities"]


def reader_with_the_example(ministack: Ministack, folder: Path) -> Reader:
    """In folder/pipeline, which is deployed as the stack `pipeline`."""
    shell = {**as_a_user(ministack.shell, folder), **GIT, "GIT_CONFIG_GLOBAL": os.devnull}
    # With this key, the reader's own calls are not taken for the worker's.
    reader = Reader({**shell, "AWS_ACCESS_KEY_ID": "operator"}, ROOT, folder)
    reader.run(steps(ADDING)[0].commands.replace("../pipeline", str(folder / "pipeline")))
    return reader


def test_a_plain_project_gets_the_worker_and_a_named_limit_and_goes_back(ministack: Ministack, tmp_path: Path) -> None:
    _, adopt, check, deploy, check_stack, adopt_definition = steps(ADDING)
    reader, project = reader_with_the_example(ministack, tmp_path), tmp_path / "pipeline"
    # A second stack stays as it is, to compare with.
    reader.run(deploy.commands.replace("--stack-name pipeline", "--stack-name plain"))
    plain, pipeline = Stack(ministack, "plain"), Stack(ministack, "pipeline")
    assert_same_outputs(plain, pipeline)

    reader.follow(adopt)
    converted = files_in(project)
    reader.follow(Step(adopt.commands, None))
    assert files_in(project) == converted
    reader.follow(check, deploy, check_stack, adopt_definition)
    reader.run("cfn-lint template.yaml")
    assert_checks_clean(project / "template.yaml", reader.environment)
    report = json.loads(pipeline.operate("check", "--json"))
    assert (report["errors"], report["warnings"]) == (0, 0), report
    assert pipeline.resources("AWS::Lambda::Function").keys() == {"Ocr", "Llm", "Crm", "Worker/Worker"}
    assert pipeline.resources("AWS::DynamoDB::Table").keys() == {"Worker/Table"}
    assert_no_step_waits_for_a_tick(plain, pipeline)

    set_the_guides_limits(project / "template.yaml")
    # Unlike Lambda, ministack kills an invocation that is running when the function is updated.
    pipeline.wait_for_the_worker_to_leave()
    reader.follow(check, deploy)
    assert_two_queues_share_the_limit(plain, pipeline)

    remove_the_worker_while_executions_wait(reader, pipeline)


def test_the_worker_stays_for_a_last_step_that_is_the_only_one_converted(ministack: Ministack, tmp_path: Path) -> None:
    """With several queues, a poll outlasts the Wait whether the worker stays or not. With one, it must stay."""
    _, adopt, _, deploy, *_ = steps(ADDING)
    reader = reader_with_the_example(ministack, tmp_path)
    reader.run(adopt.commands.replace("--state Ocr --state Llm ", ""))
    reader.follow(deploy)

    execution = Stack(ministack, "pipeline").start(LETTER)
    assert ministack.result(execution) == FILED_LETTER
    [queued], [taken] = (ministack.events(execution, kind) for kind in ["ActivityScheduled", "ActivityStarted"])
    waited = (taken["timestamp"] - queued["timestamp"]).total_seconds()
    print(f"The task waited for {waited:.2f} s.")
    assert waited <= MOST_SECONDS_ADDED
    # It leaves once nothing is running, and doesn't wait for its poll to end.
    ministack.wait_for_free_leases("--stack", "pipeline")

    missing = subprocess.run([WORKER, "status", "--stack", "other"], env=ministack.environment, capture_output=True)
    assert missing.returncode == 1
    assert b"other" in missing.stderr

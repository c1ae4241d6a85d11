"""ministack, and the scenario that each way of deploying must pass on it."""

import json
import re
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from harness import WORKER, StepFunctions, most_at_once, run, wait_until
from template import as_list

# What a worker with a function, watching and a bucket is granted, however it is deployed.
ACTIONS = {
    "dynamodb:GetItem",
    "dynamodb:UpdateItem",
    "lambda:GetFunctionConfiguration",
    "lambda:InvokeFunction",
    "logs:CreateLogStream",
    "logs:PutLogEvents",
    "s3:GetObject",
    "s3:ListBucket",
    "s3:PutObject",
    "states:DescribeStateMachine",
    "states:DescribeStateMachineForExecution",
    "states:GetActivityTask",
    "states:ListExecutions",
    "states:SendTaskFailure",
    "states:SendTaskHeartbeat",
    "states:SendTaskSuccess",
    "states:StartExecution",
}
JOB_ACTIONS = {"dynamodb:DeleteItem", "states:DescribeExecution", "states:DescribeStateMachine", "states:StopExecution"}
RESOURCE_FIELDS = ["activityArn", "stateMachineArn", "executionArn", "TableName"]
TIMED_HANDLER = """
import time

def handler(event, context):
    began = time.monotonic()
    time.sleep(0.05 if event["items"] <= 30 else 1)
    return {"cents": event["items"] * 250, "span": [began, time.monotonic()], "terms": "x" * event.get("terms", 0)}
"""


class Ministack(StepFunctions):
    def __init__(self, port: int, calls_file: Path) -> None:
        super().__init__(port)
        self.port, self.calls_file = port, calls_file
        session, patient = boto3.Session("local", "local", region_name="us-east-1"), Config(read_timeout=320)
        self.functions = session.client("lambda", endpoint_url=self.environment["AWS_ENDPOINT_URL"], config=patient)

    def create_table(self, name: str) -> None:
        key = {"KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}], "BillingMode": "PAY_PER_REQUEST"}
        types = [{"AttributeName": "id", "AttributeType": "S"}]
        self.connect("dynamodb").create_table(TableName=name, AttributeDefinitions=types, **key)

    def new_table(self) -> str:
        name = f"limits-{uuid.uuid4().hex}"
        self.create_table(name)
        return name

    def outputs(self, stack: str) -> dict[str, str]:
        [described] = self.connect("cloudformation").describe_stacks(StackName=stack)["Stacks"]
        return {output["OutputKey"]: output["OutputValue"] for output in described["Outputs"]}

    def invoke(self, function: str) -> dict[str, Any]:
        summary = json.load(self.functions.invoke(FunctionName=function, Payload=b"{}")["Payload"])
        assert "stopped" in summary, summary
        return summary

    def tick(self, function: str) -> None:
        """On a busy machine ministack can be too slow for a call. That ends one invocation, and the next goes on."""
        answer = json.load(self.functions.invoke(FunctionName=function, Payload=b"{}")["Payload"])
        assert "stopped" in answer or "no reply within" in answer["errorMessage"], answer

    @contextmanager
    def ticking(self, function: str) -> Iterator[None]:
        """A tick a second after each has ended."""
        is_over = threading.Event()

        def keep_ticking() -> None:
            while not is_over.wait(1):
                self.tick(function)

        with ThreadPoolExecutor() as thread:
            ticks = thread.submit(keep_ticking)
            try:
                yield
            finally:
                is_over.set()
        ticks.result()

    def operate(self, *arguments: str) -> str:
        return run([WORKER, *arguments], {**self.environment, "AWS_ACCESS_KEY_ID": "operator"})

    def wait_for_free_leases(self, *source: str) -> None:
        def holders() -> list[Any]:
            status = json.loads(self.operate("status", "--json", "--no-search", *source))
            return [activity["holder"] for activity in status["activities"]]

        wait_until(lambda: not any(holders()), 120)

    def worker_calls(self) -> list[tuple[float, str, str | None]]:
        """When the worker called which action, and on what if the call says."""
        calls = []
        for call in map(json.loads, self.calls_file.read_text().splitlines()):
            if "Credential=operator/" in call["headers"]["authorization"]:
                continue
            service, _, operation = call["headers"].get("x-amz-target", "").partition(".")
            if operation:
                fields = json.loads(call["body"])
                resource = next(filter(None, map(fields.get, RESOURCE_FIELDS)), None)
                action = {"AWSStepFunctions": "states", "DynamoDB_20120810": "dynamodb"}[service] + ":" + operation
            elif "/s3/aws4_request" in call["headers"]["authorization"]:
                action = "s3:PutObject" if call["method"] == "PUT" else "s3:GetObject"
                resource = call["path"].split("/")[1] + "/*"
            else:
                *_, resource, operation = call["path"].rstrip("/").split("/")
                action = {"invocations": "lambda:InvokeFunction", "configuration": "lambda:GetFunctionConfiguration"}[
                    operation
                ]
            calls.append((call["at"], action, resource))
        return calls

    def grants(self, function: str) -> dict[str, list[str]]:
        iam, role = (
            self.connect("iam"),
            self.functions.get_function_configuration(FunctionName=function)["Role"].split("/")[-1],
        )
        documents = [
            iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"]
            for name in iam.list_role_policies(RoleName=role)["PolicyNames"]
        ]
        for attached in iam.list_attached_role_policies(RoleName=role)["AttachedPolicies"]:
            version = iam.get_policy(PolicyArn=attached["PolicyArn"])["Policy"]["DefaultVersionId"]
            documents.append(
                iam.get_policy_version(PolicyArn=attached["PolicyArn"], VersionId=version)["PolicyVersion"]["Document"]
            )
        granted: dict[str, list[str]] = {}
        for statement in (statement for document in documents for statement in document["Statement"]):
            for action in as_list(statement["Action"]):
                granted.setdefault(action, []).extend(as_list(statement["Resource"]))
        return granted

    def drain(self, worker: str, executions: list[str]) -> list[Any]:
        """Three ticks at a time, beside whatever the stack's own rules send."""
        with ThreadPoolExecutor() as ticks:
            wait_until(
                lambda: list(ticks.map(self.tick, [worker] * 3)) and not any(map(self.is_running, executions)), 240
            )
        return [self.result(execution) for execution in executions]

    def settings(self, worker: str) -> dict[str, str]:
        return self.functions.get_function_configuration(FunctionName=worker)["Environment"]["Variables"]

    def pass_large_payloads(self, machine: str, worker: str) -> None:
        s3, url = self.connect("s3"), self.settings(worker)["WORKER_PAYLOAD_BUCKET"]
        bucket = url.removeprefix("s3://")
        s3.put_object(Bucket=bucket, Key="items", Body=b"2", ContentType="application/json")
        task = {"items": {"@middy-store": f"{url}/items"}, "terms": 300_000}
        [pointer] = self.drain(worker, [self.start(machine, task)])
        key = pointer["@middy-store"].removeprefix(f"{url}/")
        result = json.load(s3.get_object(Bucket=bucket, Key=key)["Body"])
        assert (result["cents"], len(result["terms"])) == (500, 300_000)

    def empty_buckets(self) -> None:
        """CloudFormation deletes no other."""
        s3 = self.connect("s3")
        for bucket in (it["Name"] for it in s3.list_buckets()["Buckets"] if "payloads" in it["Name"]):
            for stored in s3.list_objects_v2(Bucket=bucket).get("Contents", []):
                s3.delete_object(Bucket=bucket, Key=stored["Key"])

    def assert_granted(self, worker: str, granted: set[str], used: set[str]) -> None:
        """Its role allows just the `granted` actions, it has made the `used` ones, and each call was allowed."""
        grants = self.grants(worker)
        assert grants.keys() == granted
        made = {(action, resource) for _, action, resource in self.worker_calls()}
        assert used <= {action for action, _ in made}
        for action, resource in made:
            allowed = (resource is None or arn.endswith(resource) or fnmatch(resource, arn) for arn in grants[action])
            assert any(allowed), (action, resource, grants)
        assert "*" not in [arn for arns in grants.values() for arn in arns]

    def assert_update_keeps_data(self, machine: str, worker: str, update: Callable[[], Any]) -> None:
        """For a stack with one activity, whose handler is a machine, and with a table and a bucket."""
        before = self.settings(worker)
        s3, bucket = self.connect("s3"), before["WORKER_PAYLOAD_BUCKET"].removeprefix("s3://")
        s3.put_object(Bucket=bucket, Key="kept", Body=b"1")

        def open_jobs() -> list[str]:
            status = json.loads(self.operate("status", "--json", "--no-search", "--worker", worker))
            return [job["execution"] for job in status["activities"][0]["jobs"]]

        with_job = self.start(machine, {"seconds": 3_000})
        wait_until(lambda: self.tick(worker) or open_jobs(), 120)
        [job] = open_jobs()
        self.operate("pause", "--worker", worker)
        self.wait_for_free_leases("--worker", worker)
        queued = self.start(machine, {"seconds": 1})
        activities = self.client.list_activities()["activities"]

        update()
        assert self.client.list_activities()["activities"] == activities
        kept = ["WORKER_TABLE", "WORKER_PAYLOAD_BUCKET"]
        assert [self.settings(worker)[name] for name in kept] == [before[name] for name in kept]
        assert s3.get_object(Bucket=bucket, Key="kept")["Body"].read() == b"1"
        assert open_jobs() == [job]
        self.client.stop_execution(executionArn=job, error="InvalidOrder")
        assert "ended the pause" in self.operate("resume", "--worker", worker)
        assert self.drain(worker, [queued]) == [{"seconds": 1}]

        def is_answered() -> bool:
            """The old job's task has failed, or its state has tried it again with a new job."""
            history = json.dumps(self.client.get_execution_history(executionArn=with_job)["events"], default=str)
            return "InvalidOrder" in history or "Job.Aborted" in history or open_jobs() not in ([], [job])

        wait_until(lambda: self.tick(worker) or is_answered(), 120)

    def create_job_machine(self) -> str:
        wait = {"Type": "Wait", "SecondsPath": "$.seconds", "End": True}
        return self.create_machine(json.dumps({"StartAt": "Job", "States": {"Job": wait}}))

    def play_many_activities(self, machine: str, worker: str) -> None:
        """The machine runs 24 activities that call a function side by side, and one whose handler is a machine."""
        assert len(json.dumps(self.settings(worker))) < 4096
        [results] = self.drain(worker, [self.start(machine, {"items": 2})])
        assert [result["cents"] for result in results] == [500] * 24 + [1]
        report = json.loads(self.operate("check", "--json", "--worker", worker))
        assert (report["errors"], [len(it["activity_tasks"]) for it in report["machines"]]) == (0, [25]), report
        no_bucket = {action for action in ACTIONS if not action.startswith("s3:")}
        self.assert_granted(worker, no_bucket | JOB_ACTIONS, JOB_ACTIONS - {"states:StopExecution"})

    def assert_picks_up_a_later_step(self, machine: str, worker: str) -> None:
        """The worker has had no task for longer than its five seconds, and still has a poll open."""
        definition = json.loads(self.client.describe_state_machine(stateMachineArn=machine)["definition"])
        definition["States"]["Rest"] = {"Type": "Wait", "Seconds": 15, "Next": definition["StartAt"]}
        later = json.dumps(definition | {"StartAt": "Rest"})
        self.client.update_state_machine(stateMachineArn=machine, definition=later)
        execution = self.start(machine, {"items": 1})
        wait_until(lambda: not self.is_running(execution), 120)
        events = self.client.get_execution_history(executionArn=execution)["events"]
        at = {event["type"]: event["timestamp"] for event in events}
        assert (at["ActivityStarted"] - at["ActivityScheduled"]).total_seconds() < 3
        self.wait_for_free_leases("--worker", worker)

    def play_scenario(self, machine: str, worker: str, update: Callable[[], Any], destroy: Callable[[], Any]) -> None:
        """`update` lowers the concurrency from 3 to 1, and adds the bucket for large payloads."""
        self.operate("pause", "--worker", worker)
        # An invocation that is already running learns of the pause within 10 s.
        self.wait_for_free_leases("--worker", worker)
        executions = [self.start(machine, {"items": items}) for items in range(1, 51)]
        assert self.invoke(worker)["stopped"] == "paused"
        # The emulator may take a moment to schedule the last execution's task.
        expected = rf"(?s) ~?50 [^\n]* paused by an operator\n.*--worker {worker}`"
        wait_until(lambda: re.search(expected, self.operate("status", "--worker", worker)))
        assert all(map(self.is_running, executions))

        self.operate("resume", "--worker", worker)
        results = self.drain(worker, executions)
        assert [result["cents"] for result in results] == [items * 250 for items in range(1, 51)]
        assert most_at_once([result["span"] for result in results]) == 3
        assert_rate([began for began, _ in (result["span"] for result in results)])

        # An invocation from before the update would keep the old limit.
        self.wait_for_free_leases("--worker", worker)
        update()
        results = self.drain(worker, [self.start(machine, {"items": 40}) for _ in range(3)])
        assert most_at_once([result["span"] for result in results]) == 1
        self.pass_large_payloads(machine, worker)

        used = {"lambda:InvokeFunction", "dynamodb:UpdateItem", "s3:PutObject", "states:StartExecution"}
        self.assert_granted(worker, ACTIONS, used | {"states:DescribeStateMachine"})
        [status] = json.loads(self.operate("status", "--json", "--no-search", "--worker", worker))["activities"]
        in_force = status["in_force"]
        assert in_force["requeue"] == {"value": True, "source": "machines"}, in_force
        assert in_force["breaker_failures"]["value"] == 10
        assert "InvalidOrder" in [error["value"] for error in in_force["input_errors"]]

        self.assert_picks_up_a_later_step(machine, worker)
        destroy()
        assert not self.functions.list_functions()["Functions"]
        assert not self.client.list_state_machines()["stateMachines"]


def assert_rate(starts: list[float]) -> None:
    """Five a second. A call can be late on a busy machine, so this looks at stretches of 25, with 1.5 s to spare."""
    starts = sorted(starts)
    assert min(last - first for first, last in zip(starts, starts[25:], strict=False)) >= 25 / 5 - 1.5


def zipped(path: Path, files: dict[str, str]) -> Path:
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path

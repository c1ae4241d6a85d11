"""The throwaway stack, and what a trial can do with it."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, Literal, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

HERE = Path(__file__).parent
# A retry would hide what a trial is to see, and a poll takes a minute.
ONE_ATTEMPT = Config(read_timeout=70, retries={"total_max_attempts": 1})
T = TypeVar("T")


@dataclass
class Finding:
    verdict: Literal["holds", "differs", "seen", "not tried", "error"]
    seen: str


def holds_if(condition: bool, seen: str) -> Finding:
    return Finding("holds" if condition else "differs", seen)


def error_of(call: Callable[[], Any]) -> str:
    """The code of the error that the call gets, or "success"."""
    try:
        call()
    except ClientError as error:
        return str(error.response["Error"]["Code"])
    return "success"


class Account:
    def __init__(self, stack: str, patience: float) -> None:
        self.stack, self.patience = stack, patience
        self.session: Any = boto3.Session()
        self.making_client = Lock()
        self.sfn = self.client("stepfunctions")
        self.functions = self.client("lambda")
        self.formation: Any = self.session.client("cloudformation")
        # By the logical ids of stack.yaml, and its outputs.
        self.ids: dict[str, str] = {}

    def client(self, service: str, **options: Any) -> Any:
        with self.making_client:
            return self.session.client(service, **{"config": ONE_ATTEMPT, **options})

    def create_stack(self) -> None:
        code = json.dumps((HERE / "function.py").read_text())
        template = (HERE / "stack.yaml").read_text().replace('"# @FUNCTION@"', code)
        self.formation.create_stack(StackName=self.stack, TemplateBody=template, Capabilities=["CAPABILITY_IAM"])
        try:
            self.formation.get_waiter("stack_create_complete").wait(StackName=self.stack, WaiterConfig=self.waiting())
        except Exception as error:
            events = self.formation.describe_stack_events(StackName=self.stack)["StackEvents"]
            reasons = [it.get("ResourceStatusReason", "") for it in events if it["ResourceStatus"] == "CREATE_FAILED"]
            raise SystemExit(f"The stack could not be created: {reasons[-1] if reasons else error}") from error
        for resource in self.formation.describe_stack_resources(StackName=self.stack)["StackResources"]:
            self.ids[resource["LogicalResourceId"]] = resource["PhysicalResourceId"]
        for output in self.formation.describe_stacks(StackName=self.stack)["Stacks"][0]["Outputs"]:
            self.ids[output["OutputKey"]] = output["OutputValue"]

    def delete_stack(self) -> None:
        self.formation.delete_stack(StackName=self.stack)
        self.formation.get_waiter("stack_delete_complete").wait(StackName=self.stack, WaiterConfig=self.waiting())

    def waiting(self) -> dict[str, int]:
        return {"Delay": 3, "MaxAttempts": 300}

    def wait_for(self, look: Callable[[], T]) -> T:
        """The first thing that `look` finds, or what it says once the patience is over."""
        deadline = time.monotonic() + self.patience
        while not (found := look()) and time.monotonic() < deadline:
            time.sleep(1)
        return found

    def start(self, machine: str, task: Any = None) -> str:
        return str(
            self.sfn.start_execution(stateMachineArn=self.ids[machine], input=json.dumps(task or {}))["executionArn"]
        )

    def poll(self) -> dict[str, Any]:
        return dict(self.sfn.get_activity_task(activityArn=self.ids["Work"]))

    def take_task(self, machine: str = "WorkMachine") -> tuple[str, str]:
        """A new execution, and its task's token."""
        execution = self.start(machine)
        return execution, self.poll()["taskToken"]

    def status(self, execution: str) -> str:
        return str(self.sfn.describe_execution(executionArn=execution)["status"])

    def wait_for_end(self, execution: str) -> str:
        self.wait_for(lambda: self.status(execution) != "RUNNING")
        return self.status(execution)

    def history(self, execution: str) -> list[dict[str, Any]]:
        return list(self.sfn.get_execution_history(executionArn=execution)["events"])

    def as_worker(self) -> Any:
        role = self.client("sts").assume_role(RoleArn=self.ids["WorkerRoleArn"], RoleSessionName="trial")["Credentials"]
        keys = {"aws_access_key_id": role["AccessKeyId"], "aws_secret_access_key": role["SecretAccessKey"]}
        return self.client("stepfunctions", aws_session_token=role["SessionToken"], **keys)

    def invoke(self, do: str, **options: str) -> dict[str, Any]:
        return dict(self.functions.invoke(FunctionName=self.ids["Function"], Payload=json.dumps({"do": do}), **options))

    def answer(self, do: str) -> Any:
        return json.load(self.invoke(do)["Payload"])

    def logged(self, text: str) -> list[str]:
        events = self.client("logs").filter_log_events(logGroupName=self.ids["Logs"], filterPattern=f'"{text}"')[
            "events"
        ]
        return [event["message"] for event in events if text in event["message"]]

"""What the template's parameters do."""

from typing import Any

from template import Template

ACTIVITY = "arn:aws:states:us-east-1:123456789012:activity:theirs"
KEY = "arn:aws:kms:us-east-1:123456789012:key/1"


def grants(template: Template) -> dict[str, Any]:
    statements = template.properties("WorkerRole")["Policies"][0]["PolicyDocument"]["Statement"]
    granted: dict[str, Any] = {}
    for statement in statements:
        for action in as_list(statement["Action"]):
            granted.setdefault(action, []).extend(as_list(statement["Resource"]))
    return granted


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def test_by_default_it_releases_and_every_grant_names_its_resource() -> None:
    template = Template()
    assert template.environment()["WORKER_RELEASE_ARN"] == "ReleaseMachine"
    assert grants(template)["states:SendTaskSuccess"] == ["Activity"]
    assert "ReleaseMachine" in grants(template)["states:StartExecution"]
    assert "*" not in str(grants(template))
    assert "ReservedConcurrentExecutions" not in template.properties("Worker")


def test_an_existing_activity_is_waited_on_unless_release_is_asked_for() -> None:
    template = Template(ActivityArn=ACTIVITY)
    environment = template.environment()
    assert (environment["WORKER_ACTIVITY_ARN"], environment["WORKER_RELEASE_ARN"]) == (ACTIVITY, "")
    assert not template.exists("Activity")
    assert "states:StartExecution" not in grants(template)
    assert Template(ActivityArn=ACTIVITY, PollMode="release").environment()["WORKER_RELEASE_ARN"] == "ReleaseMachine"


def test_a_key_reaches_the_worker_and_both_machines() -> None:
    template = Template(ActivityArn=ACTIVITY, ActivityKmsKeyArn=KEY)
    assert grants(template)["kms:Decrypt"] == [KEY]
    for role in ("ReleaseMachineRole", "SampleMachineRole"):
        assert template.properties(role)["ManagedPolicyArns"] == ["MachineKeyPolicy"]


def test_one_invocation_at_a_time_reserves_a_concurrency_of_one() -> None:
    assert Template(OneInvocationAtATime="true").properties("Worker")["ReservedConcurrentExecutions"] == 1

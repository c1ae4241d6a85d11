"""What the template's parameters do."""

import json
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


def test_it_watches_the_sample_or_the_listed_machines_or_nothing() -> None:
    for template, watched in [
        (Template(), ["SampleMachine"]),
        (Template(ActivityArn=ACTIVITY, WatchArns="one, two"), ["one", "two"]),
    ]:
        assert template.environment()["WORKER_WATCH_ARNS"] == ",".join(watched)
        assert grants(template)["states:ListExecutions"] == watched
        assert template.properties("Wake")["EventPattern"]["detail"]["stateMachineArn"] == watched
        assert template.environment()["WORKER_WAKE_GATE_ARN"] in grants(template)["states:StartExecution"]
    for template in [Template(ActivityArn=ACTIVITY), Template(PollEveryTick="true")]:
        assert template.environment()["WORKER_WATCH_ARNS"] == ""
        assert not any(template.exists(name) for name in ["Wake", "Sweep", "GateMachine"])


def test_alarms_are_optional_and_a_topic_turns_them_on() -> None:
    alarms = [name for name, it in Template().source["Resources"].items() if it["Type"] == "AWS::CloudWatch::Alarm"]
    assert len(alarms) == 4
    for alarm in alarms:
        assert not Template().exists(alarm)
        assert "AlarmActions" not in Template(Alarms="true").properties(alarm)
        assert Template(AlarmTopicArn="topic").properties(alarm)["AlarmActions"] == ["topic"]


def test_markers_can_neither_trip_nor_mask_an_alarm() -> None:
    template = Template(Alarms="true")
    release = json.loads(template.definition("ReleaseMachine"))
    assert not {"TimeoutSeconds", "HeartbeatSeconds"} & release["States"]["Release"].keys()
    assert release["TimeoutSeconds"] < template.source["Parameters"]["LongestWaitSeconds"]["MinValue"]
    assert template.properties("LongWaitsAlarm")["Metrics"][1]["MetricStat"]["Stat"] == "Maximum"

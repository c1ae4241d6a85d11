"""A machine does the same before and after `adopt`, and a SAM project gets there by the manual's page."""

import json
import subprocess
from pathlib import Path
from typing import Any

from harness import WORKER, run
from ministack_stack import Ministack, zipped
from reader import Reader, steps
from template import ROOT

HANDLER = """
import json


class BadAddress(Exception):
    pass


def handler(event, context):
    if "nowhere" in json.dumps(event) or context.function_name == "refuses":
        raise BadAddress("no such place")
    return {"lat": 1, "lon": 2, "got": event}
"""
EXAMPLE = (ROOT / "tests/inputs/calls-a-function.asl.json").read_text()
INVOKE = "arn:aws:states:::lambda:invoke"
FUNCTION = "${LocateArn}"


def machine(state: dict[str, Any], after: dict[str, Any] | None = None, **top: str) -> dict[str, Any]:
    catch = [{"ErrorEquals": ["BadAddress"], "Next": "Caught"}]
    states = {"Locate": {"Type": "Task", "Resource": INVOKE, "Catch": catch, "Next": "After", **state}}
    states |= {"After": {"Type": "Pass", "End": True, **(after or {})}, "Caught": {"Type": "Pass", "End": True}}
    return {"StartAt": "Locate", "States": states, **top}


def by_path(request: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return machine({"Parameters": {"FunctionName": FUNCTION, **request}, **fields})


def by_jsonata(payload: Any, after: dict[str, Any] | None = None, **fields: Any) -> dict[str, Any]:
    return machine(
        {"Arguments": {"FunctionName": FUNCTION, "Payload": payload}, **fields}, after, QueryLanguage="JSONata"
    )


WHOLE = {"Payload.$": "$"}
SHAPES = {
    "an object as Payload": by_path({"Payload": {"where.$": "$.row.address", "fixed": [1]}}, OutputPath="$.Payload"),
    "the whole input": by_path(WHOLE, OutputPath="$.Payload"),
    "a part of the input": by_path({"Payload.$": "$.row"}, ResultPath="$.reply"),
    "a part of InputPath": by_path({"Payload.$": "$.address"}, InputPath="$.row", OutputPath="$.Payload.got"),
    "no payload": by_path({}, OutputPath="$.Payload"),
    "the reply itself": by_path(WHOLE),
    "ResultSelector": by_path(WHOLE, ResultSelector={"at": {"lat.$": "$.Payload.lat"}}, ResultPath="$.place"),
    "OutputPath through ResultPath": by_path(WHOLE, ResultPath="$.reply", OutputPath="$.reply.Payload.lon"),
    "a result that is dropped": by_path(WHOLE, ResultPath=None),
    "JSONata": by_jsonata("{% $states.input.row %}", Output="{% $states.result.Payload %}"),
    "JSONata's reply itself": by_jsonata({"where": "{% $states.input.row.address %}"}),
    "Assign": by_jsonata(
        "{% $states.input %}",
        {"Output": {"kept": "{% $lat %}"}},
        Assign={"lat": "{% $states.result.Payload.lat %}"},
        Output="{% $states.input %}",
    ),
    "a function's ARN": machine({"Resource": FUNCTION, "InputPath": "$.row", "ResultPath": "$.place"}),
    "a Parallel": {
        "StartAt": "Both",
        "States": {"Both": {"Type": "Parallel", "Branches": [by_path(WHOLE, OutputPath="$.Payload")], "End": True}},
    },
    "a Map": json.loads(EXAMPLE),
}


def comparable(result: Any) -> Any:
    """A cause is the function's error as JSON, whose spacing and stack trace don't count."""

    def read_cause(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"Cause": json.loads(fields["Cause"])["errorMessage"]} if "Cause" in fields else fields

    assert not isinstance(result, tuple), result
    return json.loads(json.dumps(result), object_hook=read_cause)


def test_each_shape_gives_the_same_output_for_a_success_and_for_a_caught_error(
    ministack: Ministack, tmp_path: Path
) -> None:
    code = {"ZipFile": zipped(tmp_path / "handler.zip", {"app.py": HANDLER}).read_bytes()}
    runtime = {"Runtime": "python3.13", "Handler": "app.handler", "Role": "arn:aws:iam::000000000000:role/handler"}
    task = {"row": {"id": 1, "address": "here"}, "rows": [{"id": number, "address": "here"} for number in range(2)]}
    for name in ["answers", "refuses"]:
        function = ministack.functions.create_function(FunctionName=name, Code=code, Timeout=20, **runtime)
        activity = ministack.client.create_activity(name=name)["activityArn"]
        executions = {}
        for shape, definition in SHAPES.items():
            file = tmp_path / "machine.asl.json"
            file.write_text(json.dumps(definition).replace(FUNCTION, function["FunctionArn"]))
            before = file.read_text()
            file.write_text(ministack.operate("adopt", str(file), "--state", "Locate", "--activity", activity))
            assert json.loads(ministack.operate("check", "--json", str(file)))["errors"] == 0
            executions[shape] = [
                ministack.start(ministack.create_machine(it), task) for it in [before, file.read_text()]
            ]
        settings = {"WORKER_ACTIVITY_ARN": activity, "WORKER_FUNCTION": name, "WORKER_POLL_MODE": "hang-up"}
        summary = json.loads(run([WORKER, "invoke", "events/schedule.json"], ministack.environment | settings))
        assert summary["succeeded" if name == "answers" else "failed"] == len(SHAPES) + 1
        for shape, pair in executions.items():
            before, after = (comparable(ministack.result(execution)) for execution in pair)
            assert before == after, shape
            assert ("BadAddress" in json.dumps(after)) == (name == "refuses"), shape


TEMPLATE = """\
Transform: AWS::Serverless-2016-10-31
Outputs:
  Machine: {Value: !Ref Places}
Resources:
  Locate:
    Type: AWS::Serverless::Function
    Properties: {CodeUri: handler, Handler: app.handler, Runtime: python3.13, Timeout: 30}
  Places:
    Type: AWS::Serverless::StateMachine
    Properties:
      DefinitionUri: machine.asl.json
      Policies: [LambdaInvokePolicy: {FunctionName: !Ref Locate}]
      DefinitionSubstitutions:
        LocateArn: !GetAtt Locate.Arn
"""


def test_an_existing_sam_project_by_the_page(in_clone: Reader, ministack: Ministack, tmp_path: Path) -> None:
    project, page = tmp_path / "places", "docs/guides/existing-workflow.md"
    (project / "handler").mkdir(parents=True)
    for name, text in {"handler/app.py": HANDLER, "machine.asl.json": EXAMPLE, "template.yaml": TEMPLATE}.items():
        (project / name).write_text(text)
    init, adopt, deploy = steps(page)
    in_clone.run(f"cd '{project}'\n{deploy.commands.splitlines()[0]}")
    places = ministack.outputs("places")["Machine"]
    task = {"rows": [{"id": 1, "address": "here"}, {"id": 2, "address": "nowhere"}]}
    before = comparable(ministack.result(ministack.start(places, task)))

    resources, _, advice = in_clone.run(init.commands).partition("Wrote worker/.")
    resources = resources.replace("YourFunction", "Locate").replace("YourMachine", "Places")
    substitution = "ActivityArn: !Ref Queue"
    assert f"`{substitution}`" in (ROOT / page).read_text()
    (project / "template.yaml").write_text(f"{TEMPLATE}        {substitution}\n{resources}")
    in_clone.run(advice[advice.index("cargo lambda build") :])
    in_clone.follow(adopt, deploy)

    [worker] = [
        it["FunctionName"] for it in ministack.functions.list_functions()["Functions"] if "Worker" in it["FunctionName"]
    ]
    execution = ministack.start(places, task)
    assert comparable(ministack.drain(worker, [execution])) == [before]
    assert len(ministack.events(execution, "ActivityScheduled")) == 2
    assert "nothing to redrive" in ministack.operate("redrive", "--dry-run", "--stack", "places")
    missing = subprocess.run([WORKER, "status", "--stack", "other"], env=ministack.environment, capture_output=True)
    assert missing.returncode == 1
    assert b"other" in missing.stderr

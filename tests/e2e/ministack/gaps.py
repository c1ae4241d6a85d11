"""What AWS does and ministack leaves out. docs/aws.md lists each."""

import asyncio
import json
import threading
import time
from typing import Any

from ministack.core import lambda_runtime
from ministack.services import cloudformation, lambda_svc, stepfunctions
from ministack.services.cloudformation import changesets, engine, handlers, provisioners, stacks

check_capabilities = provisioners._check_nested_stack_capabilities
update_resource = provisioners._update_resource
delete_nested_stack = provisioners._cfn_nested_stack_delete
evaluate_conditions = engine._evaluate_conditions
create_activity = stepfunctions._create_activity
add_event = stepfunctions._add_event
execute_task = stepfunctions._execute_task
invoke_resource = stepfunctions._invoke_resource
apply_parameters = stepfunctions._apply_parameters
get_activity_task = stepfunctions._get_activity_task
start_execution = stepfunctions._start_execution
describe_machine_for_execution = stepfunctions._describe_state_machine_for_execution
stop_execution = stepfunctions._stop_execution
execute_function = lambda_svc._execute_function_warm

# A function's process passes on only a message, so the error's name goes in front of this.
AFTER_NAME = " is the name of: "

# The execution that this thread is running, and its latest event.
running = threading.local()


def check_and_transform(parent: str, template: dict[str, Any]) -> None:
    check_capabilities(parent, template)
    transformed = dict(engine._apply_transforms(template))
    template.clear()
    template.update(transformed)


def update_keeping_attributes(
    kind: str, physical_id: str, old: Any, new: Any, stack: str, logical_id: str | None = None, old_attrs: Any = None
) -> Any:
    resource = cloudformation._stacks.get(stack, {}).get("_resources", {}).get(logical_id, {})
    return update_resource(kind, physical_id, old, new, stack, logical_id, old_attrs or resource.get("Attributes"))


def delete_all_but_retained(physical_id: str, properties: dict[str, Any]) -> None:
    """A nested stack's resources have their DeletionPolicy too."""
    stack = cloudformation._stacks.get(provisioners._nested_stack_lookup_name(physical_id), {})
    for name, resource in stack.get("_template", {}).get("Resources", {}).items():
        if resource.get("DeletionPolicy") in provisioners._RETAINING_POLICIES:
            stack["_resources"].pop(name, None)
    delete_nested_stack(physical_id, properties)


def evaluate_with_joins(template: dict[str, Any], parameters: dict[str, Any]) -> Any:
    def join(node: dict[str, Any]) -> Any:
        if "Fn::Join" not in node:
            return node
        separator, items = node["Fn::Join"]
        return separator.join(parameters[items["Ref"]]["Value"].split(","))

    conditions = json.loads(json.dumps(template.get("Conditions", {})), object_hook=join)
    return evaluate_conditions({"Conditions": conditions}, parameters)


def create_activity_once(request: dict[str, Any]) -> Any:
    """CreateActivity is idempotent, so a client may retry it."""
    for activity in stepfunctions._activities.values():
        if activity["name"] == request.get("name"):
            return stepfunctions.json_response({key: activity[key] for key in ["activityArn", "creationDate"]})
    return create_activity(request)


def provision_activity(_logical_id: str, properties: dict[str, Any], _stack: str) -> tuple[str, dict[str, str]]:
    status, _, body = create_activity({"name": properties["Name"]})
    if status >= 400:
        raise ValueError(body)
    arn = json.loads(body)["activityArn"]
    return arn, {"Arn": arn, "Name": properties["Name"]}


def remove_activity(arn: str, _properties: dict[str, Any]) -> None:
    stepfunctions._delete_activity({"activityArn": arn})


def execute_task_of(state: dict[str, Any], task: Any, execution: dict[str, Any], context: Any) -> Any:
    running.execution, running.events = execution, []
    return execute_task(state, task, execution, context)


def invoke_with_payload(resource: str, request: Any) -> Any:
    """With no payload, a function gets an empty object, and not the request."""
    return invoke_resource(resource, {"Payload": {}, **request} if resource.endswith("lambda:invoke") else request)


def apply_even_empty_parameters(state: dict[str, Any], data: Any, context: Any = None) -> Any:
    return {} if state.get("Parameters") == {} else apply_parameters(state, data, context)


def add_activity_event(execution: dict[str, Any], kind: str, details: Any = None) -> Any:
    """An activity's task is `ActivityScheduled`, and not `TaskScheduled`. Each event links to the one before."""
    own = (details or {}).get(f"task{kind.removeprefix('Task')}EventDetails", {})
    if ":activity:" not in own.get("resource", ""):
        return add_event(execution, kind, details)
    step = kind.removeprefix("Task")
    return add_to_task(execution, running.events, step, {f"activity{step}EventDetails": own})


def add_to_task(execution: dict[str, Any], events: list[Any], step: str, details: dict[str, Any]) -> Any:
    link = {"previousEventId": events[-1]["id"] if events else 0}
    events.append(add_event(execution, f"Activity{step}", details | link))
    return events[-1]


class Tokens(dict[str, Any]):
    """Remembers whose task each token is."""

    def __setitem__(self, token: str, task: dict[str, Any]) -> None:
        whose = {"execution": getattr(running, "execution", None), "events": getattr(running, "events", None)}
        super().__setitem__(token, task | whose)


async def get_and_record_task(request: dict[str, Any]) -> Any:
    """A poll gets a task as soon as there is one. ministack would look only twice a second."""
    deadline = time.monotonic() + 60
    while stepfunctions._activity_tasks.get(request.get("activityArn")) == []:
        if time.monotonic() >= deadline:
            return stepfunctions.json_response({})
        await asyncio.sleep(0.05)
    response = await get_activity_task(request)
    task = stepfunctions._task_tokens.get(json.loads(response[2]).get("taskToken"))
    if task and task["events"]:
        add_to_task(task["execution"], task["events"], "Started", {})
    return response


def start_and_keep_definition(request: dict[str, Any]) -> Any:
    response = start_execution(request)
    if execution := stepfunctions._executions.get(json.loads(response[2]).get("executionArn")):
        execution["definition"] = stepfunctions._state_machines[execution["stateMachineArn"]]["definition"]
    return response


def describe_own_definition(request: dict[str, Any]) -> Any:
    """An execution has the definition that it started with, and not its state machine's current one."""
    response = describe_machine_for_execution(request)
    execution = stepfunctions._executions.get(request.get("executionArn"), {})
    if response[0] >= 400 or "definition" not in execution:
        return response
    return stepfunctions.json_response(json.loads(response[2]) | {"definition": execution["definition"]})


def stop_and_close_tasks(request: dict[str, Any]) -> Any:
    response = stop_execution(request)
    for token, task in list(stepfunctions._task_tokens.items()):
        if task["execution"] and task["execution"]["executionArn"] == request.get("executionArn"):
            del stepfunctions._task_tokens[token]
    return response


def execute_and_name_error(*arguments: Any, **options: Any) -> Any:
    result = execute_function(*arguments, **options)
    if result.get("error") and AFTER_NAME in result["body"]["errorMessage"]:
        name, _, message = result["body"]["errorMessage"].partition(AFTER_NAME)
        result["body"] = {"errorType": name, "errorMessage": message}
    return result


def name_errors_in(script: str, message: str, name: str) -> None:
    source = getattr(lambda_runtime, script)
    assert message in source
    setattr(lambda_runtime, script, source.replace(message, f'{name} + "{AFTER_NAME}" + {message}'))


def install() -> None:
    name_errors_in("_PYTHON_WORKER_SCRIPT", 'str(e), "trace"', "type(e).__name__")
    name_errors_in("_NODEJS_WORKER_SCRIPT", "String(err.message || err), trace", "err.name")
    lambda_svc._execute_function_warm = execute_and_name_error
    activity = {"create": provision_activity, "delete": remove_activity}
    provisioners._RESOURCE_HANDLERS["AWS::StepFunctions::Activity"] = activity
    provisioners._RESOURCE_HANDLERS["AWS::CloudFormation::Stack"]["delete"] = delete_all_but_retained
    stepfunctions._task_tokens = Tokens()
    stepfunctions._add_event = add_activity_event
    stepfunctions._execute_task = execute_task_of
    stepfunctions._invoke_resource = invoke_with_payload
    stepfunctions._apply_parameters = apply_even_empty_parameters
    stepfunctions._get_activity_task = get_and_record_task
    stepfunctions._start_execution = start_and_keep_definition
    stepfunctions._describe_state_machine_for_execution = describe_own_definition
    stepfunctions._stop_execution = stop_and_close_tasks
    stepfunctions._create_activity = create_activity_once
    for module in [changesets, engine, handlers, stacks]:
        module._evaluate_conditions = evaluate_with_joins
    provisioners._check_nested_stack_capabilities = check_and_transform
    provisioners._update_resource = update_keeping_attributes

"""What AWS does and ministack leaves out. docs/aws.md lists each."""

import json
from typing import Any

from ministack.services import cloudformation, stepfunctions
from ministack.services.cloudformation import engine, provisioners

check_capabilities = provisioners._check_nested_stack_capabilities
update_resource = provisioners._update_resource
evaluate_conditions = engine._evaluate_conditions
create_activity = stepfunctions._create_activity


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


def install() -> None:
    stepfunctions._create_activity = create_activity_once
    engine._evaluate_conditions = evaluate_with_joins
    provisioners._check_nested_stack_capabilities = check_and_transform
    provisioners._update_resource = update_keeping_attributes

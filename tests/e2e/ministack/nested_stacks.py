"""What CloudFormation does for a nested stack, and ministack does only for the root."""

from typing import Any

from ministack.services import cloudformation
from ministack.services.cloudformation import engine, provisioners

check_capabilities = provisioners._check_nested_stack_capabilities
update_resource = provisioners._update_resource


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


def install() -> None:
    provisioners._check_nested_stack_capabilities = check_and_transform
    provisioners._update_resource = update_keeping_attributes

"""The admission policy without which the controller serves no snapshot, fork or rollback."""

from api.model import Json
from api.sandboxes import names
from api.sandboxes.snapshot import GUARD, GUARD_PROBE, USE_VERB
from controller.operator.component import manifest
from dataplane.router.auth import ACCESS_SUBRESOURCE, ACCESS_VERB
from sandboxctl.install.components import PART_OF

_API_VERSION = "admissionregistration.k8s.io/v1"
_SANDBOXES = f"authorizer.group('{names.GROUP}').resource('sandboxes').namespace(request.namespace)"
_SNAPSHOTS = (
    f"authorizer.group('{names.OUR_GROUP}').resource('sandboxsnapshots')"
    ".namespace(request.namespace)"
)


def snapshot_guard() -> list[Json]:
    kinds = {
        "apiGroups": [names.OUR_GROUP],
        "apiVersions": ["*"],
        "operations": ["CREATE"],  # what a request names cannot be edited
        "resources": ["sandboxsnapshots", "sandboxforks", "sandboxrollbacks"],
    }
    variables = {
        "sandbox": "dyn(object.spec).?sandbox.orValue('')",
        "snapshot": "dyn(object.spec).?snapshot.orValue('')",
        "unchecked": f"{_SNAPSHOTS}.subresource('unchecked').check('create').allowed()",
    }
    may_enter = f"{_SANDBOXES}.subresource('{ACCESS_SUBRESOURCE}').name(variables.sandbox)"
    checks = {
        f"object.metadata.name != '{GUARD_PROBE}'": "'this name is reserved'",
        f"variables.sandbox == '' || {may_enter}.check('{ACCESS_VERB}').allowed()"
        " || variables.unchecked": (
            f"'you may not enter that sandbox: that needs {ACCESS_VERB}"
            f" sandboxes/{ACCESS_SUBRESOURCE} on ' + string(variables.sandbox)"
        ),
        f"variables.snapshot == '' || {_SNAPSHOTS}.name(variables.snapshot)"
        f".check('{USE_VERB}').allowed() || variables.unchecked": (
            f"'you may not {USE_VERB} the SandboxSnapshot ' + string(variables.snapshot)"
        ),
    }
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [kinds]},
        "variables": [{"name": name, "expression": text} for name, text in variables.items()],
        "validations": [
            {"expression": check, "messageExpression": message, "reason": "Forbidden"}
            for check, message in checks.items()
        ],
    }
    metadata = {"name": GUARD, "labels": PART_OF}
    binding = {"policyName": GUARD, "validationActions": ["Deny"]}
    return [
        manifest(_API_VERSION, "ValidatingAdmissionPolicy", metadata, spec=spec),
        manifest(_API_VERSION, "ValidatingAdmissionPolicyBinding", metadata, spec=binding),
    ]

"""The admission policy without which the gateway serves no credential."""

from api.model import Json
from api.sandboxes import names
from api.sandboxes.egress import MOST_CREDENTIALS
from controller.operator.component import manifest
from dataplane.egress.credentials import GUARD
from dataplane.egress.publisher import OURS

# No such path exists. The controller has this right, so that it can copy a short form's policy.
DELEGATE_RULE = {"apiGroups": [""], "resources": ["secrets/sandbox-credential"], "verbs": ["get"]}

_API_VERSION = "admissionregistration.k8s.io/v1"
_SECRETS = "authorizer.group('').resource('secrets').namespace(request.namespace)"
_AGE = ("annotations", names.SOURCE_CREATED_AT)
_UNMARKED = "['', '', '']"
# The gateway trusts only what is younger than the guard. So Argo CD applies it a wave early, and
# no tool takes it away in a reinstall.
_FIRST_IN_AND_NEVER_OUT = {
    "argocd.argoproj.io/sync-wave": "-1",
    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    "helm.sh/resource-policy": "keep",
    "kustomize.toolkit.fluxcd.io/prune": "disabled",
}
_IS_CLAIM = "request.kind.kind == 'SandboxClaim'"


def credential_guard() -> list[Json]:
    kinds = {
        "apiGroups": [names.OUR_GROUP, names.EXTENSIONS_GROUP],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["sandboxpolicies", "sandboxes", "sandboxclaims"],
    }
    earlier = f"oldObject == null ? {_UNMARKED} : {_marks('oldObject')}"
    # Most writes, and all those of the controller to claims, end at this condition.
    edited = (
        f"{_IS_CLAIM} ? {_marks('object')} != ({earlier})"
        f" : oldObject == null || {_egress('object')} != {_egress('oldObject')}"
        f" || {_entry('object', *_AGE)} != {_entry('oldObject', *_AGE)}"
    )
    variables = {
        "credentials": f"{_IS_CLAIM} ? dyn([]) : {_egress('object')}.?credentials.orValue([])",
        "delegated": f"{_SECRETS}.subresource('sandbox-credential').check('get').allowed()",
        "marks": f"{_IS_CLAIM} ? {_marks('object')} : {_UNMARKED}",
        "earlier": earlier,
    }
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [kinds]},
        "matchConditions": [{"name": "edited", "expression": edited}],
        "variables": [{"name": name, "expression": text} for name, text in variables.items()],
        # One each, because an expression may ask the authorizer only twice.
        "validations": [
            *map(_may_use, range(MOST_CREDENTIALS)),
            *map(_may_name, range(2)),
            _IS_THAT_USER,
        ],
    }
    metadata = {"name": GUARD, "labels": OURS, "annotations": _FIRST_IN_AND_NEVER_OUT}
    binding = {"policyName": GUARD, "validationActions": ["Deny"]}
    return [
        manifest(_API_VERSION, "ValidatingAdmissionPolicy", metadata, spec=spec),
        manifest(_API_VERSION, "ValidatingAdmissionPolicyBinding", metadata, spec=binding),
    ]


def _egress(obj: str) -> str:
    spec = f"dyn({obj}.spec)"
    return (
        f"(request.kind.kind == 'Sandbox' ? {spec}.?policy.?egress : {spec}.?egress).orValue({{}})"
    )


def _marks(obj: str) -> str:
    """A claim's Secret, as a label and as an annotation, and its user."""
    places = (("labels", names.SECRET), ("annotations", names.SECRET), ("annotations", names.USER))
    return f"[{', '.join(_entry(obj, *place) for place in places)}]"


def _entry(obj: str, place: str, key: str) -> str:
    entries = f"{obj}.metadata.{place}"
    present = f"has({entries}) && {entries} != null && '{key}' in {entries}"
    return f"({present} ? string({entries}['{key}']) : '')"


def _may_use(index: int) -> Json:
    """With fromClaim there is no name, which asks about every Secret: any claim's would be sent."""
    secret = f"variables.credentials[{index}].?secret.orValue('')"
    return _check(
        f"size(variables.credentials) <= {index} || variables.delegated"
        f" || {_SECRETS}.name({secret}).check('get').allowed()",
        f"'egress.credentials[{index}]: you may not read '"
        f" + ({secret} == '' ? 'every Secret here, as fromClaim needs'"
        f" : 'the Secret ' + string({secret}))",
    )


def _may_name(index: int) -> Json:
    secret = f"variables.marks[{index}]"
    return _check(
        f"{secret} in ['', variables.earlier[{index}]]"
        f" || {_SECRETS}.name({secret}).check('get').allowed()",
        f"'{names.SECRET}: you may not read the Secret ' + {secret}",
    )


def _check(expression: str, message: str) -> Json:
    return {"expression": expression, "messageExpression": message, "reason": "Forbidden"}


_IS_THAT_USER = _check(
    "variables.marks[2] in ['', variables.earlier[2]] || (oldObject == null"
    " && (variables.marks[2] == request.userInfo.username"
    " || authorizer.group('').resource('users').name(variables.marks[2])"
    ".check('impersonate').allowed()))",
    f"'{names.USER} can be set only at creation, to ' + request.userInfo.username"
    " + ' or to a user whom you may impersonate'",
)

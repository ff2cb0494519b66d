"""config/admission, as Kyverno's ValidatingPolicies.

Kyverno gives a creation an empty oldObject, not a null one. So the source asks request.operation.
"""

import re
from pathlib import Path

import yaml

from api.model import Json

_SOURCE = Path(__file__).parent.parent / "config/admission"

# Kyverno 1.15 lacks Kubernetes' quantity(), so quantities are compared as numbers of billionths.
_QUANTITY = r"quantity\(((?:[^()]|\([^()]*\))*)\)"
_COMPARISON = re.compile(rf"{_QUANTITY}\.isGreaterThan\({_QUANTITY}\)")
_UNITS = {
    **{unit: 1000.0**power for power, unit in enumerate([*"num", "", *"kMGTPE"])},
    **{f"{unit}i": 1e9 * 1024**power for power, unit in enumerate("KMGTPE", 1)},
}
_NUMBER = (
    "double({0}.find('^[-+]?[0-9.]+([eE][-+]?[0-9]+)?')) * variables.units[{0}.find('[a-zA-Z]*$')]"
)


def kyverno_files() -> dict[str, list[Json]]:
    listed = yaml.safe_load((_SOURCE / "kustomization.yaml").read_text())["resources"]
    return {
        name: _converted([*yaml.safe_load_all((_SOURCE / name).read_text())]) for name in listed
    }


def _converted(documents: list[Json]) -> list[Json]:
    bindings = {d["spec"]["policyName"]: d["spec"] for d in documents if "policyName" in d["spec"]}
    policies = [each for each in documents if each["kind"] == "ValidatingAdmissionPolicy"]
    return [_policy(each, bindings[each["metadata"]["name"]]) for each in policies]


def _policy(policy: Json, binding: Json) -> Json:
    """Kyverno has no bindings, so the policy takes in what its binding says."""
    spec = _without_quantities(policy["spec"])
    constraints = spec["matchConstraints"] | binding.get("matchResources", {})
    return {
        "apiVersion": "policies.kyverno.io/v1alpha1",
        "kind": "ValidatingPolicy",
        "metadata": policy["metadata"],
        "spec": spec
        | {
            "matchConstraints": constraints,
            "validationActions": binding["validationActions"],
            # A background scan takes each object as new, and would report what came before.
            "evaluation": {"background": {"enabled": False}},
        },
    }


def _without_quantities(spec: Json) -> Json:
    def compared(found: re.Match[str]) -> str:
        return " > ".join(map(_NUMBER.format, found.groups()))

    validations = [
        each | {"expression": _COMPARISON.sub(compared, each["expression"])}
        for each in spec["validations"]
    ]
    if validations == spec["validations"]:
        return spec
    units = {"name": "units", "expression": repr(_UNITS)}
    return spec | {"variables": [*spec["variables"], units], "validations": validations}

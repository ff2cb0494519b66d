"""YAML that Kubernetes reads as it was meant."""

import re
from collections.abc import Iterable

import yaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# Kubernetes reads these as booleans and numbers, though PyYAML does not. This has them quoted.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:bool",
    re.compile(r"^([yYnN]|[-+]?[0-9._]+[eE][-+]?[0-9]+|0o[0-7]+|[-+]?0[0-9_]+)$"),
    None,
)


def to_yaml(documents: Iterable[object]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=100, allow_unicode=True)

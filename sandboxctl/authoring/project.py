"""Write a new operator's project from the files in `template`."""

import keyword
import re
import sys
from importlib import resources
from pathlib import Path
from string import Template

from api import SetupError
from api.selectors import is_object_name
from api.version import VERSION
from controller.operator.operator import OPERATOR_NAME

_OUR_PACKAGES = {
    "api",
    "controller",
    "dataplane",
    "envtest",
    "informers",
    "sandboxctl",
    "workqueue",
}
_BESIDE_IT = {"faults", "tests", "wheels", "pytest", "yaml", "kubernetes", "click", "rich"}
# The names that its files import, or give to something else.
_IMPORTED = {"ConfigMap", "Campaign", "Workload", "Trial", "Annotated", "Meta", "ObjectMeta"}
_IMPORTED |= {"Condition", "Context", "Controller", "Model", "Operator", "Resource", "Status"}


def write_project(folder: Path, kind: str, group: str) -> list[Path]:
    name = folder.absolute().name
    values = {"kind": kind, "group": group, "name": name, "package": name.replace("-", "_")}
    _check(folder, **values)
    files = {}
    for source in resources.files(__package__).joinpath("template").iterdir():
        # In a template's name, `~` separates folders and `dot-` stands for a leading dot.
        path = source.name.removesuffix(".in").replace("~", "/").replace("dot-", ".")
        text = Template(source.read_text("utf-8")).substitute(values, version=VERSION)
        files[folder / path.replace("PACKAGE", values["package"])] = text
    try:
        for file, text in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
    except OSError as error:
        raise SetupError(f"cannot write in {folder}: {error.strerror}", "Choose another.") from None
    return sorted(files)


def _check(folder: Path, kind: str, group: str, name: str, package: str) -> None:
    if not re.fullmatch("[A-Z][A-Za-z0-9]{0,39}", kind) or keyword.iskeyword(kind):
        raise SetupError(f"{kind!r} cannot name a kind", "Write it like Website or MailRelay.")
    if kind in _IMPORTED:
        raise SetupError(f"the project imports a class called {kind}", "Choose another kind.")
    if not (is_object_name(group) and "." in group):
        raise SetupError(f"{group!r} cannot name a group", "Write it like web.example.com.")
    if not OPERATOR_NAME.fullmatch(name):
        rule = "Use up to 50 lower-case letters, digits and dashes, starting with a letter."
        raise SetupError(f"the folder's name {name!r} cannot name an operator", rule)
    if keyword.iskeyword(package) or package in {
        *sys.stdlib_module_names,
        *_OUR_PACKAGES,
        *_BESIDE_IT,
    }:
        raise SetupError(f"Python has a use for the name {package}", f"Try {name}-operator.")
    if folder.exists() and (
        not folder.is_dir()
        or any(not p.name.startswith(".") or p.is_file() for p in folder.iterdir())
    ):
        raise SetupError(f"{folder} is not an empty folder", "Nothing was written. Name a new one.")

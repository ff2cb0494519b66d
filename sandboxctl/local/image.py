"""The controller's image for the local node, from the packages that are running us."""

import re
from importlib import metadata, resources
from pathlib import Path

from envtest.node.images import (
    DEFAULT_PATH,
    PYTHON_LIBRARY,
    Files,
    files_under,
    python_files,
    shared_libraries,
    write_image,
)
from sandboxctl.install.manifests import IMAGE, USER

_OUR_PACKAGES = ("api", "controller", "informers", "workqueue")
_DEPENDENCIES = (
    "aiohttp",
    "cachetools",
    "kubernetes",
    "msgspec",
    "prometheus-client",
    "pyyaml",
    "structlog",
    "uvloop",
)
_UNUSED = re.compile(r"\.\./|kubernetes/aio/|.*\.(c|h|pyi|pyx|pxd|pxi)$")
_SITE = f"{PYTHON_LIBRARY}/site-packages"


def build_controller_image(archive: Path) -> None:
    """Like the Dockerfile's: non-root, with no need to write anywhere. It lacks tracing."""
    libraries = _dependency_files()
    native = [path for path in libraries.values() if path.suffix == ".so"]
    config = {
        "Entrypoint": ["python3", "-m", "controller.main"],
        "Env": [DEFAULT_PATH, f"PYTHONPATH=/{_SITE}"],
        "User": f"{USER}:{USER}",
    }
    layers = [python_files(), {**shared_libraries(native), **libraries}, _our_files()]
    write_image(archive, IMAGE, layers, config)


def _our_files() -> Files:
    files: dict[str, Path] = {}
    for package in _OUR_PACKAGES:
        folder = Path(str(resources.files(package)))
        files |= {
            f"{_SITE}/{path.relative_to(folder.parent)}": path for path in files_under(folder)
        }
    return files


def _dependency_files() -> dict[str, Path]:
    files: dict[str, Path] = {}
    pending, seen = list(_DEPENDENCIES), set()
    while pending:
        try:
            distribution = metadata.distribution(pending.pop())
        except metadata.PackageNotFoundError:  # needed only on another platform or Python
            continue
        if distribution.name in seen:
            continue
        seen.add(distribution.name)
        needs = (need for need in distribution.requires or () if not re.search(r"extra\s*==", need))
        pending += [re.split(r"[^-\w.]", need, maxsplit=1)[0] for need in needs]
        wanted = (file for file in distribution.files or () if not _UNUSED.match(str(file)))
        files |= {
            f"{_SITE}/{file}": path for file in wanted if (path := Path(file.locate())).is_file()
        }
    return files

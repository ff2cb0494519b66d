"""The tools of the local runtime image: this machine's bash, GNU tools, git, curl and pip."""

import importlib.util
import subprocess
from collections.abc import Mapping
from pathlib import Path

from envtest.node.images import PYTHON_LIBRARY, Files, files_under, shared_libraries
from envtest.programs.debian import system_programs

_COREUTILS = """
    base64 basename cat chmod chown cksum comm cp cut date dd df dirname du echo env expr false fold
    head id install join ln ls md5sum mkdir mkfifo mktemp mv nice nl nohup nproc od paste printenv
    printf pwd readlink realpath rm rmdir seq sha1sum sha256sum sha512sum shuf sleep sort split stat
    stty sync tac tail tee test timeout touch tr true truncate tty uname uniq wc whoami yes
"""
_PACKAGES = {
    **{name: (name,) for name in ("bash", "curl", "git", "grep", "gzip", "sed", "tar")},
    "coreutils": tuple(_COREUTILS.split()),
    "diffutils": ("cmp", "diff"),
    "findutils": ("find", "xargs"),
}
_UTF8_LOCALE = Path("/usr/lib/locale/C.utf8")
_GIT_HELPERS = (
    "git-remote-http",
    "git-remote-https",
    "git-sh-setup",
    "git-sh-i18n",
    "git-submodule",
)


async def tool_programs() -> dict[str, Path]:
    return await system_programs(_PACKAGES)


def tool_files(programs: Mapping[str, Path]) -> Files:
    """They go in /usr/bin, before busybox's in /bin."""
    files = {f"usr/bin/{name}": path.resolve() for name, path in programs.items()}
    # Beside the program, in case that was unpacked elsewhere than git expects.
    said = subprocess.run(
        [programs["git"], "--exec-path"], capture_output=True, text=True, check=True
    )
    home = Path(said.stdout.strip())
    helpers = next(
        each
        for each in (files["usr/bin/git"].parent.parent / "lib/git-core", home)
        if each.is_dir()
    )
    files |= {f"{home.relative_to('/')}/{name}": helpers / name for name in _GIT_HELPERS}
    links = {
        "bin/sh": "/usr/bin/bash",
        "bin/bash": "/usr/bin/bash",
        "usr/bin/git-upload-pack": "git",
        "usr/bin/git-receive-pack": "git",
    }
    templates = {"usr/share/git-core/templates/description": b"Unnamed repository\n"}
    return {
        **shared_libraries([*files.values()], with_unpacked=True),
        **files,
        **links,
        **templates,
        **{str(path.relative_to("/")): path for path in files_under(_UTF8_LOCALE)},
    }


def ensurepip_files() -> Files:
    """For `python -m venv`. Debian packages it apart."""
    if not (spec := importlib.util.find_spec("ensurepip")) or not spec.origin:
        return {}
    folder = Path(spec.origin).parent
    return {
        f"{PYTHON_LIBRARY}/{path.relative_to(folder.parent)}": path for path in files_under(folder)
    }

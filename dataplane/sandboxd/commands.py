"""A command as a caller gives it, and the shell and the variables that it then gets."""

import os
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from api.sandboxd import JAVA_TRUST_STORE
from dataplane.sandboxd.cgroup import cpu_limit
from dataplane.sandboxd.errors import as_text, invalid
from dataplane.sandboxd.root import Root

SHELL = "/bin/sh"

_BASH = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash")
_LONGEST_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux's
_PIECE_CHARACTERS = _LONGEST_ARGUMENT_BYTES // 4
_LONGEST_TITLE = 1000
_WRAPPER = "sh -c "
_OPENMP = "OMP_NUM_THREADS"
# Each would override the user's own OMP_NUM_THREADS, so they follow that.
_FOLLOWING_OPENMP = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_OTHER_THREAD_COUNTS = ("GOMAXPROCS", "NUMBA_NUM_THREADS", "PYTHON_CPU_COUNT", "RAYON_NUM_THREADS")


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str = ""
    anywhere: bool = False
    """`cwd` is absolute, and may lie outside the root."""

    @property
    def script(self) -> str | None:
        """The text of a command for the shell, which is how the SDKs send every command."""
        *start, text = self.arguments or [""]
        return text if start == [SHELL, "-c"] else None

    @property
    def title(self) -> str:
        return as_text((self.script or shlex.join(self.arguments))[:_LONGEST_TITLE])

    @property
    def inner_script(self) -> str | None:
        """The text, if a framework has wrapped it once more, as `sh -c 'TEXT'`."""
        if not (self.script and self.script.startswith(_WRAPPER)):
            return None
        quoted = self.script.removeprefix(_WRAPPER)
        text = quoted[1:-1].replace("'\"'\"'", "'") if quoted.startswith("'") else quoted
        return text if shlex.quote(text) == quoted else None


def check_variables(env: Mapping[str, str]) -> None:
    if any("\0" in text for text in (*env, *env.values())):
        raise invalid("a variable cannot hold a NUL")
    if any("=" in name or not name for name in env):
        raise invalid("a variable's name cannot be empty or hold a =")


def words_of(command: str | list[str]) -> list[str]:
    """The REST API takes a line for the shell, or a list of arguments."""
    return [SHELL, "-c", command] if isinstance(command, str) else command


# Takes a command whose folder is absolute and checked, and gives one with all its variables.
Launcher: TypeAlias = Callable[[Command], Command]


def take_prefixed_variables(prefix: str) -> dict[str, str]:
    """Remove them from our own environment, and return them without the prefix."""
    names = [name for name in os.environ if prefix and name.startswith(prefix) and name != prefix]
    return {name.removeprefix(prefix): os.environ.pop(name) for name in names}


def environment_at_start() -> dict[str, str]:
    """Without the LC_CTYPE that Python adds. Call it before the process's title is changed."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (e.partition("=") for e in entries) if name}


class NativeLauncher:
    """Runs programs of the image, with what makes a container behave as a whole computer would."""

    def __init__(self, root: Root, variables: Mapping[str, str], cpus: int | None) -> None:
        self._variables = dict(variables)
        self._cpus = cpus
        if not is_writable(variables.get("HOME", "/")):  # as for a user that the image lacks
            self._variables["HOME"] = root.path
        self._root_is_foreign = os.stat(root.path).st_uid != os.getuid()
        self._has_trust_store = os.path.exists(JAVA_TRUST_STORE)

    def __call__(self, command: Command) -> Command:
        env = {**self._variables, **command.env}
        if self._cpus:
            threads = dict.fromkeys((_OPENMP, *_FOLLOWING_OPENMP), env.get(_OPENMP))
            counts = threads | dict.fromkeys(_OTHER_THREAD_COUNTS)
            env = {name: count or str(self._cpus) for name, count in counts.items()} | env
        if self._root_is_foreign:
            env |= _trusting_every_repository(env)
        if self._has_trust_store:  # first, so that the user's own options win
            options = (
                f"-Djavax.net.ssl.trustStore={JAVA_TRUST_STORE}",
                env.get("JAVA_TOOL_OPTIONS"),
            )
            env["JAVA_TOOL_OPTIONS"] = " ".join(filter(None, options))
        return Command(_arguments(command), env, command.cwd)


def usable_cpus() -> int | None:
    """None without a limit. With one, libraries still count every core of the node."""
    limit = cpu_limit()
    return limit and min(limit, len(os.sched_getaffinity(0)))


def _arguments(command: Command) -> Sequence[str]:
    if (text := command.script) is None:
        return command.arguments
    shell = next((path for path in _BASH if os.access(path, os.X_OK)), SHELL)
    if len(os.fsencode(text)) <= _LONGEST_ARGUMENT_BYTES:
        return [shell, "-c", text]
    if (inner := command.inner_script) is not None:  # the inner shell would meet the same limit
        shell, text = SHELL, inner
    pieces = [text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    return [shell, "-c", f'eval "set --; {joined}"', shell, *pieces]


def _trusting_every_repository(env: Mapping[str, str]) -> dict[str, str]:
    """git refuses a folder of another user's, and a volume's top folder is root's."""
    given = env.get("GIT_CONFIG_COUNT", "")
    count = int(given) if given.isdecimal() and len(given) < 9 else 0
    return {
        "GIT_CONFIG_COUNT": str(count + 1),
        f"GIT_CONFIG_KEY_{count}": "safe.directory",
        f"GIT_CONFIG_VALUE_{count}": "*",
    }


def is_writable(folder: str) -> bool:
    """By trying, since access(2) knows nothing of filesystem rules."""
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True

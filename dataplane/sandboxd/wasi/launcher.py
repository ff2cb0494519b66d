"""Turn a command into a process of ours that runs it as a module."""

import contextlib
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

from dataplane.sandboxd.commands import SHELL, Command
from dataplane.sandboxd.errors import invalid
from dataplane.sandboxd.root import Root

_START = (
    "import json, sys; job = json.loads(sys.argv[1]); sys.path[:] = job.pop('search_path');"
    " from dataplane.sandboxd.wasi.runner import Job; sys.exit(Job(**job).run())"
)
_SHELL_SYNTAX = frozenset("|&;<>()$`\n")
_CACHE_CONFIG = '[cache]\ndirectory = {folder}\nfiles-total-size-soft-limit = "256Mi"\n'


class WasiLauncher:
    def __init__(self, root: Root, memory_bytes: int, seconds: float) -> None:
        self._fixed = {
            "root": root.path,
            "memory_bytes": memory_bytes,
            "seconds": seconds,
            "cache_config": _new_cache(root),
            "search_path": [p for p in sys.path if os.path.isabs(p) and root.within(p) is None],
        }

    def __call__(self, command: Command) -> Command:
        """The caller's variables and folder are the module's alone. Ours would obey LD_PRELOAD."""
        job = {
            **self._fixed,
            "arguments": _without_shell(list(command.arguments)),
            "env": {**os.environ, **command.env},
            "cwd": command.cwd,
        }
        own = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        return Command([sys.executable, "-I", "-c", _START, json.dumps(job)], own, "/")


def _without_shell(arguments: list[str]) -> list[str]:
    """The SDKs send each command as a line for a shell. Its words are split as one would."""
    if arguments[:2] != [SHELL, "-c"] or len(arguments) != 3:
        return arguments
    line = arguments[2].strip()
    if symbol := _first_shell_syntax(line):
        raise invalid(f"a wasm sandbox has no shell, and runs one module at a time ({symbol!r})")
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise invalid(f"cannot read the command: {error}") from None
    if not words:
        raise invalid("the command is empty")
    return words


def _first_shell_syntax(line: str) -> str:
    quote, characters = "", iter(line)
    for character in characters:
        if character == "\\" and quote != "'":
            next(characters, "")
        elif character in "'\"" and quote in ("", character):
            quote = "" if quote else character
        elif character in _SHELL_SYNTAX and not quote:
            return character
    return ""


def _new_cache(root: Root) -> str:
    """It holds machine code, so it must be where no module can write. Empty if there is none."""
    with contextlib.suppress(OSError):
        if root.within(os.path.realpath(tempfile.gettempdir())) is None:
            folder = Path(tempfile.mkdtemp(prefix="sandboxd-"))
            config = folder / "cache.toml"
            config.write_text(_CACHE_CONFIG.format(folder=json.dumps(str(folder / "compiled"))))
            return str(config)
    return ""

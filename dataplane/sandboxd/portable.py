"""Builds the portable runtime: sandboxd with its own Python and C library, for any Linux image.

Run it as `python -m dataplane.sandboxd.portable FOLDER`, with the Python that is to be copied.
An init container copies the result into each pod, so it has few files and nothing to compile.
"""

import importlib
import importlib.util
import marshal
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

from dataplane.sandboxd.__main__ import do_without_openssl

_UNUSED = re.compile(
    r"(site|dist)-packages|_?test.*|idlelib|_?tkinter.*|turtle.*|ensurepip|config-.*|lib2to3|pydoc.*"
    r"|distutils|unittest|venv|_?sqlite3.*|_?curses.*|readline.*|_ssl.*|_hashlib.*|_?g?dbm.*|nis\..*"
    r"|xx.*|_codecs_.*|_ctypes_test.*|lib-dynload|__pycache__|sitecustomize.py"
)
_HEADER_BYTES = 12  # of a .pyc file, after its magic number. Without a source, none is read.
_LOADED_LATER = "libgcc_s.so.1"  # by glibc, when a thread exits


def build(folder: Path) -> None:
    do_without_openssl()
    for module in ("main", "supervisor.supervisor"):
        importlib.import_module(f"dataplane.sandboxd.{module}")
    standard, version = Path(sysconfig.get_path("stdlib")), sysconfig.get_python_version()
    library = folder / sys.platlibdir / f"python{version}"
    files: dict[Path, Path | bytes] = {folder / "bin/python3": Path(sys.executable).resolve()}
    files[folder / "bin/tar"] = Path(shutil.which("tar") or "/usr/bin/tar")  # for snapshots
    files |= {
        library / "lib-dynload" / path.name: path
        for path in (standard / "lib-dynload").iterdir()
        if not _UNUSED.fullmatch(path.name)
    }
    files |= {library / name: path for name, path in _loaded_packages()}
    scripts = importlib.import_module("dataplane.sandboxd.interpreter.kernels").SCRIPTS
    inside = library / "dataplane/sandboxd/interpreter/scripts"
    files |= {inside / path.name: path.read_bytes() for path in scripts.glob("*.py")}
    files[library / "os.pyc"] = _bytecode(standard / "os.py")  # by which Python finds its home
    libraries, loader = _shared_libraries([p for p in files.values() if isinstance(p, Path)])
    files |= {folder / "lib" / name: path for name, path in libraries.items()}
    files[folder / "sandboxd"] = loader
    for target, source in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source if isinstance(source, bytes) else source.read_bytes())
        target.chmod(0o755)
    with zipfile.ZipFile(library.with_name(f"python{version.replace('.', '')}.zip"), "w") as packed:
        for top in sorted(each for each in standard.iterdir() if not _UNUSED.fullmatch(each.name)):
            for source in [top] if top.suffix == ".py" else sorted(top.rglob("*.py")):
                name = str(source.relative_to(standard).with_suffix(".pyc"))
                packed.writestr(zipfile.ZipInfo(name), _bytecode(source))


def _loaded_packages() -> Iterator[tuple[Path, Path | bytes]]:
    """Each folder that has given a module is taken whole, for what it may import later."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None)
        top = name.partition(".")[0]
        if (
            not file
            or top in sys.stdlib_module_names
            or top.startswith(("__", "_sysconfig", "_distutils", "sitecustomize"))
        ):
            continue
        path = Path(file)
        is_package = hasattr(module, "__path__")
        place = Path(*name.split(".")[: None if is_package else -1])
        for each in path.parent.iterdir() if is_package else [path]:
            if each.suffix == ".py":
                yield place / f"{each.stem}.pyc", _bytecode(each)
            elif each.suffix == ".so" or each.name == "__init__.pyi":  # lazy_loader reads those
                yield place / each.name, each


def _bytecode(source: Path) -> bytes:
    """From Python's cache, if that is current."""
    code = SourceFileLoader(source.stem, str(source)).get_code(source.stem)
    assert code
    return importlib.util.MAGIC_NUMBER + bytes(_HEADER_BYTES) + marshal.dumps(code)


def _shared_libraries(programs: list[Path]) -> tuple[dict[str, Path], Path]:
    """By name, and the loader."""
    report = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    found = {
        name: Path(path) for name, path in re.findall(r"^\t([^/\s]+) => (/.+) \(0x", report, re.M)
    }
    [loader, *_] = re.findall(r"^\t(/\S+)(?: => \S+)? \(0x", report, re.M)
    found.setdefault(_LOADED_LATER, found["libc.so.6"].with_name(_LOADED_LATER))
    return found, Path(loader)


if __name__ == "__main__":
    build(Path(sys.argv[1]))

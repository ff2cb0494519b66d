"""Starts `sandboxd` without OpenSSL, which it never uses, to save a fifth of its memory."""

import sys
from collections.abc import Sequence


def do_without_openssl() -> None:
    for name in ("ssl", "_hashlib"):  # whatever imports these does without them
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def main(arguments: Sequence[str] | None = None) -> int:
    do_without_openssl()
    from dataplane.sandboxd import main as program

    return program.main(arguments)


if __name__ == "__main__":
    sys.exit(main())

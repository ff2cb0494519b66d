"""Starts `sandboxd` without OpenSSL, which it never uses, to save a fifth of its memory."""

import sys


def do_without_openssl() -> None:
    for name in ("ssl", "_hashlib"):  # whatever imports these does without them
        sys.modules[name] = None  # type: ignore[assignment]


def main() -> int:
    do_without_openssl()
    from dataplane.sandboxd import main as program

    return program.main()


if __name__ == "__main__":
    sys.exit(main())

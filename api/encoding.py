"""Manifests, kubeconfigs and the API are UTF-8, whatever the locale says."""

import codecs
import io
import os
import sys


def use_utf8() -> None:
    """Call it first in a program. Under another encoding it starts Python again in UTF-8 mode.

    Nothing less reaches arguments, file names, and the files that libraries open.
    """
    if codecs.lookup(sys.getfilesystemencoding()).name != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # PYTHONIOENCODING may ask for less

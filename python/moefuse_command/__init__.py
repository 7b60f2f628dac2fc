"""Starts the `moefuse` command. It stands outside the package, whose import of torch would take seconds."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> None:
    package = getattr(find_spec("moefuse"), "origin", "")
    os.execv(Path(package).parent / "bin" / "moefuse", ["moefuse", *sys.argv[1:]])

"""Starts the `moefuse` command. It stands outside the package, whose import of torch would take seconds."""

import os
import sys
from pathlib import Path

COMMAND = Path(__file__).parents[1] / "moefuse" / "bin" / "moefuse"


def main() -> None:
    os.execv(COMMAND, ["moefuse", *sys.argv[1:]])

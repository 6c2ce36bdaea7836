"""Build the shell command that adds an extra to the running installation."""

from __future__ import annotations

import re
import shlex
import sys
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec


def install_command(extra: str) -> str | None:
    """Return the command, or None if tidegate runs without being installed.

    It names the extra's packages, not tidegate: the clone or wheel may be gone, a git URL may hold
    a token, and no package index has the project.
    """
    try:
        installed = distribution("tidegate")
    except PackageNotFoundError:
        return None
    of_extra = re.compile(rf"(.+?)\s*;\s*extra == ['\"]{extra}['\"]")
    packages = [
        found[1] for line in installed.requires or () if (found := of_extra.fullmatch(line))
    ]
    if not packages:
        return None
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])

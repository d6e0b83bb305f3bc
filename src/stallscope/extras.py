"""The command that adds an extra to this very installation."""

import shlex
import subprocess
import sys
from importlib import metadata


def install_command(extra: str) -> str:
    """It names the extra's own packages, since no index need have stallscope.

    It names the interpreter too: under pipx or `uv tool`, a plain `pip` is another environment's.
    """
    ours = metadata.distribution("stallscope")
    requirements = (line.replace('"', "'").partition(";") for line in ours.requires or ())
    packages = [name.strip() for name, _, marker in requirements if f"extra == '{extra}'" in marker]
    if (ours.read_text("INSTALLER") or "").strip() == "uv":
        words = ["uv", "pip", "install", "--python", sys.executable]
    else:
        words = [sys.executable, "-m", "pip", "install"]
    # Double quotes hold `>=` together in every shell, Windows' too.
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return " ".join([join(words), *(f'"{package}"' for package in packages)])

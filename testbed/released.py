"""The source of an earlier release, from the repository's history."""

import subprocess
from pathlib import Path

import pytest

FORMAT_1 = "dd87232"  # the release that wrote version 1 of every format


def released_source(commit=FORMAT_1):
    """A tar archive of its package."""
    done = subprocess.run(["git", "archive", commit, "vnuioa"], cwd=Path(__file__).parents[1], capture_output=True)
    if done.returncode:
        pytest.skip(f"this checkout does not have the history back to {commit}")
    return done.stdout

"""Builds the Debian packages for the tests that need them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

BUILDER = Path(__file__).parents[1] / "packaging/build-debs"


class Debs(NamedTuple):
    host: Path
    agent: Path


def build_debs(directory, revision=""):
    command, environment = [sys.executable, BUILDER, directory], os.environ | {"DEB_REVISION": str(revision)}
    built = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return Debs(*map(Path, built.stdout.splitlines()))


@pytest.fixture(scope="session")
def debs(tmp_path_factory):
    if not shutil.which("dpkg-deb"):
        pytest.skip("dpkg-deb is not installed")
    return build_debs(tmp_path_factory.mktemp("debs"))

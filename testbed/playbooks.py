"""Runs the collection's playbooks from the checkout, and loads its plugins."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

COLLECTION = Path(__file__).parents[1] / "ansible"


def plugin(name):
    if (path := str(COLLECTION / "playbooks/collections")) not in sys.path:
        sys.path.append(path)
    return importlib.import_module(f"ansible_collections.vnuioa.vnuioa.plugins.{name}")


class Played(NamedTuple):
    status: int
    out: str

    def count(self, column):
        """A column of the recap, by host."""
        return {host: int(n) for host, n in re.findall(rf"^(\S+) +: (?:.* )?{column}=(\d+)", self.out, re.MULTILINE)}


class Controller:
    """Keeps its inventory, the survey and Ansible's own files in one directory."""

    def __init__(self, directory, hosts, **variables):
        self.directory = directory
        inventory = {"hypervisors": {"hosts": hosts, "vars": {"ansible_pipelining": True, **variables}}}
        (directory / "inventory.json").write_text(json.dumps(inventory))

    def play(self, playbook, *options, **variables):
        command = [sys.executable, "-m", "ansible.cli.playbook", "-i", "inventory.json", "-e", json.dumps(variables)]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("ANSIBLE_")}
        done = subprocess.run(
            [*command, *options, COLLECTION / f"playbooks/{playbook}.yml"],
            cwd=self.directory,
            env=environment | {"ANSIBLE_HOME": str(self.directory / "home"), "LC_ALL": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
            check=False,
        )
        print(done.stdout)  # shown if the test fails
        return Played(done.returncode, done.stdout)

    def survey_file(self, name):
        return (self.directory / "vnuioa-survey" / name).read_text()

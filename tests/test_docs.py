"""The manual against the code."""

import re
from pathlib import Path

import msgspec

from vnuioa.cli.main import COMMANDS, INTERNAL
from vnuioa.config import load_settings
from vnuioa.files import tomllib
from vnuioa.model.settings import Settings
from vnuioa.sim.scenario import load_scenario

DOCS = Path(__file__).parents[1] / "docs"


def example(page, tmp_path):
    (tmp_path / "example").write_text(re.search(r"```toml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1])
    return str(tmp_path / "example")


def test_every_key_is_documented_with_its_default():
    table = (DOCS / "configuration.md").read_text().partition("## Modes")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", table, re.MULTILINE))
    assert rows.keys() == set(Settings.__struct_fields__)
    defaults = "\n".join(f"{key} = {value.strip('`')}" for key, value in rows.items() if value.startswith("`"))
    assert msgspec.convert(tomllib.loads(defaults), Settings) == Settings()


def test_every_command_is_documented():
    table = (DOCS / "operating.md").read_text().partition("## What is changed")[0]
    assert [name for name in COMMANDS if f"`{name}" not in table] == list(INTERNAL)


def test_the_examples_load(tmp_path):
    assert load_settings(example("configuration.md", tmp_path)).acl == {"eth0": {0: 620, 1: 910}}
    assert [guest.name for guest in load_scenario(example("scenarios.md", tmp_path), Settings()).guests] == ["proxy"]

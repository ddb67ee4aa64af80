"""The filter that writes settings as TOML, which ansible.builtin cannot."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping

DOCUMENTATION = """
name: config_text
short_description: Write settings as vNUIOA's configuration file
description: Keys are sorted, so the same settings always give the same text.
options:
  _input: {description: The settings., type: dict, required: true}
"""

HEADER = "# Managed by Ansible, which overwrites any edit.\n"


def _pairs(table: Mapping[object, object]) -> list[str]:
    keys = {str(key): value for key, value in table.items() if value is not None}
    return [f"{key if re.fullmatch('[a-z_]+', key) else _value(key)} = {_value(keys[key])}" for key in sorted(keys)]


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(_pairs(value)) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def config_text(settings: Mapping[object, object]) -> str:
    return HEADER + "".join(f"{pair}\n" for pair in _pairs(settings))


class FilterModule:
    def filters(self) -> dict[str, Callable[..., object]]:
        return {"config_text": config_text}

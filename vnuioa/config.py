"""Finds and reads the configuration file."""

import os
import re
from contextlib import suppress

from vnuioa.errors import BadInput
from vnuioa.files import read_input, read_toml
from vnuioa.model.settings import Settings

DEFAULT_PATH = "/etc/vnuioa/config.toml"
_PLACE = re.compile(r"""^\s*(libvirt_uri|state_dir|runtime_dir)\s*=\s*["'](.+?)["']""", re.MULTILINE)


def load_settings(path: str | None = None) -> Settings:
    if path is None and not os.path.lexists(DEFAULT_PATH):
        return Settings()
    return read_toml(path or DEFAULT_PATH, Settings)


def salvage_settings(path: str | None = None) -> Settings:
    """Even a bad file says where to find a daemon that runs on with the earlier one, and its holds."""
    with suppress(BadInput):
        return load_settings(path)
    with suppress(BadInput):
        return Settings(**dict(_PLACE.findall(read_input(path or DEFAULT_PATH))))
    return Settings()

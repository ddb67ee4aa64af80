"""Finds and reads the configuration file."""

import os

from vnuioa.files import read_toml
from vnuioa.model.settings import Settings

DEFAULT_PATH = "/etc/vnuioa/config.toml"


def load_settings(path: str | None = None) -> Settings:
    if path is None and not os.path.lexists(DEFAULT_PATH):
        return Settings()
    return read_toml(path or DEFAULT_PATH, Settings)

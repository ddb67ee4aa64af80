"""Finds, reads and edits the configuration file."""

import os
import re
import stat
from contextlib import suppress
from typing import Any

from vnuioa.errors import BadInput
from vnuioa.files import INPUT_LIMIT_MIB, parse_toml, read_input, read_toml, replace_file
from vnuioa.model.settings import Mode, Settings

DEFAULT_PATH = "/etc/vnuioa/config.toml"
_MODE = re.compile(r"""^([ \t]*["']?mode["']?[ \t]*=[ \t]*)("[^"\n]*"|'[^'\n]*')""", re.MULTILINE)
_PLACES = ("libvirt_uri", "state_dir", "runtime_dir")
_ASSIGNMENT = re.compile(r"""^[^\w#\n]*([\w-]+)["']?[ \t]*[=:][ \t]*["']?([^"'#\r\n]+)""", re.MULTILINE)


def load_settings(path: str | None = None) -> Settings:
    if path is None and not os.path.lexists(DEFAULT_PATH):
        return Settings()
    return read_toml(path or DEFAULT_PATH, Settings)


def salvage_settings(path: str | None = None) -> Settings:
    """Even a bad file says where the journal, the holds and the daemon are, be it under a misspelt key."""
    with suppress(BadInput):
        return load_settings(path)
    from difflib import get_close_matches

    try:
        with open(path or DEFAULT_PATH, "rb") as file:
            # Without its zero bytes, UTF-16 reads as well.
            text = file.read(INPUT_LIMIT_MIB << 20).replace(b"\0", b"").decode(errors="replace")
    except OSError:
        return Settings()
    places: dict[str, Any] = {}
    for key, value in _ASSIGNMENT.findall(text):
        for place in get_close_matches(key.lower(), _PLACES, 1, 0.8):
            plausible = ":" in value if place == "libvirt_uri" else value.startswith("/")
            if plausible and (key == place or place not in places):
                places[place] = value.strip()
    return Settings(**places)


def with_mode(path: str, mode: Mode) -> str:
    """The file's text with this mode, and all else as it is. A file that is not there counts as empty."""
    text = read_input(path) if os.path.lexists(path) else ""
    edited, found = _MODE.subn(rf'\g<1>"{mode}"', text, count=1)
    edited = edited if found else f'mode = "{mode}"\n{text}'
    if parse_toml(edited, path) != parse_toml(text, path) | {"mode": mode}:
        raise BadInput(f"the mode in {path} is written in a way that cannot be changed safely; edit the file")
    return edited


def store_config(path: str, text: str) -> None:
    real = os.path.realpath(path)
    permissions = stat.S_IMODE(os.stat(real).st_mode) if os.path.exists(real) else 0o644
    replace_file(real, text.encode(), mode=permissions)

"""Kernel settings that would outlive the agent. Each is written down before it is changed."""

import json
import os
from contextlib import suppress

from vnuioa.errors import Failure
from vnuioa.guest.feature import log
from vnuioa.guest.sais import offloads
from vnuioa.host.kernel_files import read_text

VERSION = 1


def read_setting(setting: str) -> str | None:
    """A setting is a file's absolute path, or `interface/offload`."""
    if setting.startswith("/"):
        text = read_text(setting)
        return text and text.strip()
    interface, _, offload = setting.partition("/")
    try:
        return "on" if offloads.is_wanted(interface, offload) else "off"
    except OSError:
        return None


def _write_setting(setting: str, value: str) -> None:
    if setting.startswith("/"):
        with open(setting, "w") as file:
            file.write(value)
    else:
        interface, _, offload = setting.partition("/")
        offloads.want(interface, offload, value == "on")


class SettingsJournal:
    def __init__(self, state_dir: str) -> None:
        self._path = f"{state_dir}/sais.json"
        self._changes = self._load()

    def expect(self, setting: str, value: str) -> bool:
        """Notes a change that is about to happen, if it is one. `value` is spelled as the kernel will show it."""
        before = read_setting(setting)
        if before is None or before == value:
            return False
        self._changes[setting] = before, value
        self._save()
        return True

    def change(self, setting: str, value: str) -> bool:
        if differs := self.expect(setting, value):
            _write_setting(setting, value)
        return differs

    def restore(self, settings: list[str] | None = None) -> None:
        """By default all. One that somebody has changed since is theirs now."""
        for setting in reversed(list(self._changes)):
            if settings is not None and setting not in settings:
                continue
            before, ours = self._changes[setting]
            try:
                if read_setting(setting) == ours:
                    _write_setting(setting, before)
                del self._changes[setting]
            except OSError as error:
                log.warning("Cannot restore %s to %s: %s", setting, before, error.strerror)
        self._save()

    def _load(self) -> dict[str, tuple[str, str]]:
        if (text := read_text(self._path)) is None:
            return {}
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(text)
            if stored["version"] == VERSION:
                return {setting: (str(before), str(ours)) for setting, (before, ours) in stored["changes"].items()}
        raise Failure(f"{self._path} is damaged or from another version; undo with that version, or delete it")

    def _save(self) -> None:
        if not self._changes:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
            return
        with open(f"{self._path}.new", "w") as file:
            json.dump({"version": VERSION, "changes": self._changes}, file)
        os.replace(file.name, self._path)


def undo(state_dir: str) -> None:
    SettingsJournal(state_dir).restore()

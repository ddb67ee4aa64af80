"""Reading users' files, and storing vNUIOA's own."""

import errno
import fcntl
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec
import webencodings

from vnuioa.errors import BadInput, Failure
from vnuioa.text import listed

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")
INPUT_LIMIT_MIB = 4
LOCK_WAIT_S = 5.0
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def read_input(path: str) -> str:
    """The text of a file that a user wrote, in UTF-8 or, given a byte order mark, UTF-16."""
    try:
        with open(path, "rb") as file:
            data = file.read((INPUT_LIMIT_MIB << 20) + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if len(data) > INPUT_LIMIT_MIB << 20:
        raise BadInput(f"{path} is larger than the limit of {INPUT_LIMIT_MIB} MiB")
    try:
        return re.sub(r"\r\n?", "\n", webencodings.decode(data, "utf-8", "strict")[0])
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8 text") from error


def parse_toml(text: str, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from error


def read_toml(path: str, shape: type[T], text: str | None = None) -> T:
    """`text` stands in for what the file holds."""
    text = read_input(path) if text is None else text
    table = parse_toml(text, path)
    try:
        return msgspec.convert(table, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: {_explain(str(error), shape)}{_place(str(error), text)}") from error


def _place(message: str, text: str) -> str:
    """Where a mistake in one of an array of tables is. The parser keeps no lines, so the header is looked for."""
    at = re.search(r"at `\$\.(\w+)\[(\d+)\](?:\.(\w+))?[^`]*`$", message)
    headers = list(re.finditer(rf"^[ \t]*\[\[[ \t]*{at[1]}[ \t]*\]\]", text, re.MULTILINE)) if at else []
    if not at or int(at[2]) >= len(headers):
        return ""
    header, unknown = headers[int(at[2])], re.match(r"Object contains unknown field `(\w+)`", message)
    body = re.split(r"\n[ \t]*\[", text[header.end() :], maxsplit=1)[0]
    key = at[3] or (unknown and unknown[1])
    line = re.search(rf"^[ \t]*{key}[ \t]*=", body, re.MULTILINE) if key else None
    number = text.count("\n", 0, header.end() + (line.end() if line else 0)) + 1
    return f" (line {number}, in {at[1]} {int(at[2]) + 1})"


def _explain(message: str, shape: type) -> str:
    import difflib

    message = message.replace("`$.", "`").replace(" - at ", " at ").replace("Object missing required field", "no")
    unknown = re.match(r"Object contains unknown field `(.*?)`(.*)", message, re.DOTALL)
    _, schemas = msgspec.json.schema_components([shape])
    keys = {key: rule for schema in schemas.values() for key, rule in schema.get("properties", {}).items()}
    if unknown:
        close = difflib.get_close_matches(unknown[1], sorted(keys.keys() - {unknown[1]}), 1)
        return f"unknown key `{unknown[1]}`{unknown[2]}" + (f"; did you mean `{close[0]}`?" if close else "")
    choice = re.fullmatch(r"Invalid enum (value .*?(\w+)`)", message, re.DOTALL)
    if choice and (allowed := _choices(keys.get(choice[2], {}))):
        return f"unknown {choice[1]}; it may be {listed(map(repr, allowed), 'or')}"
    return message


def _choices(rule: dict[str, Any]) -> list[str]:
    return [choice for each in rule.get("anyOf", [rule]) for choice in each.get("enum", ())]


def replace_file(
    path: str, data: bytes, *, mode: int = 0o644, draft_in: str | None = None, durable: bool = False
) -> None:
    """Replaces a file so that readers see the old content or the new, never a mixture.

    A `durable` file is on the disk when this returns. Any other may be old or empty after a power cut.
    """
    directory, name = os.path.split(path)
    to_sync = _directories_to_sync(directory) if durable else []
    os.makedirs(directory, exist_ok=True)
    draft = os.path.join(draft_in or directory, f".{name}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            os.fchmod(file.fileno(), mode)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        remove_file(draft)
        raise
    for each in to_sync:
        _sync_directory(each)


def _directories_to_sync(directory: str) -> list[str]:
    """Lists the directories that gain an entry when a file is made here: this one, and each missing one's parent."""
    directories = [os.path.abspath(directory)]
    while not os.path.exists(directories[-1]):
        directories.append(os.path.dirname(directories[-1]))
    return directories


def _sync_directory(directory: str) -> None:
    """Waits until the directory's entries are on the disk."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network and FUSE file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def store_json(path: str, value: Any, *, durable: bool = False) -> None:
    try:
        replace_file(path, msgspec.json.encode(value), durable=durable)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from error


def remove_file(path: str, *, durable: bool = False) -> None:
    """Removes a file if it is there. After a `durable` removal, a power cut does not bring it back."""
    with suppress(FileNotFoundError):
        os.unlink(path)
        if durable:
            _sync_directory(os.path.dirname(path))


def open_lock(path: str) -> int:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except PermissionError as error:
        raise Failure(f"no permission to use {os.path.dirname(path)}; run this as root") from error
    except OSError as error:
        raise Failure(f"cannot open {path}: {error.strerror}") from error


def _open_lock_or_substitute(path: str) -> int:
    """Opens a lock file or, on a file system that is full or read-only, what can be locked in its place.

    That is the file itself if it exists, and else the nearest directory that does. Every process that cannot make
    the file finds the same one, and the ways out must work there too.
    """
    try:
        return open_lock(path)
    except Failure as failure:
        if not (isinstance(failure.__cause__, OSError) and failure.__cause__.errno in _UNWRITABLE):
            raise
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.open(path, os.O_RDONLY)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: str, wait_s: float = LOCK_WAIT_S) -> Iterator[None]:
    """A lock between processes. It gives up rather than hang behind a holder that is stopped."""
    descriptor = _open_lock_or_substitute(path)
    try:
        deadline, pause = time.monotonic() + wait_s, 0.001
        while not try_lock(descriptor):
            if time.monotonic() > deadline:
                raise Failure(f"another process has held {path} for {wait_s:.0f} s")
            time.sleep(pause)
            pause = min(2 * pause, 0.05)  # or a crowd of waiters would keep the holder off the CPU
        yield
    finally:
        os.close(descriptor)

"""A bundle's container: a tar.gz that is written privately, and read in memory, never unpacked."""

import gzip
import io
import os
import posixpath
import re
import tarfile
import time
import zlib
from collections.abc import Mapping

from msgspec import Struct

from vnuioa.errors import BadInput, Failure
from vnuioa.files import remove_file

TOP = "vnuioa-bundle"
LIMIT_MIB = 128  # unpacked
MEMBER_LIMIT = 100_000
NAME_LIMIT = 1024


class Directory(Struct, frozen=True):
    pass


class Symlink(Struct, frozen=True):
    target: str


Member = bytes | Directory | Symlink


def write_archive(path: str, members: Mapping[str, Member]) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise BadInput(f"cannot create {path}: {error.strerror}") from error
    try:
        with open(descriptor, "wb") as file, tarfile.open(fileobj=file, mode="w:gz", compresslevel=6) as tar:
            for name, member in sorted({"": Directory(), **members}.items()):
                tar.addfile(_header(name, member), io.BytesIO(member) if isinstance(member, bytes) else None)
    except BaseException as error:
        remove_file(path)
        if isinstance(error, OSError):
            raise Failure(f"cannot write {path}: {error.strerror}") from error
        raise


def _header(name: str, member: Member) -> tarfile.TarInfo:
    header = tarfile.TarInfo(f"{TOP}/{name}")
    header.mtime, header.mode = int(time.time()), 0o600
    if isinstance(member, Directory):
        header.type, header.mode = tarfile.DIRTYPE, 0o700
    elif isinstance(member, Symlink):
        header.type, header.linkname = tarfile.SYMTYPE, member.target
    else:
        header.size = len(member)
    return header


def read_archive(path: str) -> dict[str, bytes]:
    """Its regular files. One that would be unsafe to unpack is refused, since its reader may do that next."""
    try:
        with gzip.open(path) as file:
            data = file.read((LIMIT_MIB << 20) + 1)
        if len(data) > LIMIT_MIB << 20:
            raise unusable(path, f"it unpacks to more than {LIMIT_MIB} MiB")
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            headers = _checked_headers(path, tar)
        files = (header for header in headers if header.isreg())
        return {h.name.removeprefix(f"{TOP}/"): data[h.offset_data : h.offset_data + h.size] for h in files}
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        raise unusable(path, "it is damaged, or not a tar.gz") from error
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def unusable(path: str, why: str) -> BadInput:
    return BadInput(f"{path} is not a usable bundle: {why}")


def _checked_headers(path: str, tar: tarfile.TarFile) -> list[tarfile.TarInfo]:
    headers: dict[str, tarfile.TarInfo] = {}
    for header in tar:
        if why := "is there twice" if header.name in headers else _why_unsafe(header):
            raise unusable(path, f"{header.name[:100]!r} {why}")
        headers[header.name] = header
        if len(headers) > MEMBER_LIMIT:
            raise unusable(path, f"it has more than {MEMBER_LIMIT:,} entries")
    for name in headers:
        parent = name
        while (parent := posixpath.dirname(parent)) and parent not in headers:
            pass
        if parent and not headers[parent].isdir():
            raise unusable(path, f"{name[:100]!r} lies behind a link or a file")
    return list(headers.values())


def _why_unsafe(header: tarfile.TarInfo) -> str | None:
    def inside(name: str) -> bool:
        return name.partition("/")[0] == TOP and posixpath.normpath(name) == name

    if len(header.name) > NAME_LIMIT or not inside(header.name):
        return f"is not a path within {TOP}/"
    if header.issym():
        # A .. further on would climb from wherever another link leads.
        climbs_late = ".." in re.sub(r"^(\.\.(/|$))*", "", header.linkname).split("/")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(header.name), header.linkname))
        return "is a link that leads outside" if climbs_late or not inside(target) else None
    if not (header.isdir() or header.isreg()) or header.issparse() or header.size < 0:
        return "is not a plain file, a directory or a symbolic link"
    return None

"""Loads and attaches BPF programs through libbpf. Attachments are links, which end with this process."""

import ctypes
import os
import struct
from collections.abc import Collection, Iterator, Mapping
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache

from vnuioa.errors import Failure

_BPF_XDP = 37
_XDP_GENERIC = 2
_FUNCTIONS = {
    "libbpf_set_print": (c_void_p, c_void_p),
    "bpf_object__open_mem": (c_void_p, c_char_p, c_size_t, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_program__expected_attach_type": (c_int, c_void_p),
    "bpf_map__set_autocreate": (c_int, c_void_p, c_bool),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_link_create": (c_int, c_int, c_int, c_int, c_char_p),
    "bpf_map_lookup_elem": (c_int, c_int, c_char_p, c_char_p),
    "bpf_map_update_elem": (c_int, c_int, c_char_p, c_char_p, ctypes.c_uint64),
    "bpf_map_delete_elem": (c_int, c_int, c_char_p),
    "bpf_map_get_next_key": (c_int, c_int, c_char_p, c_char_p),
}


@cache
def _libbpf() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError:
        raise Failure("libbpf.so.1 is not installed (the package is libbpf1 or libbpf)") from None
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    if not os.environ.get("VNUIOA_BPF_LOG"):
        library.libbpf_set_print(None)
    return library


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def _u32(number: int) -> bytes:
    return struct.pack("I", number)


class Map:
    """One whose keys are 32-bit numbers."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def put(self, key: int, value: bytes | int) -> None:
        raw = _u32(value) if isinstance(value, int) else value
        _checked(_libbpf().bpf_map_update_elem(self._descriptor, _u32(key), raw, 0))

    def remove(self, key: int) -> None:
        _checked(_libbpf().bpf_map_delete_elem(self._descriptor, _u32(key)))

    def count(self, key: int) -> int:
        """A 64-bit value; zero if there is none."""
        value = ctypes.create_string_buffer(8)
        _libbpf().bpf_map_lookup_elem(self._descriptor, _u32(key), value)
        return int(struct.unpack("Q", value.raw)[0])

    def __iter__(self) -> Iterator[int]:
        previous, key = None, ctypes.create_string_buffer(4)
        while _libbpf().bpf_map_get_next_key(self._descriptor, previous, key) == 0:
            previous = key.raw
            yield struct.unpack("I", previous)[0]


class BpfObject:
    def __init__(self, image: bytes, programs: Collection[str], sizes: Mapping[str, int]) -> None:
        """Loads only the named programs. `sizes` overrides the maps' own, and a map of size 0 is not made."""
        library = _libbpf()
        self._links: set[int] = set()
        self._programs: dict[str, int] = {}
        self._handle = library.bpf_object__open_mem(image, len(image), None)
        if not self._handle:
            raise Failure(f"libbpf cannot read the BPF object: {os.strerror(ctypes.get_errno())}")
        program = None
        while program := library.bpf_object__next_program(self._handle, program):
            name = library.bpf_program__name(program).decode()
            library.bpf_program__set_autoload(program, name in programs)
            self._programs[name] = program
        for name, size in sizes.items():
            resize = library.bpf_map__set_max_entries if size else library.bpf_map__set_autocreate
            resize(self._find_map(name), size)
        if error := library.bpf_object__load(self._handle):
            self.close()
            raise Failure(f"the kernel refused the BPF programs: {os.strerror(-error)} (VNUIOA_BPF_LOG=1 says more)")

    def map(self, name: str) -> Map:
        return Map(_checked(_libbpf().bpf_map__fd(self._find_map(name))))

    def attach_to_cgroup(self, program: str, directory: str) -> None:
        cgroup = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._link(program, cgroup, _libbpf().bpf_program__expected_attach_type(self._programs[program]), 0)
        finally:
            os.close(cgroup)

    def attach_to_interface(self, program: str, index: int) -> int:
        """Generic XDP, since a driver's own may reset the link. A link never replaces another program."""
        return self._link(program, index, _BPF_XDP, _XDP_GENERIC)

    def detach(self, link: int) -> None:
        self._links.remove(link)
        os.close(link)

    def close(self) -> None:
        for link in list(self._links):
            self.detach(link)
        _libbpf().bpf_object__close(self._handle)
        self._handle = None

    def _find_map(self, name: str) -> int:
        if not (found := _libbpf().bpf_object__find_map_by_name(self._handle, name.encode())):
            raise Failure(f"the BPF object has no map {name}; build the package again")
        return int(found)

    def _link(self, program: str, target: int, attach_type: int, flags: int) -> int:
        options = struct.pack("NII", 16, flags, 0).ljust(16, b"\0")  # the start of bpf_link_create_opts
        descriptor = _checked(_libbpf().bpf_program__fd(self._programs[program]))
        self._links.add(link := _checked(_libbpf().bpf_link_create(descriptor, target, attach_type, options)))
        return link

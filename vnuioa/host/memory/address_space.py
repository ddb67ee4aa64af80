"""Where a guest's RAM lies in QEMU's address space, and on which nodes."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from vnuioa.host.kernel_files import PAGE_BYTES, read_text
from vnuioa.model.definition import Definition

MIB = 1 << 20
GIB = 1 << 30
SAMPLE_PAGES = 1024


class Mapping(NamedTuple):
    start: int
    end: int
    path: str
    shared: bool = False

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def holds_memory(self) -> bool:
        ram_file = self.shared and self.path.startswith("/") and not self.path.startswith(("/dev/", "/sys/"))
        return ram_file or _holds_memory(self.path)

    def may_have_pages_of(self, page_bytes: int) -> bool:
        """Hugepages always show as a file, mapped in whole pages. smaps knows for sure, but walks the page tables."""
        whole = self.start % page_bytes == self.end % page_bytes == 0
        return page_bytes == PAGE_BYTES or (whole and self.path.startswith("/"))


def _holds_memory(path: str) -> bool:
    """Whether a mapping of this path is the process's own memory, rather than a device or a file's cache."""
    return not path or path.startswith(("[", "/dev/shm/")) or path.endswith("(deleted)")


def read_mappings(root: str, pid: int) -> list[Mapping]:
    """The writable mappings: guest RAM and QEMU's own data, without code and libraries."""
    mappings = []
    for line in (read_text(f"{root}/proc/{pid}/maps") or "").splitlines():
        span, permissions, _offset, _device, _inode, *path = line.split(None, 5)
        if permissions.startswith("rw"):
            start, end = span.split("-")
            mappings.append(Mapping(int(start, 16), int(end, 16), "".join(path), permissions.endswith("s")))
    return mappings


def guest_ram(mappings: list[Mapping], definition: Definition) -> list[Mapping]:
    """The mapping behind each guest cell, or behind all RAM, known by its size. Empty if any is missing."""
    # QEMU maps the cells in order, and the kernel hands out addresses downwards.
    unclaimed = sorted(mappings, reverse=True)
    ram = []
    for mib in [cell.memory_mib for cell in definition.cells] or [definition.memory_mib]:
        match = next((mapping for mapping in unclaimed if mapping.size == mib * MIB), None)
        if match is None:
            return []
        unclaimed.remove(match)
        ram.append(match)
    return ram


def ram_offset(guest_physical: int, ram_bytes: int, machine: str) -> int | None:
    """The offset into guest RAM of a guest-physical address on x86, where RAM skips a hole below 4 GiB."""
    split_from, low = (0xB000_0000, 2 * GIB) if "q35" in machine else (0xE000_0000, 3 * GIB)
    low = low if ram_bytes >= split_from else ram_bytes
    if guest_physical < low:
        return guest_physical
    offset = guest_physical - 4 * GIB + low
    return offset if low <= offset < ram_bytes else None


def host_address(ram: list[Mapping], offset: int) -> int:
    for mapping in ram[:-1]:
        if offset < mapping.size:
            return mapping.start + offset
        offset -= mapping.size
    return ram[-1].start + offset


def parse_numa_maps(text: str, *, huge_only: bool = False, mappings: Iterable[Mapping] = ()) -> dict[int, int]:
    """Resident bytes per node, without the page cache behind programs. `mappings` tells RAM files from those."""
    ram = {f"{mapping.start:08x}" for mapping in mappings if mapping.holds_memory}
    resident: Counter[int] = Counter()
    for line in text.splitlines():
        words = line.split()
        page = re.search(r" kernelpagesize_kB=(\d+)", line)
        path = next((word[5:] for word in words if word.startswith("file=")), "")
        if page and ("huge" in words or ((_holds_memory(path) or words[0] in ram) and not huge_only)):
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                resident[int(node)] += int(pages) * int(page[1]) * 1024
    return dict(resident)


def sample_residency(pid: int, mappings: list[Mapping]) -> dict[int, int]:
    """Estimates resident bytes per node from evenly spaced pages, at the same cost for any size of guest."""
    from vnuioa.host.memory.page_query import locate_pages  # ctypes is slow to import, and the hook seldom needs it

    stride = max(sum(mapping.size for mapping in mappings) // SAMPLE_PAGES, PAGE_BYTES)
    addresses = [
        # The growing offset keeps a round stride from falling in step with interleaved memory.
        min(address + index * PAGE_BYTES % stride, mapping.end - 1)
        for mapping in mappings
        for index, address in enumerate(range(mapping.start, mapping.end, stride))
    ]
    nodes = Counter(locate_pages(pid, addresses))
    return {node: count * stride for node, count in nodes.items() if node >= 0}

"""A domain's RAM, by libvirt's rules: how much there is, in which cells, and in what kind of pages."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from vnuioa.host.kernel_files import PAGE_BYTES
from vnuioa.host.memory.nodes import default_hugepage_kib
from vnuioa.model.cpusets import parse_list
from vnuioa.model.definition import ORDINARY, Binding, Cell
from vnuioa.sources.libvirt.domain_devices import attribute
from vnuioa.sources.libvirt.domain_numbers import number, size_bytes

_CONFIDENTIAL = ("sev", "sev-snp", "tdx", "cca")


class _Part(NamedTuple):
    mib: int
    cell: int | None = None
    page_kib: int | None = None  # if it names its own


def _mib(element: Element | None) -> int:
    size = 0 if element is None else size_bytes(element.text, element.get("unit"), f"<{element.tag}>")
    return -(-size >> 20)  # libvirt rounds up too


def cells(domain: Element) -> tuple[Cell, ...]:
    """Without the empty ones, which are spare sockets for memory to be plugged into."""
    found = (
        Cell(
            number(cell.get("id", str(position)), "a cell's id"),
            parse_list(cell.get("cpus", "")),
            -(-size_bytes(cell.get("memory"), cell.get("unit"), "a cell's memory") >> 20),
        )
        for position, cell in enumerate(domain.iterfind("cpu/numa/cell"))
    )
    return tuple(sorted((cell for cell in found if cell.memory_mib), key=lambda cell: cell.id))


def _parts(domain: Element) -> Iterator[_Part]:
    modules = domain.findall("devices/memory")
    if own := cells(domain):  # libvirt then ignores <memory>
        yield from (_Part(cell.memory_mib, cell.id) for cell in own)
    elif (total := next(filter(None, (domain.findall(tag) for tag in ("memory", "currentMemory"))), None)) is None:
        raise ValueError("the domain has no <memory>")
    else:
        yield _Part(max(_mib(total[0]) - sum(_mib(module.find("target/size")) for module in modules), 0))
    for module in modules:
        # The other models are persistent memory or enclaves, which are not the host's RAM.
        tags = {"dimm": ("size",), "virtio-mem": ("requested", "current")}.get(module.get("model", ""), ())
        cell, page = module.findtext("target/node"), module.find("source/pagesize")
        yield _Part(
            max((_mib(module.find(f"target/{tag}")) for tag in tags), default=0),
            None if cell is None else number(cell, "a memory device's <node>"),
            None if page is None else size_bytes(page.text, page.get("unit"), "<pagesize>") >> 10,
        )


def _page_kib(domain: Element, cell: int | None, root: str) -> int:
    backing = domain.find("memoryBacking/hugepages")
    if backing is None:
        return ORDINARY
    pages = backing.findall("page")
    if not pages:
        return default_hugepage_kib(root)
    own = (page for page in pages if (cell or 0) in parse_list(page.get("nodeset", "")))
    page = next(own, next((page for page in pages if not page.get("nodeset")), None))
    return ORDINARY if page is None else size_bytes(page.get("size"), page.get("unit"), "<page>") >> 10


def mib_by_page(domain: Element, root: str) -> dict[int, int]:
    """By page size in KiB."""
    memory: Counter[int] = Counter()
    for part in _parts(domain):
        kib = part.page_kib or _page_kib(domain, part.cell, root)
        memory[ORDINARY if kib == PAGE_BYTES >> 10 else kib] += part.mib
    return dict(+memory)


def bindings(domain: Element, memory_mib: int) -> tuple[Binding, ...]:
    """A <memnode> binds its cell, and <memory> all the rest."""
    sizes: Counter[int | None] = Counter()
    for part in _parts(domain):
        sizes[part.cell] += part.mib
    memnodes = domain.iterfind("numatune/memnode")
    parts = [(node, sizes[number(node.get("cellid"), "<memnode cellid>")]) for node in memnodes]
    parts += [(whole, memory_mib - sum(mib for _, mib in parts)) for whole in domain.findall("numatune/memory")[:1]]
    return tuple(
        Binding(parse_list(nodeset), mib, mode in ("strict", "restrictive"), mode == "interleave")
        for nodeset, mode, mib in ((each.get("nodeset"), each.get("mode", "strict"), mib) for each, mib in parts)
        if mib > 0 and nodeset
    )


def is_file_backed(domain: Element) -> bool:
    """Unless it is told to use memfd, libvirt gives shared RAM a file under its memory_backing_dir."""
    shared = ("memoryBacking/access[@mode='shared']", "cpu/numa/cell[@memAccess='shared']")
    source = attribute(domain, "memoryBacking/source", "type")
    return source == "file" or (source != "memfd" and any(domain.find(path) is not None for path in shared))


def is_preallocated(domain: Element) -> bool:
    return any(domain.find(f"memoryBacking/{path}") is not None for path in ("locked", "allocation[@mode='immediate']"))


def is_confidential(domain: Element) -> bool:
    return attribute(domain, "launchSecurity", "type") in _CONFIDENTIAL

"""VMD: how much of a guest's memory is on each node, from the cheapest source that knows."""

from vnuioa.host import cgroups
from vnuioa.host.kernel_files import PAGE_BYTES, read_text
from vnuioa.host.memory import address_space
from vnuioa.host.memory.address_space import MIB
from vnuioa.model.definition import Definition
from vnuioa.model.reading import Residency

# numa_maps walks the page tables with the guest's mmap lock held: about 4 ms for this much, seconds for a large guest.
WALK_LIMIT_MIB = 256
RAM_MAPPING_MIN_MIB = 32


def read_residency(root: str, pid: int, definition: Definition, cgroup: str | None) -> Residency | None:
    huge = bool(definition.hugepage_kib)  # the memory controller does not count hugepages
    rows = (
        cgroups.LISTED if definition.confidential else cgroups.MAPPED if definition.file_backed else cgroups.ANONYMOUS
    )
    if cgroup and not huge and (resident := cgroups.read_numa_stat(cgroup, PAGE_BYTES, rows)):
        return _in_mib(resident, "cgroup")
    if definition.memory_mib <= WALK_LIMIT_MIB:
        text = read_text(f"{root}/proc/{pid}/numa_maps") or ""
        files = address_space.read_mappings(root, pid) if definition.file_backed else []
        resident = address_space.parse_numa_maps(text, huge_only=huge and not definition.page_mib, mappings=files)
        return _in_mib(resident, "numa_maps") if text else None
    mappings = address_space.read_mappings(root, pid)
    ram = address_space.guest_ram(mappings, definition)
    ram = ram or [mapping for mapping in mappings if mapping.size >= RAM_MAPPING_MIN_MIB * MIB]
    try:
        return _in_mib(address_space.sample_residency(pid, ram), "page sample", measured=False) if ram else None
    except OSError:
        return None


def read_cells(root: str, pid: int, definition: Definition) -> tuple[dict[int, int], ...]:
    """Where each of the guest's own cells lies, from a sample. Empty unless it has several and they can be found."""
    if len(definition.cells) < 2:
        return ()
    ram = address_space.guest_ram(address_space.read_mappings(root, pid), definition)
    try:
        return tuple(_in_mib(address_space.sample_residency(pid, [cell]), "page sample").mib for cell in ram)
    except OSError:
        return ()


def _in_mib(resident: dict[int, int], source: str, *, measured: bool = True) -> Residency:
    mib = {node: round(size / MIB) for node, size in sorted(resident.items())}
    return Residency({node: size for node, size in mib.items() if size}, source, measured)

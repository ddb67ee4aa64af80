"""Parses libvirt's domain XML, and its status files, which wrap it."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from vnuioa.errors import BadInput
from vnuioa.host import domain_devices as devices
from vnuioa.host.domain_devices import attribute
from vnuioa.model.cpusets import ID_LIMIT, CpuSet, format_list, parse_list
from vnuioa.model.definition import EMULATOR, Binding, Cell, Definition, Tenancy, iothread_group, vcpu_group

PINS_NAMESPACE = "urn:vnuioa:pins:1"
GUEST_NAMESPACE = "urn:vnuioa:guest:1"
DEFAULT_HUGEPAGE_KIB = 2048
_GUEST_METADATA = f"metadata/{{{GUEST_NAMESPACE}}}guest"
_CLOUD_MANAGERS = {"openstack.org": "Nova", "ovirt.org": "oVirt", "kubevirt": "KubeVirt", "opennebula": "OpenNebula"}
_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtpe", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def parse_domain(text: str, origin: str = "the domain XML") -> Definition:
    if "<!ENTITY" in text:
        raise BadInput(f"{origin} defines XML entities, which a domain has no use for")
    try:
        # The text is already decoded, whatever its declaration says.
        root = ElementTree.fromstring(re.sub(r"\A\s*<\?xml[^>]*\?>", "", text))
    except (ElementTree.ParseError, ValueError) as error:
        raise BadInput(f"{origin} is not well-formed XML: {error}") from error
    domain = root.find("domain") if root.tag == "domstatus" else root
    if domain is None or domain.tag != "domain":
        raise BadInput(f"{origin} is not a libvirt domain: its root is <{root.tag}>")
    try:
        return _definition(domain)
    except ValueError as error:
        raise BadInput(f"{origin}: {error}") from error


def pins_metadata(pins: dict[str, set[CpuSet]]) -> str:
    """The live metadata that marks these pins as ours."""
    root = Element("pins")
    for group, masks in sorted(pins.items()):
        for cpus in sorted(map(format_list, masks)):
            ElementTree.SubElement(root, "pin", group=group, cpuset=cpus)
    return ElementTree.tostring(root, encoding="unicode")


def _definition(domain: Element) -> Definition:
    name = domain.findtext("name") or ""
    if not name.strip():
        raise ValueError("the domain has no <name>")
    cells = _cells(domain)
    interfaces = devices.interfaces(domain, lambda mac: _weight(domain, mac))
    other_pinning_device = devices.has_other_pinning_device(domain)
    vcpu = domain.find("vcpu")
    fence = None if vcpu is None else vcpu.get("cpuset")
    pins = _pins(domain)
    marked = {
        (pin.get("group"), parse_list(pin.get("cpuset", "")))
        for pin in domain.iterfind(f"metadata/{{{PINS_NAMESPACE}}}pins/*")
    }
    machine, memory_mib = domain.find("os/type"), _memory_mib(domain, cells)
    return Definition(
        name=name,
        uuid=(domain.findtext("uuid") or "").strip().lower() or None,
        domain_id=int(domain.get("id", "")) if domain.get("id", "").isdecimal() else None,
        vcpus=_vcpus(domain),
        memory_mib=memory_mib,
        hugepage_kib=_hugepage_kib(domain, cells),
        memory_pinned=any(port.attach != "virtio" for port in interfaces) or other_pinning_device,
        other_pinning_device=other_pinning_device,
        cells=cells,
        interfaces=interfaces,
        fence=parse_list(fence) if fence else None,
        operator_pins={group: cpus for group, cpus in pins.items() if (group, cpus) not in marked},
        operator_binding=_binding(domain),
        our_pins={group: cpus for group, cpus in pins.items() if (group, cpus) in marked},
        cloud_manager=_cloud_manager(domain),
        agent_channel=devices.agent_channel(domain),
        tenancy=_tenancy(domain),
        machine="" if machine is None else machine.get("machine", ""),
        partition=(domain.findtext("resource/partition") or "/machine").strip(),
        manage=_switch(domain, "manage"),
        batch=_switch(domain, "batch"),
        disks=devices.disks(domain),
        nvme_drives=devices.nvme_drives(domain),
        mdevs=devices.mdevs(domain),
        bindings=_bindings(domain, cells, memory_mib),
    )


def _number(text: str | None, what: str) -> int:
    digits = (text or "").strip()
    if not (digits.isascii() and digits.isdecimal() and len(digits) <= 20):
        raise ValueError(f"{what} is {digits[:40]!r}, not a whole number")
    return int(digits)


def _bytes(text: str | None, unit: str | None, what: str) -> int:
    scale = _UNITS.get((unit or "KiB").strip().lower())
    if scale is None:
        raise ValueError(f"{what} has the unknown unit {unit!r}")
    return _number(text, what) * scale


def _mib(size: int) -> int:
    return -(-size >> 20)  # libvirt rounds up too


def _vcpus(domain: Element) -> int:
    vcpu = domain.find("vcpu")
    enabled = len(domain.findall("vcpus/vcpu[@enabled='yes']"))
    count = enabled or (1 if vcpu is None else _number(vcpu.get("current", vcpu.text), "<vcpu>"))
    if not 0 < count <= ID_LIMIT:
        raise ValueError(f"<vcpu> is {count}; it must be between 1 and {ID_LIMIT}")
    return count


def _cells(domain: Element) -> tuple[Cell, ...]:
    cells = (
        Cell(
            _number(cell.get("id", str(position)), "a cell's id"),
            parse_list(cell.get("cpus", "")),
            _mib(_bytes(cell.get("memory"), cell.get("unit"), "a cell's memory")),
        )
        for position, cell in enumerate(domain.iterfind("cpu/numa/cell"))
    )
    return tuple(sorted(cells, key=lambda cell: cell.id))


def _memory_mib(domain: Element, cells: tuple[Cell, ...]) -> int:
    for tag in ("memory",) if cells else ("memory", "currentMemory"):
        if (element := domain.find(tag)) is not None:
            return _mib(_bytes(element.text, element.get("unit"), f"<{tag}>"))
    if not cells:
        raise ValueError("the domain has no <memory>")
    modules = domain.iterfind("devices/memory[@model='dimm']/target/size")
    plugged = sum(_mib(_bytes(size.text, size.get("unit"), "a DIMM's size")) for size in modules)
    return sum(cell.memory_mib for cell in cells) + plugged


def _hugepage_kib(domain: Element, cells: tuple[Cell, ...]) -> int | None:
    """The page size that backs the most memory."""
    backing = domain.find("memoryBacking/hugepages")
    if backing is None:
        return None

    def backed_mib(page: Element) -> int:
        nodeset = page.get("nodeset")
        return sum(cell.memory_mib for cell in cells if not nodeset or cell.id in parse_list(nodeset))

    page = max(backing.iterfind("page"), key=backed_mib, default=None)
    return DEFAULT_HUGEPAGE_KIB if page is None else _bytes(page.get("size"), page.get("unit"), "<page>") >> 10


def _pins(domain: Element) -> dict[str, CpuSet]:
    pins = {}
    for pin in domain.iterfind("cputune/*"):
        if pin.tag == "vcpupin":
            group = vcpu_group(_number(pin.get("vcpu"), "<vcpupin vcpu>"))
        elif pin.tag == "iothreadpin":
            group = iothread_group(_number(pin.get("iothread"), "<iothreadpin iothread>"))
        elif pin.tag == "emulatorpin":
            group = EMULATOR
        else:
            continue
        pins[group] = parse_list(pin.get("cpuset", ""))
    return pins


def _binding(domain: Element) -> str | None:
    if domain.find("vcpu[@placement='auto']") is not None:
        return "placement='auto'"
    bound = domain.find("numatune/*") is not None or domain.find("devices/memory/source/nodemask") is not None
    return "numatune" if bound else None


def _bindings(domain: Element, cells: tuple[Cell, ...], memory_mib: int) -> tuple[Binding, ...]:
    """A <memnode> binds its cell, and <memory> all the rest."""
    sizes = {cell.id: cell.memory_mib for cell in cells}
    memnodes = domain.iterfind("numatune/memnode")
    parts = [(node, sizes.get(_number(node.get("cellid"), "<memnode cellid>"), 0)) for node in memnodes]
    parts += [(whole, memory_mib - sum(mib for _, mib in parts)) for whole in domain.findall("numatune/memory")[:1]]
    return tuple(
        Binding(parse_list(nodeset), mib, element.get("mode", "strict") in ("strict", "restrictive"))
        for element, mib in parts
        if mib > 0 and (nodeset := element.get("nodeset"))
    )


def _cloud_manager(domain: Element) -> str | None:
    tags = " ".join(child.tag for child in domain.iterfind("metadata/*")).lower()
    return next((manager for mark, manager in _CLOUD_MANAGERS.items() if mark in tags), None)


def _tenancy(domain: Element) -> Tenancy | None:
    instance = next((child for child in domain.iterfind("metadata/{*}instance") if "openstack.org" in child.tag), None)
    if instance is None:
        return None
    name, project = ((instance.findtext(path) or "").strip() or None for path in ("{*}name", "{*}owner/{*}project"))
    return Tenancy(name, project, attribute(instance, "{*}owner/{*}project", "uuid"))


def _switch(domain: Element, name: str) -> bool | None:
    """Anything but a clear yes is a no: whoever mistyped it did not want the default."""
    word = attribute(domain, _GUEST_METADATA, name)
    return None if word is None else word.strip().lower() in ("yes", "true", "on", "1")


def _weight(domain: Element, mac: str | None) -> float:
    for element in domain.iterfind(f"{_GUEST_METADATA}/*"):
        weight = element.get("weight", "").strip()
        if mac and element.get("mac", "").lower() == mac.lower() and re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", weight):
            return float(weight)
    return 1.0

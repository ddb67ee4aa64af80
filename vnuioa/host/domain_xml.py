"""Parses libvirt's domain XML, and its status files, which wrap it."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from vnuioa.errors import BadInput, Failure
from vnuioa.model.agent_report import CHANNEL_NAME
from vnuioa.model.cpusets import ID_LIMIT, CpuSet, format_list, parse_list
from vnuioa.model.definition import (
    EMULATOR,
    Attach,
    Cell,
    Definition,
    Disk,
    Interface,
    Tenancy,
    iothread_group,
    vcpu_group,
)

PINS_NAMESPACE = "urn:vnuioa:pins:1"
GUEST_NAMESPACE = "urn:vnuioa:guest:1"
DEFAULT_HUGEPAGE_KIB = 2048
_GUEST_METADATA = f"metadata/{{{GUEST_NAMESPACE}}}guest"
_CLOUD_MANAGERS = {"openstack.org": "Nova", "ovirt.org": "oVirt", "kubevirt": "KubeVirt", "opennebula": "OpenNebula"}
_SOURCES = ("bridge", "dev", "path")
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


def device_xml(text: str, interface: Interface) -> str:
    """The element of a domain that defines this passed-through function, ready to be plugged in again."""
    for device in ElementTree.fromstring(text).iterfind("devices/*"):
        by_mac = interface.mac and _attribute(device, "mac", "address") == interface.mac
        by_address = not interface.mac and device.tag == "hostdev" and _pci_address(device) == interface.pci
        if (by_mac and _attribute(device, "teaming", "type") != "persistent") or by_address:
            return ElementTree.tostring(device, encoding="unicode").strip()
    raise Failure(f"{interface.pci} is not in the guest's XML")


def _definition(domain: Element) -> Definition:
    name = domain.findtext("name") or ""
    if not name.strip():
        raise ValueError("the domain has no <name>")
    cells = _cells(domain)
    interfaces = _interfaces(domain)
    vcpu = domain.find("vcpu")
    fence = None if vcpu is None else vcpu.get("cpuset")
    pins = _pins(domain)
    marked = {
        (pin.get("group"), parse_list(pin.get("cpuset", "")))
        for pin in domain.iterfind(f"metadata/{{{PINS_NAMESPACE}}}pins/*")
    }
    machine = domain.find("os/type")
    return Definition(
        name=name,
        uuid=(domain.findtext("uuid") or "").strip().lower() or None,
        domain_id=int(domain.get("id", "")) if domain.get("id", "").isdecimal() else None,
        vcpus=_vcpus(domain),
        memory_mib=_memory_mib(domain, cells),
        hugepage_kib=_hugepage_kib(domain, cells),
        memory_pinned=any(port.attach != "virtio" for port in interfaces) or _has_other_pinning_device(domain),
        other_pinning_device=_has_other_pinning_device(domain),
        cells=cells,
        interfaces=interfaces,
        fence=parse_list(fence) if fence else None,
        operator_pins={group: cpus for group, cpus in pins.items() if (group, cpus) not in marked},
        operator_binding=_binding(domain),
        our_pins={group: cpus for group, cpus in pins.items() if (group, cpus) in marked},
        cloud_manager=_cloud_manager(domain),
        agent_channel=_agent_channel(domain),
        tenancy=_tenancy(domain),
        machine="" if machine is None else machine.get("machine", ""),
        partition=(domain.findtext("resource/partition") or "/machine").strip(),
        manage=_switch(domain, "manage"),
        batch=_switch(domain, "batch"),
        disks=tuple(filter(None, map(_disk, domain.iterfind("devices/disk")))),
        nvme_drives=tuple(filter(None, map(_pci_address, domain.iterfind("devices/disk[@type='nvme']")))),
        mdevs=_mdevs(domain),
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


def _cloud_manager(domain: Element) -> str | None:
    tags = " ".join(child.tag for child in domain.iterfind("metadata/*")).lower()
    return next((manager for mark, manager in _CLOUD_MANAGERS.items() if mark in tags), None)


def _agent_channel(domain: Element) -> str | None:
    for channel in domain.iterfind("devices/channel[@type='unix']"):
        if _attribute(channel, "target", "name") == CHANNEL_NAME and _attribute(channel, "source", "mode") != "connect":
            return _attribute(channel, "source", "path")
    return None


def _tenancy(domain: Element) -> Tenancy | None:
    instance = next((child for child in domain.iterfind("metadata/{*}instance") if "openstack.org" in child.tag), None)
    if instance is None:
        return None
    name, project = ((instance.findtext(path) or "").strip() or None for path in ("{*}name", "{*}owner/{*}project"))
    return Tenancy(name, project, _attribute(instance, "{*}owner/{*}project", "uuid"))


def _switch(domain: Element, name: str) -> bool | None:
    """Anything but a clear yes is a no: whoever mistyped it did not want the default."""
    word = _attribute(domain, _GUEST_METADATA, name)
    return None if word is None else word.strip().lower() in ("yes", "true", "on", "1")


def _weight(domain: Element, mac: str | None) -> float:
    for element in domain.iterfind(f"{_GUEST_METADATA}/*"):
        weight = element.get("weight", "").strip()
        if mac and element.get("mac", "").lower() == mac.lower() and re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", weight):
            return float(weight)
    return 1.0


def _has_other_pinning_device(domain: Element) -> bool:
    paths = ("hostdev[@type='mdev']", "disk[@type='nvme']", "disk[@type='vhostvdpa']")
    return any(domain.find(f"devices/{path}") is not None for path in paths)


def _disk(disk: Element) -> Disk | None:
    source, target = disk.find("source"), _attribute(disk, "target", "dev")
    if source is None or not target or disk.get("device") in ("cdrom", "floppy"):
        return None
    if disk.get("type") != "network":
        return Disk(target, file=source.get("file")) if source.get("file") else None
    if source.find("host[@transport='unix']") is not None:
        return None
    servers = tuple(name for host in source.iterfind("host") if (name := host.get("name", "").strip("[] ")))
    return Disk(target, protocol=source.get("protocol", "network"), servers=servers)


def _mdevs(domain: Element) -> tuple[str, ...]:
    """They become part of a path, so each must be a UUID and nothing else."""
    addresses = domain.iterfind("devices/hostdev[@type='mdev']/source/address")
    names = (address.get("uuid", "").strip().lower() for address in addresses)
    return tuple(name for name in names if re.fullmatch(r"[0-9a-f-]{36}", name))


def _attribute(element: Element, path: str, name: str) -> str | None:
    child = element.find(path)
    return None if child is None else child.get(name)


def _pci_address(device: Element) -> str | None:
    address = device.find("source/address")
    if address is None or address.get("type", "pci") != "pci":
        return None

    def part(name: str) -> int:
        text = address.get(name, "0").strip().lower()
        try:
            return int(text, 16 if text.startswith("0x") else 8 if text.startswith("0") else 10)
        except ValueError:
            raise ValueError(f"a PCI address has {text[:40]!r} as its {name}") from None

    return f"{part('domain'):04x}:{part('bus'):02x}:{part('slot'):02x}.{part('function'):x}"


def _interfaces(domain: Element) -> tuple[Interface, ...]:
    found = []
    for device in (*domain.iterfind("devices/interface"), *domain.iterfind("devices/hostdev[@type='pci']")):
        # In a status file, <actual> says what a libvirt network turned out to be.
        actual = device.find("actual")
        actual = device if actual is None else actual
        kind = actual.get("type", "")
        attach: Attach = "vf" if kind in ("hostdev", "pci") else "vdpa" if kind == "vdpa" else "virtio"
        found.append(
            Interface(
                attach=attach,
                kind=kind,
                mac=_attribute(device, "mac", "address"),
                alias=_attribute(device, "alias", "name"),
                pci=_pci_address(actual) if attach == "vf" else None,
                source=next(filter(None, (_attribute(actual, "source", key) for key in _SOURCES)), None),
                tap=_attribute(device, "target", "dev"),
                standby=_attribute(device, "teaming", "type") == "persistent",
                standby_alias=_attribute(device, "teaming", "persistent"),
                link_down=_attribute(device, "link", "state") == "down",
                weight=_weight(domain, _attribute(device, "mac", "address")),
            )
        )
    # A VF from a pool can be listed twice: as its interface, and as the hostdev that libvirt made of it.
    owned = {port.pci for port in found if port.kind == "hostdev"}
    return tuple(port for port in found if port.kind != "pci" or port.pci not in owned)

"""Parses libvirt's domain XML, and its status files, which wrap it."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from vnuioa.errors import BadInput
from vnuioa.model.cpusets import ID_LIMIT, CpuSet, format_list, parse_list
from vnuioa.model.definition import EMULATOR, ORDINARY, Definition, Tenancy, iothread_group, vcpu_group
from vnuioa.sources.libvirt import domain_devices as devices
from vnuioa.sources.libvirt import domain_memory as memory
from vnuioa.sources.libvirt.domain_devices import attribute
from vnuioa.sources.libvirt.domain_numbers import number

PINS_NAMESPACE = "urn:vnuioa:pins:1"
GUEST_NAMESPACE = "urn:vnuioa:guest:1"
_GUEST_METADATA = f"metadata/{{{GUEST_NAMESPACE}}}guest"
_CLOUD_MANAGERS = {"openstack.org": "Nova", "ovirt.org": "oVirt", "kubevirt": "KubeVirt", "opennebula": "OpenNebula"}


def parse_domain(text: str, origin: str = "the domain XML", *, host: str = "") -> Definition:
    """`host` is the root of the host's files, which say how large a hugepage is where the domain does not."""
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
        return _definition(domain, host)
    except ValueError as error:
        raise BadInput(f"{origin}: {error}") from error


def pins_metadata(pins: dict[str, set[CpuSet]]) -> str:
    """The live metadata that marks these pins as ours."""
    root = Element("pins")
    for group, masks in sorted(pins.items()):
        for cpus in sorted(map(format_list, masks)):
            ElementTree.SubElement(root, "pin", group=group, cpuset=cpus)
    return ElementTree.tostring(root, encoding="unicode")


def _definition(domain: Element, host: str) -> Definition:
    name = domain.findtext("name") or ""
    if not name.strip():
        raise ValueError("the domain has no <name>")
    interfaces = devices.interfaces(domain, lambda mac: _weight(domain, mac))
    confidential = memory.is_confidential(domain)
    other_pinning_device = devices.has_other_pinning_device(domain)
    vcpu = domain.find("vcpu")
    fence = None if vcpu is None else vcpu.get("cpuset")
    pins = _pins(domain)
    marked = {
        (pin.get("group"), parse_list(pin.get("cpuset", "")))
        for pin in domain.iterfind(f"metadata/{{{PINS_NAMESPACE}}}pins/*")
    }
    machine, page_mib = domain.find("os/type"), memory.mib_by_page(domain, host)
    memory_mib = sum(page_mib.values())
    return Definition(
        name=name,
        uuid=_uuid(domain, "uuid"),
        domain_id=int(domain.get("id", "")) if domain.get("id", "").isdecimal() else None,
        vcpus=_vcpus(domain),
        memory_mib=memory_mib,
        hugepage_kib=max(sorted(page_mib.keys() - {ORDINARY}), key=page_mib.__getitem__, default=None),
        memory_pinned=any(interface.attach != "virtio" for interface in interfaces)
        or other_pinning_device
        or confidential,
        other_pinning_device=other_pinning_device,
        cells=memory.cells(domain),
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
        bindings=memory.bindings(domain, memory_mib),
        page_mib=page_mib if len(page_mib) > 1 else {},
        file_backed=memory.is_file_backed(domain),
        preallocated=memory.is_preallocated(domain),
        confidential=confidential,
        hwuuid=_uuid(domain, "hwuuid"),
    )


def _uuid(domain: Element, tag: str) -> str | None:
    """libvirt takes the digits with or without dashes and spaces, and always writes them one way."""
    text = (domain.findtext(tag) or "").strip().lower()
    parts = re.fullmatch(r"(\w{8})(\w{4})(\w{4})(\w{4})(\w{12})", re.sub(r"[-\s]", "", text))
    return "-".join(parts.groups()) if parts else text or None


def _vcpus(domain: Element) -> int:
    vcpu = domain.find("vcpu")
    enabled = len(domain.findall("vcpus/vcpu[@enabled='yes']"))
    count = enabled or (1 if vcpu is None else number(vcpu.get("current", vcpu.text), "<vcpu>"))
    if not 0 < count <= ID_LIMIT:
        raise ValueError(f"<vcpu> is {count}; it must be between 1 and {ID_LIMIT}")
    return count


def _pins(domain: Element) -> dict[str, CpuSet]:
    pins = {}
    for pin in domain.iterfind("cputune/*"):
        if pin.tag == "vcpupin":
            group = vcpu_group(number(pin.get("vcpu"), "<vcpupin vcpu>"))
        elif pin.tag == "iothreadpin":
            group = iothread_group(number(pin.get("iothread"), "<iothreadpin iothread>"))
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

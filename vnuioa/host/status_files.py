"""Running guests and networks according to libvirt's status files, for when libvirt cannot be asked."""

import re
from contextlib import suppress
from xml.etree import ElementTree

from vnuioa.errors import BadInput
from vnuioa.host.cpu.processes import LIBVIRT_RUN
from vnuioa.host.domain_xml import parse_domain
from vnuioa.host.kernel_files import entries, read_text
from vnuioa.model.definition import Definition

NETWORKS_RUN = "/run/libvirt/network"


def read_status_files(root: str = "", *, containing: str = "") -> dict[str, Definition]:
    return read_definitions(root + LIBVIRT_RUN, containing, root)


def read_definitions(directory: str, containing: str = "", root: str = "") -> dict[str, Definition]:
    """By UUID, those whose text matches a pattern. The files are libvirt's own: one that fails is passed over."""
    definitions = {}
    for name in entries(directory):
        text = read_text(f"{directory}/{name}") if name.endswith(".xml") else None
        if text and re.search(containing, text):
            with suppress(BadInput):
                definition = parse_domain(text, host=root)
                if definition.uuid:
                    definitions[definition.uuid] = definition
    return definitions


def read_networks(root: str = "") -> dict[str, tuple[str | None, str | None]]:
    """By bridge: how each network forwards, if it does, and the one device that it may use, if it names one."""
    networks = {}
    for name in entries(root + NETWORKS_RUN):
        with suppress(ElementTree.ParseError):
            status = ElementTree.fromstring(read_text(f"{root}{NETWORKS_RUN}/{name}") or "")
            bridge, forward = status.find(".//bridge"), status.find(".//forward")
            mode, device = (None, None) if forward is None else (forward.get("mode", "nat"), forward.get("dev"))
            if bridge is not None and mode != "bridge":
                networks[bridge.get("name", "")] = mode, device
    return networks

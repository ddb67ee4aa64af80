"""The running guests according to libvirt's status files, for when libvirt cannot be asked."""

from contextlib import suppress

from vnuioa.errors import BadInput
from vnuioa.host.domain_xml import parse_domain
from vnuioa.host.kernel_files import entries, read_text
from vnuioa.host.processes import LIBVIRT_RUN
from vnuioa.model.definition import Definition


def read_status_files(root: str = "", *, containing: str = "") -> dict[str, Definition]:
    """By UUID. The format is libvirt's private one, so a file that does not parse is passed over."""
    definitions = {}
    for name in entries(root + LIBVIRT_RUN):
        text = read_text(f"{root}{LIBVIRT_RUN}/{name}") if name.endswith(".xml") else None
        if text and containing in text:
            with suppress(BadInput):
                definition = parse_domain(text)
                if definition.uuid:
                    definitions[definition.uuid] = definition
    return definitions

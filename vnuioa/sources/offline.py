"""What is known of guests without a connection to their manager."""

from vnuioa.model.definition import Definition
from vnuioa.model.layout import GuestLayout, Tunable
from vnuioa.sources.libvirt.domain_xml import parse_domain
from vnuioa.sources.libvirt.files import LibvirtFiles
from vnuioa.sources.protocol import SourceFiles


def source_files(root: str = "") -> SourceFiles:
    return LibvirtFiles(root)


def parse_definition(text: str, origin: str) -> Definition:
    """Of a guest, from a file that an operator names."""
    return parse_domain(text, origin)


def read_tunable(text: str, origin: str) -> Tunable:
    from vnuioa.sources.libvirt import tuning

    return tuning.read_tunable(text, origin)


def write_layout(text: str, origin: str, layout: GuestLayout) -> tuple[str, list[str]]:
    """The text of a definition with this layout, and what the guest will notice."""
    from vnuioa.sources.libvirt import tuning

    return tuning.write_layout(text, origin, layout)

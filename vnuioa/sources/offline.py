"""What is known of guests without a connection to their manager."""

from vnuioa.model.definition import Definition
from vnuioa.sources.libvirt.domain_xml import parse_domain
from vnuioa.sources.libvirt.files import LibvirtFiles
from vnuioa.sources.protocol import SourceFiles


def source_files(root: str = "") -> SourceFiles:
    return LibvirtFiles(root)


def parse_definition(text: str, origin: str) -> Definition:
    """Of a guest, from a file that an operator names."""
    return parse_domain(text, origin)

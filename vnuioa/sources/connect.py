"""Opens this host's source. The hook must not import this: libvirt waits for it, and would never answer."""

from collections.abc import Callable

from vnuioa.model.settings import Settings
from vnuioa.sources.libvirt.source import LibvirtSource
from vnuioa.sources.protocol import Source


def open_source(settings: Settings, root: str = "", on_call: Callable[[], None] = lambda: None) -> Source:
    """Nothing is asked of it yet. `on_call` runs before each call, so that a watchdog can tell slow from stuck."""
    return LibvirtSource(settings.libvirt_uri, root, on_call)

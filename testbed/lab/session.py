"""A booted lab with vNUIOA installed, for the tests and the benchmarks."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from testbed.lab.guests import Guest
from testbed.lab.image import CURRENT, RUNNING, LabUnavailable, build_image, build_wheel, image_directory
from testbed.lab.machine import UNAUDITED, LabHost


def _boot(suite, work, kernel_options):
    with ThreadPoolExecutor() as pool:
        wheel = pool.submit(build_wheel, work)
        host = LabHost(build_image(suite), work, kernel_options=kernel_options)
        if host.is_running():
            host.run(r"virsh list --name | grep -vxE 'web|' | xargs -r -d '\n' -n 1 virsh destroy")
        else:
            host.start()
        host.install(wheel.result())
        return host


@contextmanager
def booted_lab(suite=CURRENT, kernel_options=UNAUDITED):
    """Gives a lab host; with VNUIOA_LAB=running, the one that `make lab` left. Raises LabUnavailable."""
    with ExitStack() as stack:
        if os.environ.get("VNUIOA_LAB") == "running" and (suite, kernel_options) == (CURRENT, UNAUDITED):
            work = RUNNING
        else:
            work = stack.enter_context(tempfile.TemporaryDirectory(prefix="lab"))
            stack.callback(LabHost(image_directory(suite), work).stop)
        yield _boot(suite, work, kernel_options)


@contextmanager
def needing_the_lab():
    import pytest  # the benchmarks do without

    try:
        yield
    except LabUnavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the lab cannot run: {error}")


def web_guest(host):
    """The virtio guest that many tests share, with its NIC on node 1. It is booted, and left paused."""
    guest = Guest(host, "web", "virtio", node=1, slot=9, extra="<iothreads>1</iothreads>")
    if guest.virsh("domid", check=False).stdout.strip() in ("", "-"):
        guest.remove()
        guest.start(persistent=True).wait_until_up()
    guest.virsh("suspend")
    return guest

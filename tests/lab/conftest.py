import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.lab.guests import Guest
from tests.lab.image import RUNNING, LabUnavailable, build_image, build_wheel
from tests.lab.machine import LabHost
from tests.lab.product import Vnuioa


def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.lab)
    items.sort(key=lambda item: "lab" in item.fixturenames)  # quick tests first


@pytest.fixture(scope="session")
def lab():
    """The two-socket host, booted once, with the wheel installed."""
    with tempfile.TemporaryDirectory(prefix="lab") as work, ThreadPoolExecutor() as pool, ExitStack() as stack:
        wheel = pool.submit(build_wheel, work)
        try:
            if os.environ.get("VNUIOA_LAB") == "running":
                host = LabHost(build_image(), RUNNING)
                host.run("virsh list --name | grep -vxE 'web|' | xargs -r -d '\\n' -n 1 virsh destroy")
            else:
                host = LabHost(build_image(), work)
                stack.callback(host.stop)
                host.start()
        except LabUnavailable as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the lab cannot run: {error}")
        host.install(wheel.result())
        yield host


@pytest.fixture
def vnuioa(lab):
    product = Vnuioa(lab)
    product.reset()
    yield product
    print(product.log())  # shown if the test fails
    product.reset()


@pytest.fixture
def guests(lab):
    """Makes guests that are removed after the test."""
    made = []

    def make(name, *arguments, **options):
        made.append(Guest(lab, name, *arguments, **options))
        return made[-1]

    yield make
    for guest in made:
        guest.remove()


@pytest.fixture(scope="session")
def booted_web(lab):
    guest = Guest(lab, "web", "virtio", node=1, slot=9, extra="<iothreads>1</iothreads>")
    if guest.virsh("domid", check=False).stdout.strip() in ("", "-"):
        guest.remove()
        guest.start(persistent=True).wait_until_up()
    guest.virsh("suspend")
    return guest


@pytest.fixture
def web(booted_web):
    """A running virtio guest, floating, with its memory on node 0 and its NIC on node 1. Tests share it."""
    booted_web.drag_to(0)
    booted_web.virsh("resume")
    yield booted_web
    booted_web.virsh("suspend")


@pytest.fixture
def hugepages(lab):
    pools = "/sys/devices/system/node/node[01]/hugepages/hugepages-2048kB/nr_hugepages"
    lab.run(f"echo 3 >/proc/sys/vm/drop_caches; echo 170 | tee {pools}")
    yield "<memoryBacking><hugepages/></memoryBacking>"
    lab.run(f"echo 0 | tee {pools}")


@pytest.fixture
def no_balancing(lab):
    """Keeps the kernel from moving pages for us."""
    lab.run("sysctl -q kernel.numa_balancing=0")
    yield
    lab.run("sysctl -q kernel.numa_balancing=1")

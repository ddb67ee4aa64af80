"""`make lab` and `make lab-down`: a lab to try vNUIOA in by hand."""

import shlex
import shutil
import sys

from testbed.lab.guests import Guest
from testbed.lab.image import RUNNING, LabUnavailable, build_image, build_wheel, image_directory
from testbed.lab.machine import LabHost
from testbed.lab.product import Vnuioa
from testbed.lab.session import web_guest


def down():
    for index in (0, 1):
        LabHost(image_directory(), RUNNING, index).stop()
    shutil.rmtree(RUNNING, ignore_errors=True)


def up():
    down()
    print("Building the image (once) and booting. This takes a few minutes.", flush=True)
    host = LabHost(build_image(), RUNNING)
    RUNNING.mkdir(parents=True)
    host.start()
    host.install(build_wheel(RUNNING))
    Vnuioa(host).configure()
    web = web_guest(host)
    web.drag_to(0)
    firewall = Guest(host, "firewall", "failover", node=1, slot=5).start_with_ram_on(0).wait_until_up()
    web.virsh("resume")
    print(f"""
The lab is running. Both guests have their NIC on node 1 and their memory on node 0.

  ssh -F {shlex.quote(str(host.ssh_config))} {host.name}
  ip netns exec peer netperf -H {web.address} -t TCP_RR -l 600 &    # traffic for web; firewall is {firewall.address}
  vnuioa status
  vnuioa run

`make lab-down` stops it.""")


if __name__ == "__main__":
    try:
        {"up": up, "down": down}[sys.argv[1]]()
    except LabUnavailable as error:
        sys.exit(f"The lab cannot run: {error}")

"""The corpus's Nova instance, as Nova shapes it with `cpu_shared_set` and with `hw:cpu_policy=dedicated`."""

import re

FLOATING = "<vcpu placement='static' cpuset='1,3'>1</vcpu>"
PINNED = """<vcpu placement='static'>1</vcpu>
    <cputune><vcpupin vcpu='0' cpuset='0'/><emulatorpin cpuset='0'/></cputune>
    <numatune><memory mode='strict' nodeset='0'/></numatune>"""


def nova_domain(corpus, shape, runnable_on=None):
    """With a bridge to run on, it loses what the lab lacks: Ceph, Open vSwitch, its CPU model and most of its RAM."""
    xml = (corpus / "domains/nova-ovs-ceph.xml").read_text()
    xml = re.sub(r"(?s)<vcpu .*?</cputune>", shape, xml)
    if runnable_on:
        xml = re.sub(r"(?s)<(disk|cpu|virtualport|serial|console)\b.*?</\1>|<seclabel.*?>", "", xml)
        xml = xml.replace("br-int", runnable_on).replace("2097152", "131072").replace("pc-i440fx-4.2", "pc")
        xml = xml.replace("<os>", "<memoryBacking><allocation mode='immediate'/></memoryBacking><os>")
    return xml

"""Guests behind the layers that clouds put between them and a NIC."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from testbed.waiting import wait_for

# Only node 1's NIC is active in the bond. Open vSwitch's provider network and the default route leave by node 1 too,
# and its tunnel by node 0.
WIRING = """
sysctl -q net.ipv4.conf.all.arp_ignore=1
systemctl start ovsdb-server
ip link add bond0 type bond mode active-backup miimon 200
ip link set lan1a master bond0; ip link set lan0a master bond0; ip link set bond0 up
ip link add br7 up type bridge; ip link add link bond0 name bond0.7 master br7 up type vlan id 7
ip address add 203.0.113.2/25 dev lan0b; ip link set lan0b up; ip link set lan1b up
ovs-vsctl --no-wait add-br br-int -- add-br br-ex -- add-br br-tun -- add-port br-ex lan1b \\
    -- add-port br-int int-ex tag=1 -- set interface int-ex type=patch options:peer=ex-int \\
    -- add-port br-ex ex-int -- set interface ex-int type=patch options:peer=int-ex \\
    -- add-port br-int int-tun tag=2 -- set interface int-tun type=patch options:peer=tun-int \\
    -- add-port br-tun tun-int -- set interface tun-int type=patch options:peer=int-tun \\
    -- add-port br-tun vx -- set interface vx type=vxlan options:remote_ip=203.0.113.1 options:key=5
modprobe openvswitch
ovs-vswitchd --enable-dummy --pidfile --detach --no-chdir -vconsole:off
ip link add qbr up type bridge; ip link add qvb master qbr up type veth peer name qvo; ip link set qvo up
ovs-vsctl add-port br-int qvo tag=2 other_config:network_type=vxlan
ip address add 192.0.2.2/24 dev br-ex; ip link set br-ex up; ip route add default via 192.0.2.1 metric 1
ip -n peer address add 203.0.113.1/25 dev peer0
ip -n peer link add link peer0 name vlan7 up type vlan id 7
ip -n peer link add vx up type vxlan id 5 remote 203.0.113.2 dstport 4789
ip -n peer route add 192.0.2.110 dev vlan7 src 192.0.2.1; ip -n peer route add 192.0.2.104 dev vx src 192.0.2.1
mkdir -p /var/lib/libvirt/dnsmasq; virsh -q net-create /dev/stdin
"""
NAT = """<network><name>nat</name><forward mode='nat'/><bridge name='virbr9' stp='off'/><dns enable='no'/>
    <ip address='203.0.113.129' prefix='25'/></network>"""
UNWIRING = """
set +e
virsh -q net-destroy nat; ovs-appctl exit --cleanup; systemctl stop ovsdb-server; rm /var/lib/openvswitch/conf.db
for device in bond0 br7 qbr qvb; do ip link del $device; done
for device in lan0b lan1b; do ip address flush $device; ip link set $device down; done
ip -n peer link del vlan7; ip -n peer link del vx; ip -n peer address del 203.0.113.1/25 dev peer0
sysctl -q net.ipv4.conf.all.arp_ignore=0
"""
# The product gives OVS half a second, which an emulated one beside a polling thread does not always keep.
PORT_EVENTS = """
from vnuioa.host.net import ovs
ovs.DEADLINE_S = 30
print(ovs.OpenVSwitch('').counters()['tap-provider'].events)
"""


@pytest.fixture
def cloud(lab):
    try:
        lab.run(WIRING, stdin=NAT)
        yield
    finally:
        lab.run(UNWIRING)


def plugged(guest, kind, source):
    guest.devices = f"<interface type='{kind}'><mac address='{guest.mac}'/>{source}<model type='virtio'/></interface>"
    return guest


def test_each_guest_reaches_the_nic_behind_its_layers(cloud, lab, vnuioa, guests, no_balancing):
    def guest(name, node, slot, **options):
        return guests(name, "none", node=node, slot=slot, mib=160, **options)

    ovs_port = "<virtualport type='openvswitch'/><vlan><tag id='1'/></vlan><target dev='tap-provider'/>"
    outbound = "ip a f eth0; ip a a 203.0.113.130/25 dev eth0; ip r a default via 203.0.113.129; ping -i 0.5 192.0.2.1"
    bonded = plugged(guest("bonded", 1, 0), "bridge", "<source bridge='br7'/>")
    direct = plugged(guest("direct", 0, 1), "direct", "<source dev='lan0b' mode='bridge'/>")
    natted = plugged(guest("natted", 1, 2, script=outbound), "network", "<source network='nat'/>")
    patched = plugged(guest("patched", 1, 3), "bridge", f"<source bridge='br-int'/>{ovs_port}")
    tunnelled = plugged(guest("tunnelled", 0, 4), "bridge", "<source bridge='qbr'/>")
    everyone = [bonded, direct, natted, patched, tunnelled]
    pinged = [guest for guest in everyone if guest is not natted]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda guest: guest.start().wait_until_booted(), everyone))
    for each in everyone:
        each.drag_to(1 - each.node)
    lab.run("ovs-vsctl set port tap-provider other_config:network_type=flat")
    wait_for(lambda: lab.succeeds(f"grep -q 'bytes from' {natted.console}"), "an answer through the NAT")
    vnuioa.configure(io_threshold=1, overload_percent=100, exclude=["web"])
    with ExitStack() as stack:
        for each in pinged:
            wait_for(stack.enter_context(each.pings(interval=0.5)), f"{each.name} to answer")
        vnuioa.start()
        for each in everyone:
            vnuioa.wait_for(lambda each=each: each.is_on(each.node), f"{each.name} to reach node {each.node}")
        paths = {vm["name"]: vm["vior"]["links"][0]["path"][1:] for vm in vnuioa.json("status")["vms"]}
        assert [paths[each.name] for each in everyone] == [
            ["br7", "bond0.7", "bond0", "lan1a"],
            ["lan0b"],
            ["virbr9", "br-ex", "lan1b"],
            ["br-int", "br-ex", "lan1b"],
            ["qbr", "qvb", "qvo", "br-int", "br-tun", "vx", "lan0b"],
        ]

        vnuioa("pause bonded")  # with the resume, spares us the two minutes that its memory would rest
        for each in (direct, natted, tunnelled):
            each.remove()
        lab.run("vnuioa resume; ip link set lan1a down")
        vnuioa.wait_for(lambda: bonded.is_on(0), "the bonded guest to follow the failover")
        assert bonded.answers()

        # A poll-mode thread of the real OVS, on a port that needs no DPDK.
        lab.run(
            "ovs-vsctl set open . other_config:pmd-cpu-mask=8 other_config:pmd-sleep-max=10000 -- add-br br-pmd "
            "-- set bridge br-pmd datapath_type=dummy -- add-port br-pmd polled -- set interface polled type=dummy-pmd"
        )
        vnuioa.wait_for(lambda: patched.runs_on({2}), "the guest to leave the polling core")
    assert int(lab.out(f'/opt/vnuioa/bin/python -c "{PORT_EVENTS}"')) > 50


# The provider network and the default route leave by node 1. Both OVN's tunnels and the kernel's VXLAN leave by node 0.
# The peer plays another OVN chassis: a Geneve device to which tc adds the option with the logical ports' keys.
OVN_WIRING = """
sysctl -q net.ipv4.conf.all.arp_ignore=1; modprobe openvswitch
ip address add 203.0.113.2/25 dev lan0b; ip link set lan0b up; ip link set lan1b up
systemctl start ovsdb-server ovs-vswitchd ovn-central
ovs-vsctl add-br br-ex -- add-port br-ex lan1b -- set open . external_ids:system-id=lab0 \\
    external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock external_ids:ovn-encap-type=geneve \\
    external_ids:ovn-encap-ip=203.0.113.2 external_ids:ovn-bridge-mappings=physical:br-ex
ip address add 192.0.2.2/24 dev br-ex; ip link set br-ex up; ip route add default via 192.0.2.1 metric 1
systemctl start ovn-host
until ovn-nbctl show && ovn-sbctl show && ovs-vsctl br-exists br-int; do sleep 1; done
ovn-nbctl --wait=sb ls-add provider -- lsp-add provider wire -- lsp-set-type wire localnet \\
    -- lsp-set-addresses wire unknown -- lsp-set-options wire network_name=physical \\
    -- lsp-add provider $PROVIDER -- lsp-set-addresses $PROVIDER '52:54:00:aa:01:03 192.0.2.113' \\
    -- ls-add overlay -- set logical_switch overlay other_config:requested-tnl-key=77 \\
    -- lsp-add overlay $OVERLAY -- lsp-set-addresses $OVERLAY '52:54:00:aa:00:04 192.0.2.104' \\
    -- lsp-set-options $OVERLAY requested-tnl-key=1 \\
    -- lsp-add overlay far -- lsp-set-addresses far '52:54:00:bb:00:01 192.0.2.1' \\
    -- lsp-set-options far requested-tnl-key=2 \\
    -- ls-add tenant -- lsp-add tenant $FLOATING -- lsp-set-addresses $FLOATING '52:54:00:aa:01:02 203.0.113.130' \\
    -- lr-add router -- lrp-add router inside 52:54:00:bb:00:02 203.0.113.129/25 \\
    -- lrp-add router outside 52:54:00:bb:00:03 192.0.2.3/24 -- lrp-set-gateway-chassis outside lab0 \\
    -- lsp-add tenant to-inside -- lsp-set-type to-inside router -- lsp-set-addresses to-inside router \\
    -- lsp-set-options to-inside router-port=inside \\
    -- lsp-add provider to-outside -- lsp-set-type to-outside router -- lsp-set-addresses to-outside router \\
    -- lsp-set-options to-outside router-port=outside \\
    -- lr-nat-add router dnat_and_snat 192.0.2.112 203.0.113.130 $FLOATING 52:54:00:bb:00:04
ovn-sbctl chassis-add peer geneve 203.0.113.1; ovn-sbctl lsp-bind far peer
ip -n peer address add 203.0.113.1/25 dev peer0
ip -n peer link add gnv address 52:54:00:bb:00:01 up type geneve external
ip netns exec peer sh -ec 'sysctl -q net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.gnv.rp_filter=0
    tc qdisc add dev gnv clsact; tc filter add dev gnv egress matchall action tunnel_key set \\
        src_ip 203.0.113.1 dst_ip 203.0.113.2 id 77 dst_port 6081 geneve_opts 0102:80:00020001'
ip -n peer route add 192.0.2.104 dev gnv src 192.0.2.1
ip -n peer neighbour add 192.0.2.104 lladdr 52:54:00:aa:00:04 dev gnv

# As Proxmox's SDN makes one: no device, no remote, and the peers only in its forwarding table.
ip link add vnet up type bridge; ip link add vxlan_vnet master vnet up type vxlan id 9 dstport 4790
bridge fdb append 00:00:00:00:00:00 dev vxlan_vnet dst 203.0.113.1
ip -n peer link add vx up type vxlan id 9 remote 203.0.113.2 dstport 4790
ip -n peer route add 192.0.2.105 dev vx src 192.0.2.1
"""
OVN_UNWIRING = """
set +e
systemctl stop ovn-host ovn-central; ovs-vsctl del-br br-int -- del-br br-ex
systemctl stop ovs-vswitchd ovsdb-server; rm -f /var/lib/openvswitch/conf.db /var/lib/ovn/*.db
ip link del vxlan_vnet; ip link del vnet
for device in lan0b lan1b; do ip address flush $device; ip link set $device down; done
ip -n peer link del gnv; ip -n peer link del vx; ip -n peer address del 203.0.113.1/25 dev peer0
ip -n peer neighbour flush all
sysctl -q net.ipv4.conf.all.arp_ignore=0
"""
OVN_PORTS = {
    name: f"00000000-0000-4000-8000-00000000000{n}" for n, name in enumerate(("provider", "overlay", "floating"))
}


@pytest.fixture
def ovn(lab):
    try:
        lab.run("".join(f"{name.upper()}={port}\n" for name, port in OVN_PORTS.items()) + OVN_WIRING, timeout=240)
        yield
    finally:
        print(lab.run("ovs-appctl dpctl/dump-flows --names; ovn-sbctl show", check=False).stdout)
        lab.run(OVN_UNWIRING)


def test_under_ovn_and_on_a_kernel_vxlan_each_guest_ends_beside_its_own_nic(ovn, lab, vnuioa, guests, no_balancing):
    def on_ovn(name, node, slot, **options):
        port = f"<virtualport type='openvswitch'><parameters interfaceid='{OVN_PORTS[name]}'/></virtualport>"
        guest = guests(name, "none", node=node, slot=slot, mib=160, **options)
        return plugged(guest, "bridge", f"<source bridge='br-int'/>{port}")

    def links():
        planned = {name: vnuioa.json(f"explain {name}")["links"] for name in ("provider", "overlay", "vxlan")}
        return {name: [(link["device"], bool(link["doubt"])) for link in found] for name, found in planned.items()}

    behind_router = "ip a f eth0; ip a a 203.0.113.130/25 dev eth0; ip r a default via 203.0.113.129"
    everyone = [
        on_ovn("provider", 1, 3),
        on_ovn("overlay", 0, 4),
        on_ovn("floating", 1, 2, script=behind_router),  # its network is an overlay, but its traffic takes br-ex
        plugged(guests("vxlan", "none", node=0, slot=5, mib=160), "bridge", "<source bridge='vnet'/>"),
    ]
    vnuioa.configure(io_threshold=1, overload_percent=100, exclude=["web"])
    for each in everyone:
        each.start(paused=True)
    # Before any packet. This host has a router, so an overlay's answer shows its doubt.
    expected = {"provider": [("lan1b", False)], "overlay": [("lan0b", True)], "vxlan": [("lan0b", False)]}
    wait_for(lambda: links() == expected, lambda: f"the NICs to be known, which are {links()}", 60)

    for each in everyone:
        each.virsh("resume")
    for each in everyone:
        each.wait_until_booted().drag_to(1 - each.node)
    with ExitStack() as stack:
        for each in everyone:
            wait_for(stack.enter_context(each.pings(interval=0.3)), f"{each.name} to answer")
        vnuioa.start()
        for each in everyone:
            vnuioa.wait_for(lambda each=each: each.is_on(each.node), f"{each.name} to reach node {each.node}")
        found = {vm["name"]: vm["vior"]["links"] for vm in vnuioa.json("status")["vms"]}
    print(found)
    nova_conf = """[neutron] physnets = physical
        [neutron_physnet_physical] numa_nodes = 1 [neutron_tunnel] numa_nodes = 0"""
    assert vnuioa.json("rails")["nova_conf"].split() == nova_conf.split()
    assert [[(link["device"], link["doubt"]) for link in found[each.name]] for each in everyone] == [
        [(f"lan{each.node}b", None)] for each in everyone
    ]

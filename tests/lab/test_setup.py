import re


def test_a_hook_that_libvirt_cannot_run_is_taken_away_and_the_daemon_says_what_is_lost(lab, vnuioa):
    hooks = "/etc/libvirt/hooks/qemu.d"
    lab.run(f"mkdir -p {hooks}; mount -t tmpfs -o noexec none /etc/libvirt/hooks")
    try:
        done = vnuioa("setup", check=False)
        assert done.returncode == 1
        assert re.search("the hook is not installed: .*Permission denied", done.stderr)
        assert lab.out(f"ls -A {hooks}; virsh list --all --name | grep probe || true") == ""
    finally:
        lab.run("umount /etc/libvirt/hooks")
    try:
        lab.run("systemctl start vnuioa")
        vnuioa.wait_ticks(1)
        assert "guests are not placed as they start" in lab.out("journalctl -u vnuioa -o cat")
    finally:
        vnuioa("setup --remove")
    assert not lab.succeeds("systemctl is-active vnuioa")

"""The programs of sais.bpf.c, loaded for a scope."""

from importlib import resources

from vnuioa.errors import Failure
from vnuioa.guest.feature import Scope
from vnuioa.guest.sais.libbpf import BpfObject
from vnuioa.host.kernel_files import read_cpus, read_text


def load(scope: Scope, on_sockets: tuple[str, ...], on_interfaces: str | None = None) -> BpfObject:
    """Attaches those for sockets. The other is only loaded."""
    cgroup = scope.cgroup or _root_cgroup()
    sizes = {"cpus": max(read_cpus("/sys/devices/system/cpu/possible") or {0}) + 1 if on_interfaces else 0}
    if on_interfaces != "steer_by_flow":
        sizes["flows"] = 1
    bpf = BpfObject(_image(), {*on_sockets, on_interfaces or ""}, sizes)
    try:
        bits = bytearray(65536 // 8)
        for port in scope.ports:
            bits[port // 8] |= 1 << port % 8
        bpf.map("ports").put(0, bytes(bits))
        for program in on_sockets:
            bpf.attach_to_cgroup(program, cgroup)
    except OSError as error:
        bpf.close()
        raise Failure(f"cannot attach to the cgroup {cgroup}: {error.strerror}") from None
    return bpf


def _image() -> bytes:
    try:
        return resources.files("vnuioa.guest.sais").joinpath("sais.bpf.o").read_bytes()
    except (FileNotFoundError, KeyError):  # the latter from a zipapp
        raise Failure("this package has no BPF object; build it with clang and libbpf's headers installed") from None


def _root_cgroup() -> str:
    for line in (read_text("/proc/self/mounts") or "").splitlines():
        _, directory, kind, *_ = line.split(" ")
        if kind == "cgroup2":
            return directory
    raise Failure("cgroup v2 is not mounted")

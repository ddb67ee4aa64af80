"""Builds the lab's disk image and vNUIOA's wheel. The image is cached under a hash of its recipe."""

import configparser
import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PROJECT = HERE.parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vnuioa-lab"
RUNNING = CACHE / "running"  # the lab that `make lab` leaves
CURRENT, OLDER = "trixie", "bookworm"  # Debian 13 and 12
PYTHONS = {CURRENT: "3.13", OLDER: "3.11"}
X86_RET = b"\xc3"


class LabUnavailable(Exception):
    pass


def requirements():
    setup = configparser.ConfigParser()
    setup.read(PROJECT / "setup.cfg")
    return setup["options"]["install_requires"].strip().splitlines()


def image_directory(suite=CURRENT):
    recipe = [(HERE / name).read_text() for name in ("build-image", "guest-init")] + requirements() + [suite]
    return CACHE / hashlib.sha256("\n".join(recipe).encode()).hexdigest()[:12]


def build_image(suite=CURRENT):
    """The current one also supplies the emulator and the guest, for both."""
    if platform.machine() != "x86_64":
        raise LabUnavailable("the lab's emulator runs only on x86-64")
    if not shutil.which("ssh"):
        raise LabUnavailable("ssh is not installed")
    directory = image_directory(suite)
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "disk.img").exists():
            _build(directory, suite)
        if suite == CURRENT and not (directory / "emulator").exists():
            _mend_emulator(directory)
    return directory


def _build(directory, suite):
    if not shutil.which("mmdebstrap"):
        raise LabUnavailable("mmdebstrap is not installed; `make test` installs it on Debian and Ubuntu")
    sudo = [] if os.geteuid() == 0 else ["sudo"] if sys.__stdin__.isatty() else ["sudo", "--non-interactive"]
    if sudo and not shutil.which("sudo"):
        raise LabUnavailable("building the lab's image needs root or sudo")
    if not (directory / "key").exists():
        _step("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", directory / "key")
    _step(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"),
        *(f"--python-version={PYTHONS[suite]}", "--dest", directory / "wheels", *requirements()),
    )
    guest = [] if suite == CURRENT else [build_image() / "rootfs/srv"]
    _step(*sudo, HERE / "build-image", directory, str(os.getuid()), suite, *guest)


def _mend_emulator(directory):
    """A copy of the image's QEMU in which cpu_clear_ignne returns at once.

    Whenever any CPU restores its FPU state, that function rewrites a word of the first CPU's state without a lock.
    The word also says whether nested paging and interrupts are on, so a guest on CPU 0 now and then crashes, stalls
    or resets the host. The bit that it clears serves only MS-DOS's way of handling FPU errors.
    """
    qemu, draft = directory / "rootfs/usr/bin/qemu-system-x86_64", directory / "emulator.partial"
    listing = _step("objdump", "--file-offsets", "--disassemble=cpu_clear_ignne", qemu)
    found = re.search(r"<cpu_clear_ignne\S*> \(File Offset: (0x\w+)\):", listing)
    if found is None:
        raise LabUnavailable(f"{qemu} has no cpu_clear_ignne to mend")
    shutil.copy(qemu, draft)
    with open(draft, "r+b") as program:
        program.seek(int(found[1], 16))
        program.write(X86_RET)
    draft.rename(directory / "emulator")


def _step(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise LabUnavailable(f"cannot build the lab's image: {done.stderr.strip()[-2000:]}")
    return done.stdout


def build_wheel(directory):
    """Builds by way of the sdist, so a file that the packages would lack is missing in the lab too."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", directory, PROJECT], check=True, capture_output=True)
    return next(Path(directory).glob("*.whl"))

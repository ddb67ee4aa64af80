"""Compiles the agent's BPF programs. Everything else is declared in setup.cfg."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SOURCE = Path("vnuioa/guest/sais/sais.bpf.c")


def can_compile(command):
    """A missing tool or header is forgiven, unlike a mistake in the source."""
    headers = b"#include <linux/bpf.h>\n#include <bpf/bpf_helpers.h>\n"
    probe = [*command, "-fsyntax-only", "-xc", "-"]
    return shutil.which(command[0]) and subprocess.run(probe, input=headers, check=False).returncode == 0


class BuildWithBpf(build_py):
    def run(self):
        super().run()
        target = Path("." if self.editable_mode else self.build_lib) / SOURCE.with_suffix(".o")
        target.unlink(missing_ok=True)
        # -g makes the type information that maps need. Debian keeps asm/ under the architecture's name.
        command = [os.environ.get("CLANG", "clang"), "-target", "bpf", "-mcpu=v2", "-O2", "-g", "-Wall"]
        command += ["-fdebug-compilation-dir=.", "-idirafter", f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"]
        if can_compile(command):
            subprocess.run([*command, "-c", SOURCE, "-o", target], check=True)
        else:
            print("warning: without clang and libbpf's headers, vnuioa-agent cannot tag requests", file=sys.stderr)


setup(cmdclass={"build_py": BuildWithBpf})

"""Steering on the lab's kernel, which is older, and where RFS may be turned on."""

import json
from pathlib import Path

from testbed.sais.rig import compile_witness

TESTBED = Path(__file__).parents[2] / "testbed"
COPY = "/root/sais"


def compare_modes(lab, requests):
    for name in ("waiting.py", "sais/rig.py", "sais/exchange.py", "sais/gluster.py", "sais/modes.py"):
        lab.put(f"{COPY}/testbed/{name}", (TESTBED / name).read_bytes())
    lab.put(f"{COPY}/witness.o", compile_witness())
    try:
        arguments = f"witness.o /opt/vnuioa/bin/vnuioa-agent {requests}"
        return json.loads(lab.out(f"cd {COPY}; /opt/vnuioa/bin/python -m testbed.sais.modes {arguments}"))
    finally:
        lab.run(f"rm -r {COPY}")


def test_every_mode_steers_and_rfs_is_restored_after_a_kill(lab):
    found = compare_modes(lab, 100)
    print(json.dumps(found, indent=1))
    for mode in ("echo", "client", "rfs"):
        assert f"Steering mode: {mode}" in found[mode]["log"]
        assert found[mode]["share"] >= 0.95
    assert found["off"]["share"] < 0.05
    assert found["after_kill"]["share"] < 0.05
    before, during, after = found["settings"]
    assert before == after == [0, 0]
    assert all(during)

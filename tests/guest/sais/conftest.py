from contextlib import ExitStack

import pytest

from testbed.sais.rig import RigUnavailable, built_rig


@pytest.fixture
def rig():
    with ExitStack() as stack:
        try:
            made = stack.enter_context(built_rig())
        except RigUnavailable as error:
            pytest.skip(f"no BPF rig: {error}")
        stack.enter_context(made.serving())
        yield made

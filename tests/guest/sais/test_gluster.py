import pytest

from testbed.sais.gluster import start_volume
from testbed.sais.rig import RigUnavailable


@pytest.mark.slow
def test_glusterfs_replies_are_processed_on_the_cpu_of_fio(rig):
    try:
        volume = start_volume(rig)
    except RigUnavailable as error:
        pytest.skip(str(error))
    with rig.echo("glusterfs"), rig.agent("echo", "glusterfs"):
        steered = volume.write_and_read()
    ordinary = volume.read()
    assert all(volume.shards())
    assert steered.share >= 0.95
    assert ordinary.share < 0.5

    # The reads above would have noticed damage.
    with volume.shards()[0][0].open("r+b") as shard:
        shard.seek(5000)
        shard.write(b"damage")
    with pytest.raises(AssertionError, match="verify failed"):
        volume.fio(rig.other_cpu, "--rw=read")

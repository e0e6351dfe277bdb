"""The beds as fixtures. Each xdist worker starts its own servers, once, when a test needs them."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from beds.bed import Bed, NamespaceBed
from beds.cached_slurm import CachedSlurmBed
from beds.pbs import PbsBed
from beds.ray import RayBed
from beds.slurm import SlurmBed, WideSlurmBed
from beds.ssh import SshBed


@contextmanager
def opened(kind):
    # Not under pytest's folder, whose paths are too long for a socket.
    folder = Path(tempfile.mkdtemp(prefix="bed-", dir="/tmp"))
    try:
        bed = kind(folder)
        try:
            yield bed
        finally:
            bed.close()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _fixture(name, kind, scope):
    @pytest.fixture(name=name, scope=scope)
    def bed():
        with opened(kind) as running:
            yield running

    return bed


local = _fixture("local", Bed, "function")
loopback = _fixture("loopback", NamespaceBed, "function")
pbs = _fixture("pbs", PbsBed, "function")
ray = _fixture("ray", RayBed, "module")
cached_slurm = _fixture("cached_slurm", CachedSlurmBed, "module")
wide_slurm = _fixture("wide_slurm", WideSlurmBed, "module")
slurm_servers = _fixture("slurm_servers", SlurmBed, "session")
ssh_servers = _fixture("ssh_servers", SshBed, "session")


@pytest.fixture
def slurm(slurm_servers):
    yield slurm_servers
    slurm_servers.clear()


@pytest.fixture
def ssh(ssh_servers):
    yield ssh_servers
    ssh_servers.clear()

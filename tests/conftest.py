import os
import subprocess
import sys

import pytest
from hypothesis import settings

from meshwright.agent.environment import ALL_MASKS, LEASE

pytest_plugins = ["beds.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _no_accelerators(tmp_path_factory):
    """Hide this machine's GPUs, and keep pretended ones out of its user's ledger."""
    with pytest.MonkeyPatch.context() as patch:
        for name in (*ALL_MASKS, LEASE):
            patch.delenv(name, raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("MESHWRIGHT_LEASE_DIR", str(tmp_path_factory.mktemp("ledger")))
        yield


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("MESHWRIGHT_BAD_NODES", str(tmp_path_factory.mktemp("bad-nodes")))


@pytest.fixture
def mw(tmp_path):
    """Run the real command in a scratch folder, and insist that it shows no traceback."""

    def run(*args, env=None, **options):
        done = subprocess.run(
            [sys.executable, "-m", "meshwright", *map(str, args)],
            env=os.environ | (env or {}),
            **{"cwd": tmp_path, "capture_output": True, "text": True} | options,
        )
        assert "meshwright/cli/" not in str(done.stderr), done.stderr
        return done

    return run

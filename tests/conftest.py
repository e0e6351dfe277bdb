import os
import subprocess
import sys

import pytest
from hypothesis import settings

pytest_plugins = ["beds.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))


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

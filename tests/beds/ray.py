"""A cluster that Ray's own `ray start` made: two nodes of four pretended GPUs each."""

import importlib.util
import subprocess

from beds.bed import NamespaceBed, unavailable


class RayBed(NamespaceBed):
    cluster = {"backend": "ray", "ray_address": "127.0.0.2:6379"}  # noqa: RUF012

    def __init__(self, folder):
        require_ray()
        super().__init__(folder)
        self.env["RAY_USAGE_STATS_ENABLED"] = "0"
        node = ["--num-cpus=1", "--num-gpus=4", f"--object-store-memory={80 << 20}"]
        node += ["--node-ip-address=127.0.0.2", "--min-worker-port=0", "--max-worker-port=0"]
        head = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
        with (folder / "start.log").open("w") as log:
            for role in (head, [f"--address={self.cluster['ray_address']}"]):
                self.run(
                    "ray", "start", *node, *role, check=True, stdout=log, stderr=subprocess.STDOUT
                )


def require_ray():
    if importlib.util.find_spec("ray") is None:
        unavailable("needs Ray: pip install '.[ray]'")

"""Starting agents through Ray, as srun does on Slurm: a placement group, and one actor per node.

The driver runs it under a guard, which ends any cluster that it started:
`python -m meshwright.backends.ray_launcher ATTEMPT PRIVATE [SPREAD...]`.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.agent import agent_command, guarded_command
from meshwright.agent.environment import ALL_MASKS, LEASE
from meshwright.backends.batch import portable
from meshwright.backends.ray_services import TOKEN, ray_start, ray_variables
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import Launch, load_launch
from meshwright.base.private import read_secrets
from meshwright.base.rundir import Attempt
from meshwright.base.secrets import secrets_in
from meshwright.base.streams import say
from meshwright.base.vendors import VENDORS

_START_S = 300
_CONNECT_S = 10


class NodeActor:
    """Ray sends this class by value. The agent is a subprocess, which dies if the actor does."""

    def run(
        self, arguments: list[str], given: dict[str, str], own_cluster: bool, host: str
    ) -> tuple[int, str]:
        import ray

        own = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        if own_cluster:  # As under srun: the submitter's variables, and the node's devices and job.
            own = {
                k: v for k, v in own.items() if k in ALL_MASKS or k.startswith(("SLURM", "PBS_"))
            }
        # Ray lists devices in any order, and Ascend accepts only an ascending one.
        for name in ALL_MASKS & own.keys():
            own[name] = ",".join(sorted(own[name].split(","), key=lambda id: (len(id), id)))
        env = given | own if own_cluster else own | given
        env["MESHWRIGHT_HOST"] = host or ray.util.get_node_ip_address()
        done = subprocess.run(
            guarded_command(agent_command(sys.executable, *arguments)),
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        return done.returncode, done.stderr[-4000:].decode(errors="replace")


def start_cluster(launch: Launch, spread: Sequence[str]) -> tuple[str, list[Any]]:
    """Start a Ray head here, and return its address and the processes that are starting."""
    host = socket.gethostbyname(socket.gethostname()) if spread else "127.0.0.1"
    with socket.socket() as free:
        free.bind((host, 0))
        address = f"{host}:{free.getsockname()[1]}"

    def start(nodes: int, prefix: Sequence[str] = ()) -> Any:
        devices = 0 if launch.vendor == "cpu" else nodes * launch.devices_per_node
        argv = ray_start(sys.executable, launch.vendor, str(devices), address, head=not prefix)
        argv += [f"--num-cpus={nodes}", f"--object-store-memory={80 << 20}"]
        return subprocess.Popen([*prefix, *argv], stdout=subprocess.DEVNULL)

    starting = [start(0 if spread else launch.nodes)]
    _await_port(address, _START_S, starting)
    return address, [*starting, start(1, spread)] if spread else starting


def _await_port(address: str, timeout_s: float, starting: Sequence[Any] = ()) -> None:
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        except OSError as error:
            _pause_or_fail(starting, deadline, f"Ray does not answer at {address}: {error}")
        else:
            return


def _pause_or_fail(starting: Sequence[Any], deadline: float, message: str) -> None:
    if any(process.poll() is not None for process in starting):
        raise MeshwrightError("a node of Ray ended as it started")
    if time.monotonic() >= deadline:
        raise MeshwrightError(message)
    time.sleep(0.1)


def _bundle(launch: Launch) -> dict[str, float]:
    """Return the Ray resources that one node's agent needs."""
    bundle: dict[str, float] = {"CPU": 1}
    if launch.vendor != "cpu" and launch.devices_per_node:
        bundle[VENDORS[launch.vendor].ray_resource] = launch.devices_per_node
    return bundle


def _await_nodes(ray: Any, count: int, bundle: Mapping[str, float], starting: list[Any]) -> None:
    """Wait until enough nodes fit a bundle. Ray would leave an impossible group pending."""
    deadline = time.monotonic() + (_START_S if starting else 0)
    while True:
        alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        able = sum(all(has.get(k, 0) >= n for k, n in bundle.items()) for has in alive)
        if able >= count:
            return
        wanted = " and ".join(f"{n:g} {name}" for name, n in bundle.items())
        message = f"the job needs {count} nodes with {wanted} each, but Ray has {able}"
        _pause_or_fail(starting, deadline, message)


def run_agents(launch: Launch, attempt: Attempt, private: str, spread: Sequence[str]) -> int:
    address = launch.target.ray_address
    starting: list[Any] = []
    given = secrets_in(os.environ, launch.secrets) if address else portable(os.environ)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address:
        given[LEASE] = os.environ.get(LEASE, "")
        token = {**os.environ, **read_secrets(private)}[TOKEN]
        os.environ.update(ray_variables(token, one_node=not spread))
    elif address.rpartition(":")[2].isdecimal():
        _await_port(address.removeprefix("ray://"), 0)  # Ray itself would try for many minutes.
    try:
        import ray  # Not before the variables are set: it reads some as it loads.
    except ImportError:
        raise MeshwrightError("Ray is not installed", remedy="Install the `ray` extra.") from None

    if not address:
        address, starting = start_cluster(launch, spread)
    ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    one_machine = bool(starting) and not spread
    _await_nodes(ray, 1 if one_machine else launch.nodes, _bundle(launch), starting)
    host = "127.0.0.1" if one_machine or launch.nodes == 1 else ""
    actors = _place_actors(ray, launch, "PACK" if one_machine else "STRICT_SPREAD")
    arguments = ["node", str(attempt.path), private]
    calls = [
        actor.run.remote([*arguments, str(node)], given, bool(starting), host)
        for node, actor in enumerate(actors)
    ]
    return _await_agents(ray, calls)


def _place_actors(ray: Any, launch: Launch, strategy: str) -> list[Any]:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    bundle = _bundle(launch)
    group = ray.util.placement_group([bundle] * launch.nodes, strategy=strategy)
    if not group.wait(10):
        say("waiting for other work to free Ray's nodes")
        while not group.wait(60):
            pass
    actor = ray.remote(NodeActor)
    return [
        actor.options(
            num_cpus=1,
            num_gpus=bundle.get("GPU", 0),
            resources={name: count for name, count in bundle.items() if name not in ("CPU", "GPU")},
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, node),
        ).remote()
        for node in range(launch.nodes)
    ]


def _await_agents(ray: Any, calls: list[Any]) -> int:
    while calls:
        [done], calls = ray.wait(calls)
        try:
            status, stderr = ray.get(done)
        except ray.exceptions.RayError as error:
            raise MeshwrightError(f"Ray lost a node's actor: {error}") from None
        if status:
            raise MeshwrightError(f"an agent ended with status {status}", remedy=stderr.strip())
    return 0


def main(folder: str, private: str, *spread: str) -> int:
    attempt = Attempt(Path(folder))
    try:
        return run_agents(load_launch(attempt.launch), attempt, private, spread)
    except (MeshwrightError, ConnectionError) as error:
        say(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

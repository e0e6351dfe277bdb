"""What srun is to Slurm: a placement group, and one actor per node that runs the node's agent.

The driver runs it under a guard, which ends any cluster that it started:
`python -m meshwright.backends.ray_launcher ATTEMPT PRIVATE [SPREAD...]`.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.agent import agent_command
from meshwright.agent.environment import MASKS, node_devices
from meshwright.backends.batch import portable
from meshwright.backends.ray_services import TOKEN, ray_start, ray_variables
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import Launch, Role, Target, load_launch
from meshwright.base.private import read_secrets
from meshwright.base.rundir import Attempt
from meshwright.base.secrets import secrets_in

_START_S = 300
_CONNECT_S = 10


class NodeActor:
    """Ray sends this class by value. The agent is a subprocess, which dies if the actor does."""

    def run(
        self, arguments: list[str], given: dict[str, str], whole: bool, host: str
    ) -> tuple[int, str]:
        import ray

        masks = {name for names in MASKS.values() for name in names}
        own = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        if whole:  # As under srun: the submitter's variables, and the node's devices and job.
            own = {k: v for k, v in own.items() if k in masks or k.startswith(("SLURM", "PBS_"))}
        env = given | own if whole else own | given
        env["MESHWRIGHT_HOST"] = host or ray.util.get_node_ip_address()
        guard = agent_command(sys.executable, "guard", str(os.getpid()), "")
        done = subprocess.run(
            [*guard, *agent_command(sys.executable, *arguments)],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        return done.returncode, done.stderr[-4000:].decode(errors="replace")


def start_cluster(launch: Launch, spread: Sequence[str]) -> tuple[str, list[Any]]:
    """Start a head here, and join the allocation's nodes to it, or nodes on this machine."""
    host = "127.0.0.1" if not spread else socket.gethostbyname(socket.gethostname())
    with socket.socket() as free:
        free.bind((host, 0))
        address = f"{host}:{free.getsockname()[1]}"

    def start(node: int | None, prefix: Sequence[str] = (), head: bool = False) -> Any:
        count = 0 if node is None else launch.devices_per_node
        words = ray_start(launch.vendor, str(count * (launch.vendor != "cpu")), address, head=head)
        words += [f"--num-cpus={int(node is not None)}", f"--object-store-memory={80 << 20}"]
        env = dict(os.environ)
        if node is not None and not spread:
            whole_nodes = Role("all", (), gpus=launch.nodes * launch.devices_per_node)
            here = replace(launch, roles=(whole_nodes,), pools=(), target=Target("local"))
            devices = node_devices(here, node, os.environ)
            env = {k: v for k, v in env.items() if k not in MASKS[launch.vendor]}
            env |= devices.mask(devices.ids)
        program = [sys.executable, "-P", "-m", "meshwright.backends.ray_node"]
        return subprocess.Popen([*prefix, *program, *words], env=env, stdout=subprocess.DEVNULL)

    nodes = [start(None if spread else 0, head=True)]
    _await_port(address, _START_S, nodes)
    nodes += [start(0, spread)] if spread else [start(node) for node in range(1, launch.nodes)]
    return address, nodes


def _await_port(address: str, timeout_s: float, starting: Sequence[Any] = ()) -> None:
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        except OSError as error:
            _check(starting, deadline, f"Ray does not answer at {address}: {error}")
        else:
            return


def _check(starting: Sequence[Any], deadline: float, message: str) -> None:
    if any(process.poll() is not None for process in starting):
        raise MeshwrightError("a node of Ray ended as it started")
    if time.monotonic() >= deadline:
        raise MeshwrightError(message)
    time.sleep(0.1)


def bundle_of(launch: Launch) -> dict[str, float]:
    bundle: dict[str, float] = {"CPU": 1}
    if launch.vendor != "cpu" and launch.devices_per_node:
        bundle["NPU" if launch.vendor == "ascend" else "GPU"] = launch.devices_per_node
    return bundle


def able_nodes(nodes: Sequence[Mapping[str, Any]], bundle: Mapping[str, float]) -> int:
    return sum(
        node["Alive"] and all(node["Resources"].get(k, 0) >= n for k, n in bundle.items())
        for node in nodes
    )


def run_agents(launch: Launch, attempt: Attempt, private: str, spread: Sequence[str]) -> int:
    address, starting = launch.target.ray_address, []
    given = secrets_in(os.environ, launch.secrets) if address else portable(os.environ)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address:
        token = {**os.environ, **read_secrets(Path(private) if private else None)}[TOKEN]
        os.environ.update(ray_variables(token, one_machine=not spread))
    try:
        import ray  # Not before the variables are set: it reads some as it loads.
    except ImportError:
        raise MeshwrightError("Ray is not installed", remedy="Install the `ray` extra.") from None

    if not address:
        address, starting = start_cluster(launch, spread)
    elif address.rpartition(":")[2].isdecimal():
        _await_port(address.removeprefix("ray://"), 0)  # Ray itself would try for many minutes.
    ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    bundle = bundle_of(launch)
    # Ray would leave an impossible group pending for ever.
    deadline = time.monotonic() + (_START_S if starting else 0)
    while (able := able_nodes(ray.nodes(), bundle)) < launch.nodes:
        wanted = " and ".join(f"{count:g} {name}" for name, count in bundle.items())
        message = f"the job needs {launch.nodes} nodes with {wanted} each, but Ray has {able}"
        _check(starting, deadline, message)
    host = "127.0.0.1" if launch.nodes == 1 else ""
    calls = [
        actor.run.remote(
            ["node", str(attempt.path), private, str(node)], given, bool(starting), host
        )
        for node, actor in enumerate(_place_actors(ray, launch, bundle))
    ]
    return _await_agents(ray, calls)


def _place_actors(ray: Any, launch: Launch, bundle: dict[str, float]) -> list[Any]:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    group = ray.util.placement_group([bundle] * launch.nodes, strategy="STRICT_SPREAD")
    if not group.wait(10):
        print("meshwright: waiting for other work to free Ray's nodes", flush=True)
        while not group.wait(60):
            pass
    actor = ray.remote(NodeActor)
    return [
        actor.options(
            num_cpus=1,
            num_gpus=bundle.get("GPU", 0),
            resources={name: count for name, count in bundle.items() if name == "NPU"},
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, node),
        ).remote()
        for node in range(launch.nodes)
    ]


def _await_agents(ray: Any, calls: list[Any]) -> int:
    while calls:
        [done], calls = ray.wait(calls)
        try:
            status, said = ray.get(done)
        except ray.exceptions.RayError as error:
            raise MeshwrightError(f"Ray lost a node's actor: {error}") from None
        if status:
            raise MeshwrightError(f"an agent ended with status {status}", remedy=said.strip())
    return 0


def main(folder: str, private: str, *spread: str) -> int:
    attempt = Attempt(Path(folder))
    try:
        return run_agents(load_launch(attempt.launch), attempt, private, spread)
    except (MeshwrightError, ConnectionError) as error:
        print(f"meshwright: {error}", flush=True)
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

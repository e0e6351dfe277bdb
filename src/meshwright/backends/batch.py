"""What Slurm and PBS share: calling their commands, and starting agents across an allocation."""

import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from meshwright.agent.environment import ALL_MASKS, inherit
from meshwright.backends.containers import agent_on_node
from meshwright.backends.interface import Env, Outage, QueueFull, Refused, Submission
from meshwright.backends.ray import ray_launcher
from meshwright.base.errors import InputError
from meshwright.base.launch import Launch
from meshwright.base.rundir import Attempt

TIMEOUT_S = 120

_OF_THIS_JOB = re.compile(r"(PMI|PMIX|PALS|OMPI_COMM|HYDRA)_\w+")


def call(
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
) -> "subprocess.CompletedProcess[str]":
    """Run one of the scheduler's commands. Raises Outage if it cannot be run or never ends."""
    try:
        return subprocess.run(
            argv,
            env=env,
            cwd=cwd,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except FileNotFoundError:
        raise Outage(f"{argv[0]} is not installed on this machine") from None
    except subprocess.TimeoutExpired:
        raise Outage(f"{argv[0]} did not answer within {TIMEOUT_S} s") from None


def ask(
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    harmless: Callable[[str], object] = lambda _: False,
) -> "subprocess.CompletedProcess[str]":
    """Like `call`, but a failure is an Outage too, unless `harmless` accepts its stderr."""
    done = call(argv, env)
    if done.returncode and not harmless(done.stderr):
        raise Outage(_error_text(done))
    return done


def _error_text(done: "subprocess.CompletedProcess[str]") -> str:
    text = (done.stderr or done.stdout).strip()[-2000:]
    return text or f"{done.args[0]} exited with status {done.returncode}"


def send(submission: Submission, env: Mapping[str, str], job_id: str, full: str, down: str) -> str:
    """Submit, and return the job's id. The patterns match an id, a full queue and an outage."""
    program = submission.command[0]
    if not shutil.which(program, path=env.get("PATH")):
        raise Refused(
            f"{program} is not installed on this machine",
            remedy="Submit from a login node, or see what would be sent with --dry-run.",
        )
    done = call(submission.command, env, submission.place.run.path)
    if done.returncode == 0 and (found := re.search(job_id, done.stdout, re.MULTILINE)):
        return found[1]
    answer = _error_text(done)
    if done.returncode <= 0 or re.search(down, answer, re.IGNORECASE):
        raise Outage(answer)
    if re.search(full, answer, re.IGNORECASE):
        raise QueueFull(answer)
    raise Refused(f"the scheduler refused the job: {answer}")


def directives(prefix: str, options: Sequence[str]) -> list[str]:
    """Return a job script's directive lines, such as `#SBATCH --nodes=2`."""
    for option in options:
        if not option.isprintable():
            raise InputError(f"a scheduler's option must be one line of text, not {option!r}")
    return [f"{prefix} {option}" for option in options]


def word(key: str, value: str) -> str:
    """Check a directive's value. Schedulers disagree on quoting, so it must need none."""
    if not re.fullmatch(r"[\w.:,+=@/%-]+", value):
        raise InputError(
            f"cluster.{key} cannot be {value!r}",
            remedy="It may hold letters, digits and . : , + = @ / % _ -",
        )
    return value


def portable(env: Mapping[str, str]) -> Env:
    """Return the variables that are still valid on other nodes, and in another job."""
    return {
        name: value
        for name, value in inherit(env).items()
        if name not in ALL_MASKS and not _OF_THIS_JOB.fullmatch(name)
    }


def uses_allocation(launch: Launch, nodes_held: int) -> bool:
    return launch.target.allocation == "auto" and nodes_held >= launch.nodes


def across_nodes(
    launch: Launch,
    attempt: Attempt,
    private: Path | None,
    usual: Sequence[str],
    index_variables: Sequence[str],
    host_option: Sequence[str] = (),
) -> list[list[str]]:
    """Return the command that starts one agent on each node, through Ray if the launch asks.

    `host_option` is how the `usual` launcher is told to use only `{hosts}`.
    """
    hosts, words = launch.target.hosts, list(launch.target.launcher or usual)
    spread = [part.replace("{nodes}", str(launch.nodes)) for part in words]
    if hosts:
        spread[1:1] = [part.replace("{hosts}", ",".join(hosts)) for part in host_option]
    if launch.target.ray:
        return [ray_launcher(attempt, private, spread)]
    index = index_variables if launch.nodes > 1 else ["0"]
    return [[*spread, *agent_on_node(launch, attempt, private, index)]]


def can_choose_hosts(launch: Launch, usual_program: str) -> bool:
    """Return whether the job's launcher can be kept to some of the allocation's nodes."""
    launcher = launch.target.launcher
    return not launcher or Path(launcher[0]).name == usual_program


def check_spares(launch: Launch, usual_program: str) -> None:
    if launch.target.spares and not can_choose_hosts(launch, usual_program):
        raise InputError(
            f"cluster.spares needs a launcher that can be told its nodes, as {usual_program} can",
            remedy="Remove `cluster.launcher` or `cluster.spares`.",
        )
    if launch.target.spares and launch.target.segment > 1:
        raise InputError(
            "a spare would lie outside the NVLink domain of the node that it replaces",
            remedy="Remove `cluster.spares`; `restarts` then submits the job without a bad node.",
        )


def user_name() -> str:
    """Return our login name as the scheduler sees it, whatever USER and LOGNAME say."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def own_variable(name: str) -> str:
    if name not in os.environ:
        raise InputError(f"{name} is not set: job.sh is for the scheduler to run")
    return os.environ[name]

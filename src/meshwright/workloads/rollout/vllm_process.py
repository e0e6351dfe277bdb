"""The process in which vLLM runs beside a rank: its environment, its calls and its end."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import IO, Any

from meshwright.agent.environment import mask_for, visible_devices, without_masks
from meshwright.base.errors import MeshwrightError

PROGRAM = Path(__file__).with_name("vllm_program.py")
_LAST_LINES = 20
_POLL_S = 0.5
_EXIT_S = 5
# These describe the rank's own job. With them, vLLM would join it or overwrite its dumps.
_OF_THE_RANK = re.compile(
    r"(GROUP|ROLE|NODE)_(RANK|WORLD_SIZE)|NNODES|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|VLLM_DP_\w+"
    r"|TORCH_FR_DUMP_\w+|TORCH_NCCL_DEBUG_INFO_\w+|NCCL_(DEBUG_FILE|COMM_ID)"
    r"|MESHWRIGHT_(INSPECTOR|GUARD_PIPE)"
)
# At every reload, vLLM warns that it "failed to load" the layers that have no weights to load.
_DEFAULTS = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONUNBUFFERED": "1",
    # A replica lies within one node, so its collectives need to listen on no other interface.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def vllm_environment(
    inherited: Mapping[str, str], vendor: str, tp: int, tp_rank: int, *, other_python: bool
) -> dict[str, str]:
    """Return the variables of one rank's vLLM, which sees its replica as a whole job."""
    env = {
        name: value
        for name, value in without_masks(vendor, inherited).items()
        if not _OF_THE_RANK.fullmatch(name)
        and not (other_python and name in ("PYTHONPATH", "PYTHONHOME"))
    }
    first = int(inherited.get("LOCAL_RANK", 0)) - tp_rank
    places, visible = range(first, first + tp), visible_devices(vendor, inherited)
    if visible:
        env[visible.variable] = ",".join(visible.ids[place] for place in places)
    else:
        env |= mask_for(vendor, [str(place) for place in places])
    place = {"RANK": tp_rank, "LOCAL_RANK": tp_rank, "WORLD_SIZE": tp, "LOCAL_WORLD_SIZE": tp}
    return _DEFAULTS | env | _FIXED | {name: str(value) for name, value in place.items()}


class VllmProcess:
    """Runs `vllm_program.py`, which the kernel kills if the thread that started it ends."""

    def __init__(self, python: str, env: Mapping[str, str], inherits: Iterable[int] = ()) -> None:
        self._connection, theirs = Pipe()
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [python, "-P", PROGRAM, str(theirs.fileno()), str(os.getpid())],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=(theirs.fileno(), *inherits),
                    start_new_session=True,
                    text=True,
                    errors="replace",
                )
        except OSError as error:
            raise MeshwrightError(
                f"cannot start vLLM with {python}: {error.strerror}",
                remedy="settings.vllm_python must name a Python that every node has.",
            ) from None
        self._lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._reader = threading.Thread(
            target=self._relay, args=[self._process.stdout], daemon=True
        )
        self._reader.start()

    def _relay(self, output: IO[str]) -> None:
        with output:
            for line in output:
                self._lines.append(line.rstrip())
                sys.stderr.write(f"[vllm] {line.rstrip()}\n")

    def call(self, method: str, *arguments: Any) -> Any:
        """Return the result of a method of `VllmWorker`. Raise if the process has died."""
        with suppress(EOFError, OSError):
            self._connection.send((method, arguments))
            # A child of the process may keep the socket open after its death.
            while self._process.poll() is None:
                if self._connection.poll(_POLL_S):
                    return self._connection.recv()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        self.close()
        status = self._process.returncode
        end = f"exited with {status}" if status >= 0 else f"was killed by signal {-status}"
        lines = "".join(f"\n    {line}" for line in list(self._lines))
        raise MeshwrightError(
            f"vLLM {end}. " + (f"Its last lines:{lines}" if lines else "It printed nothing."),
            remedy="`mw resume` continues from the last checkpoint.",
        )

    def close(self) -> None:
        """End the process and its children. They hold nothing that would need saving."""
        if self._connection.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._reader.join(_EXIT_S)

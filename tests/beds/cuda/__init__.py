"""A CUDA device on the CPU build of torch, so that code which says `cuda` runs unchanged.

A tensor on the device is a host tensor with another label, which each operator takes off and puts
back. So its values are real, and gloo can stand in for NCCL. With `values=False`, floating-point
tensors have shapes only, and a model of any size runs. Either way the bytes on the device are
counted, and mixing devices fails as it does on a GPU.

It shows nothing of CUDA's kernels and their workspaces, streams, NCCL, fragmentation or time.
"""

import hashlib
import os
import subprocess
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from shutil import which

from beds.bed import unavailable


@cache
def library():
    """Return the path of `labels.cpp`, compiled against the installed torch."""
    torch, source = distribution("torch"), Path(__file__).with_name("labels.cpp")
    if torch.locate_file("torch/lib/libtorch_cuda.so").exists() and Path("/dev/nvidiactl").exists():
        unavailable("this machine has a real CUDA device, which `make check-gpu` uses")
    if not which("c++"):
        unavailable("needs a C++ compiler")
    digest = hashlib.sha256(source.read_bytes() + torch.version.encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"meshwright-beds-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"labels-{digest}.so"
    if not path.exists():
        root, aside = torch.locate_file("torch"), path.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run(["c++", *flags, source, "-lc10", "-ltorch_cpu", "-o", aside], check=True)
        aside.replace(path)
    return path


def python_path():
    """Return a PYTHONPATH under which the workloads that `mw` starts have the device."""
    library()
    here = Path(__file__).parent
    paths = [str(here / "site"), str(here.parents[1]), os.environ.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, paths))

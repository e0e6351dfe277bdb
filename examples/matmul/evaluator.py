"""The score is the speedup over the first program, which is timed again beside each candidate."""

import ctypes
import subprocess
import time
from pathlib import Path

import numpy as np

N, ROUNDS = 192, 5


def build(source, name):
    library = Path(name).absolute()
    subprocess.run(["cc", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(library).matmul


def seconds(matmul):
    """Time one product of fresh matrices, and check it."""
    a, b = np.random.default_rng().standard_normal((2, N, N), np.float32)
    c = np.zeros_like(a)
    started = time.thread_time()
    matmul(N, a.ctypes, b.ctypes, c.ctypes)
    elapsed = time.thread_time() - started
    if not np.allclose(c, a @ b, atol=1e-3):
        raise ValueError("the product is wrong")
    return elapsed


def evaluate(program_path):
    first = build(Path(__file__).with_name("initial_program.c"), "first.so")
    candidate = build(program_path, "candidate.so")
    first_s, program_s = np.min([(seconds(first), seconds(candidate)) for _ in range(ROUNDS)], 0)
    return {"combined_score": first_s / program_s, "seconds": program_s}

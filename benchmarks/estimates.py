"""How fast estimates are made, beside llm-analysis if it is installed."""

import argparse
import logging
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flow import Call
from meshwright.spec.layout import RECOMPUTE, Layout

POWERS = (1, 2, 4, 8)
SCRIPTS = {
    "Megatron": """TP=${TP:-4}
MODEL=(--num-layers 80 --hidden-size 8192 --num-attention-heads 64 --swiglu --vocab-size 32000)
torchrun --nnodes 8 --nproc_per_node 8 pretrain_gpt.py "${MODEL[@]}" --seq-length 4096 --bf16 \\
  --tensor-model-parallel-size $TP --pipeline-model-parallel-size 4 --micro-batch-size 1
""",
    "verl": """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
  actor_rollout_ref.model.path=$HOME/Qwen2.5-7B actor_rollout_ref.rollout.n=8 \\
  actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.actor.use_kl_loss=True
""",
}


def ours_per_s(name: str, kind: str) -> float:
    call = Call(kind, kind, resolve_model(name), 4096, 2048, 1024 * (kind == "generate"))
    experts = POWERS if call.model.experts else (1,)
    degrees = (*POWERS, 16, 32, 64), POWERS, POWERS, (1, 2), POWERS, experts
    layouts = Layouts.of([Layout(*each) for each in product(*degrees, range(4), POWERS, RECOMPUTE)])
    cluster = Cluster(find_device("a100-80gb"), 16384, 8)
    started = time.process_time()
    estimate(call, cluster, layouts)
    return len(layouts) / (time.process_time() - started)


def llm_analysis_per_s() -> float:
    from llm_analysis import analysis, config

    logging.disable()
    model = config.get_model_config_by_name("megatron-lm-175b")
    device = config.get_gpu_config_by_name("a100-sxm-80gb")
    layouts = list(product((8, 16, 32, 64), (4, 8), (8, 16, 32), (1, 2))) * 20
    started = time.process_time()
    for dp, tp, pp, micro_batch in layouts:
        parallelism = config.ParallelismConfig(tp_size=tp, pp_size=pp, dp_size=dp)
        # It reports a layout that does not fit by raising.
        with suppress(AssertionError):
            analysis.LLMAnalysis(model, device, parallelism_config=parallelism).training(
                micro_batch,
                global_batch_size=4096,
                seq_len=2048,
                activation_recomputation=analysis.ActivationRecomputation.FULL,
            )
    return len(layouts) / (time.process_time() - started)


def script_estimate_s(script: str) -> float:
    """Return the median time of the whole process that reads a script and estimates its job."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "job.sh")
        path.write_text(script)
        argv = [sys.executable, "-m", "meshwright", "estimate", path]
        times = []
        for _ in range(7):
            started = time.perf_counter()
            subprocess.run(argv, capture_output=True, check=True)
            times.append(time.perf_counter() - started)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path, help="also time `mw estimate --runs` on it")
    runs = parser.parse_args().runs
    peer = llm_analysis_per_s() if find_spec("llm_analysis") else None
    if peer:
        print(f"llm-analysis, GPT-3 175B, train: {peer:,.0f} layouts per CPU second")
    for name, kind in product(("gpt-3-175b", "deepseek-v3"), ("train", "generate")):
        rate = ours_per_s(name, kind)
        ratio = f" ({rate / peer:,.0f}x)" if peer else ""
        print(f"{name}, {kind}: {rate:,.0f} layouts per CPU second{ratio}")
    for name, script in SCRIPTS.items():
        print(f"mw estimate, a {name} script: {script_estimate_s(script):.2f} s")
    if runs:
        started = time.perf_counter()
        argv = [sys.executable, "-m", "meshwright", "estimate", "--runs", runs]
        rows = subprocess.run(argv, capture_output=True, check=True).stdout.count(b"\n") - 1
        print(f"mw estimate --runs, {rows:,} rows: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()

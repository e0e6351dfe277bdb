"""Log lines in each engine's format, written from the engines' sources."""
# ruff: noqa: E501

import io

from meshwright.measure.log import LogReader
from meshwright.measure.metrics import Steps, summarise

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.10 GiB\n"
START = "[before the start of training step] datetime: 2026-01-01 10:00:00\n"


def summary(text, warmup=0, window=None, dialect=None, work=None):
    data = text.encode() if isinstance(text, str) else text
    log = LogReader(dialect, work and work.known()).read(io.BytesIO(data))
    return summarise(log, Steps(warmup, window), work)


def megatron(step, ms, loss=2.5, batch=8, skipped=0, nans=0, total=1000):
    loss = "" if loss is None else f" lm loss: {loss:.6E} |"
    return (
        f" [2026-01-01 10:00:00.123456] iteration {step:8}/{total:8} | consumed samples: {step:12} |"
        f" elapsed time per iteration (ms): {ms:.1f} | learning rate: 1.000000E-04 |"
        f" global batch size: {batch:5} |{loss} loss scale: 1.0 | grad norm: 1.000 |"
        f" number of skipped iterations: {skipped:3} | number of nan iterations: {nans:3} |\n"
    )


def megatron_log(times_ms, first=1, **options):
    """By default, the log of a job that ends with its last step."""
    options.setdefault("total", first + len(times_ms) - 1)
    return "".join(megatron(step, ms, **options) for step, ms in enumerate(times_ms, first))


def memory(mib, rank=0):
    return (
        f"[Rank {rank}] (after 1 iterations) memory (MB) | allocated: 10.0 | max allocated: {mib} "
        f"| reserved: 20.0 | max reserved: {mib + 100}\n"
    )


def clock(seconds):
    return f"{seconds // 3600 % 24:02.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60:06.3f}"


def torchtitan(step, seconds, tps=5856, loss=3.25):
    return (
        f"[titan] 2026-01-01 {clock(seconds).replace('.', ',')} - root - INFO - "
        f"\x1b[31mstep: {step:2}  \x1b[32mloss: {loss:7.4f}  \x1b[38;2;180;60;0mgrad_norm:  1.0000  "
        f"\x1b[36mmemory: 40.00GiB(50.00%)  \x1b[34mtps: {tps:,}  \x1b[36mtflops: 300.00  "
        "\x1b[35mmfu: N/A\x1b[39m\n"
    )


def maxtext(step, seconds, loss=3.25):
    return (
        f"I0101 10:00:00.000001 1234 metric_logger.py:1] completed step: {step}, seconds: "
        f"{seconds:.3f}, TFLOP/s/device: 100.000, Tokens/s/device: 512.000, total_weights: 4096, "
        f"loss: {loss:.3f}, lm_loss: 9.000, perplexity: 25.790\n"
    )


def areal(step, seconds):
    return (
        f"\x1b[1;34m(AReaL)\x1b[0m 20260101-{clock(seconds)} StatsLogger INFO: Epoch 1/2 "
        f"Step {step}/29 Train step {step}/58 done.\n╒═══╤═══╕\n"
        "│ timeperf/rollout │  1.5000e+00 │ ppo_actor/task_reward/avg │  5.0000e-01 │\n"
        "│ timeperf/train_step │  5.0000e-01 │ ppo_actor/update/actor_loss/avg │  3.2500e+00 │\n"
    )


def nemo_rl(step, seconds, timers="  • generation: 1.50s (75.0%)\n", before="", total=99):
    return (
        f"\n{'=' * 25} Step {step}/{total} {'=' * 25}\n{before}\n📊 Training Results:\n"
        "  • Loss: 3.2500\n  • Avg Reward: 0.5000\n  • Mean Generation Length: 300.0000\n\n"
        f"⏱️  Timing:\n  • Total step time: {seconds:.2f}s\n{timers}"
    )


def swift(step, seconds, speed=0.5):
    parts = (seconds // 86400, "d"), (seconds // 3600 % 24, "h"), (seconds // 60 % 60, "m")
    elapsed = " ".join([*(f"{n}{unit}" for n, unit in parts if n), f"{seconds % 60}s"])
    return (
        f"{{'loss': 3.25, 'memory(GiB)': 7.5, 'train_speed(iter/s)': {speed:.6f}, 'epoch': 0.1, "
        f"'global_step/max_steps': '{step}/99', 'elapsed_time': '{elapsed}', 'remaining_time': '9h 1m 7s'}}\n"
    )


STEP_LINES = {
    "nemo-rl": lambda n: nemo_rl(n, 2),
    "swift": lambda n: swift(n, 2 * n),
    "megatron": lambda n: megatron(n, 2000, 3.25),
    "megatron in seconds": lambda n: (
        f"iteration {n}/ 99 | consumed tokens: 4096 | elapsed time per iteration (s): 2.00 | "
        "global batch size: 8 | lm loss: 3.250000E+00 | samples per second: 4.000 | TFLOPs: 9.00 |\n"
    ),
    "megatron with equals signs": lambda n: (
        f" iteration= {n}/ 99 | elapsed_time_per_iteration_ms=2000.0 | lm loss=3.250000 |\n"
    ),
    "megatron of 2020": lambda n: (
        f" iteration {n}/ 99 | elapsed time per iteration (ms): 2000.0 | lm loss 3.250000E+00 |\n"
    ),
    "megatron in mindspeed": lambda n: (
        f"iteration {n}/99 | elapsed time per iteration (ms): 2000.0 | loss: 3.250000E+00 |\n"
    ),
    "nemo": lambda n: (
        f"Training epoch 1, iteration {n % 3}/2 | global_batch_size: 8 | global_step: {n} | "
        "reduced_train_loss: 3.25 | train_step_timing in s: 2\n"
    ),
    "nemo 1": lambda n: (
        f"\rEpoch 0: :  10%|█ | {n}/99 [00:10<01:00, reduced_train_loss=3.250, global_step={n}.000, "
        "consumed_samples=8.0, train_step_timing in s=2.000]\n"
    ),
    "nanotron": lambda n: (
        f"01/01/2026 10:00:00 [INFO|DP=0|PP=0|TP=0]: iteration: {n} / 99 | time_per_iteration_ms: 2K"
        " | tokens_per_sec: 1.02M | global_batch_size: 2.05M | lm_loss: 3.25 | eta: 0:01:00\n"
    ),
    "torchtitan": lambda n: torchtitan(n, 86390 + 2 * n),
    "maxtext": lambda n: maxtext(n, 2),
    "verl": lambda n: (
        f"step:{n} - actor/pg_loss:np.float64(3.25) - training/global_step:77 - timing_s/gen:1.0"
        " - timing_s/step:2.0 - perf/total_num_tokens:4096 - perf/throughput:256.0\n"
    ),
    "verl of 2024": lambda n: (
        f"step:{n} - timing/gen:1.500 - actor/pg_loss:3.250 - timing/update_actor:0.500"
        " - timing/testing:9.000 - prompt_length/min:4.000\n"
    ),
    "slime": lambda n: (
        f"perf {n}: {{'perf/rollout_time': 1.5}}\n"
        f"[2026-01-01 10:00:00] model.py:1 - step {n}: {{'train/loss': 3.25, 'train/step': {n}}}\n"
        f"perf {n}: {{'perf/train_time': 0.5, 'perf/step_time': 2.0, 'perf/wait_time_ratio': 0.75}}\n"
    ),
    "areal": lambda n: areal(n, 2 * n),
    "deepspeed": lambda n: (
        f"[2026-01-01 {clock(2 * n)}] [INFO] [Rank 0] step={n + 500}, skipped=0, lr=[0.1]\n"
        f"[2026-01-01 {clock(2 * n)}] [INFO] epoch=0/micro_step={4 * n}/global_step={n}, "
        "RunningAvgSamplesPerSec=4.0, CurrSamplesPerSec=4.0, MemAllocated=1.0GB, MaxMemAllocated=2.0GB\n"
    ),
    "deepspeed of 2021": lambda n: f"[2021-01-01 {clock(2 * n)}] [INFO] 0/{n}, SamplesPerSec=4.0\n",
    "deepspeed pipeline": lambda n: (
        f"steps: {n} loss: 3.2500 iter time (s): 2.000 samples/sec: 4.000\n"
    ),
    "meshwright": lambda n: (
        f'[meshwright] {{"step": {n}, "steps": 99, "step_s": 2.0, "loss": 3.25, '
        '"calls": {"a": {"start_s": 0, "peak_bytes": 5}}, "peak_bytes": 7}\n'
    ),
}

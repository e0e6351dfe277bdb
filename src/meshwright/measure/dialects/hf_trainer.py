"""Hugging Face's Trainer. Its loss dicts hold neither step nor time; its progress bar has both."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from meshwright.measure.dialect import Dialect, Field, Line

if TYPE_CHECKING:
    from meshwright.measure.columns import Columns, Floats

_IS = r"""['"]:\s*['"]?#"""
_ENDS = r"""[,}'"]"""
# The bar's clock shows whole seconds, so over a shorter time its smoothed rate is more exact.
_MIN_CLOCK_S = 30


def _records(rows: Mapping[str, "Columns"]) -> "Columns":
    import numpy as np

    from meshwright.measure.columns import Columns

    losses, summary = rows["loss"], rows["summary"]
    if not (len(losses) or len(summary) or len(rows["start"])):
        return Columns()  # Any program can draw a bar.
    same = [np.diff(np.nan_to_num(losses.get(key), nan=-1), prepend=-2) == 0 for key in _IDENTITY]
    losses = losses.take(~np.all(same, axis=0)).without("epoch", "lr", "grad_norm")
    bars = _training_bars(rows["bar"], rows["total"], losses)
    if len(losses) and len(bars):
        records = _beside_bars(losses, bars)
    elif len(bars):
        bars = bars.take(np.diff(bars["step"], prepend=-1) != 0)
        records = Columns(position=bars["position"], step=bars["step"], step_s=_rates(bars))
    else:
        records = losses
    if len(summary) and np.isnan(records.get("step_s")).all():
        records = records.with_(step_s=np.full(len(records), 1 / summary["steps_per_s"][-1]))
    return records


_IDENTITY = ("loss", "epoch", "lr", "grad_norm")


def _training_bars(bars: "Columns", told: "Columns", losses: "Columns") -> "Columns":
    """Tell the training bar from those of evaluation and data loading, by its length."""
    import numpy as np

    if not len(bars):
        return bars
    lengths = bars["total_steps"]
    if len(told):
        lengths = told["total_steps"]
    elif len(losses):
        lengths = lengths[(bars["position"].searchsorted(losses["position"]) - 1).clip(0)]
    values, counts = np.unique(lengths, return_counts=True)
    return bars.take(bars["total_steps"] == values[counts.argmax()])


def _rates(bars: "Columns") -> "Floats":
    import numpy as np

    per_s = bars.get("steps_per_s")
    return np.where(per_s > 0, 1 / np.fmax(per_s, 1e-9), bars.get("step_s"))


def _beside_bars(losses: "Columns", bars: "Columns") -> "Columns":
    """Give each loss the step and time of the bar drawn with it, if the bars are in step."""
    import numpy as np

    following = bars["position"].searchsorted(losses["position"])
    # tqdm draws the bar again after each message; the one before it may be out of date.
    for index in (following.clip(max=len(bars) - 1), following - 1):
        near = bars.take(index.clip(0))
        gaps = np.diff(near["step"])
        forward = gaps[1:][gaps[1:] > 0]
        regular = len(np.unique(forward[:-1])) <= 1 and (gaps != 0).all()
        if regular and index[0] >= 0 and (len(gaps) < 2 or gaps[0] <= gaps[1] or gaps[1] < 0):
            if len(forward) > 1 and forward[-1] > forward[0]:
                continue
            elapsed_s = np.diff(near["elapsed_s"], prepend=np.nan)
            by_clock = elapsed_s / np.diff(near["step"], prepend=np.nan).clip(1)
            step_s = np.where(elapsed_s >= _MIN_CLOCK_S, by_clock, _rates(near))
            return losses.with_(step=near["step"], step_s=step_s)
    # Buffered output leaves the dicts far from their bars: spread them evenly over the run.
    drawn = bars.take(np.diff(bars["step"], prepend=-1) != 0)
    index = np.ceil(np.arange(1, len(losses) + 1) * len(drawn) / len(losses)).astype(int) - 1
    return losses.with_(step_s=_rates(drawn)[index])


DIALECT = Dialect(
    "hf-trainer",
    {
        "loss": Line(
            "step",
            ("{'loss': ", '{"loss": '),
            (
                Field("loss", f"\\{{.loss{_IS}"),
                Field("epoch", f"epoch{_IS}"),
                Field("lr", f"learning_rate{_IS}"),
                Field("grad_norm", f"grad_norm{_IS}"),
                Field("reward", f"""['"]reward{_IS}"""),
            ),
            begins=r"\{.loss.: ",
            ends=_ENDS,
            requires=("loss", "epoch"),
        ),
        "bar": Line(
            "aside",
            ("s/it]", "it/s]", "s/it,", "it/s,"),
            (
                Field("step", r"\|\s*#/"),
                Field("total_steps", r"/# \["),
                Field("elapsed_s", r" \[((?:\d+:)?\d\d:\d\d)<"),
                Field("step_s", r",\s*#s/it"),
                Field("steps_per_s", r",\s*#it/s"),
            ),
            begins=r"\|\s*\d+/\d+ \[",
            requires=("step", "total_steps", "elapsed_s"),
        ),
        "summary": Line(
            "aside",
            ("train_steps_per_second'",),
            (Field("steps_per_s", f"train_steps_per_second{_IS}"),),
            ends=_ENDS,
            requires=("steps_per_s",),
        ),
        "start": Line("start", ("***** Running training *****",)),
        "batch": Line("fact", ("Total train batch size",), (Field("global_batch", r"\) = #"),)),
        "total": Line("fact", ("Total optimization steps",), (Field("total_steps", r"steps = #"),)),
    },
    records=_records,
    settings=r"  ([A-Z][\w &.,()]+) = (.*)",
)

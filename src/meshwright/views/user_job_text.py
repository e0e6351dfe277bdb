"""What was read from a user's job, what was assumed, and what was not understood."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from meshwright.base.errors import InputError
from meshwright.base.units import format_bytes, format_seconds
from meshwright.measure.text import plain
from meshwright.runs.estimating import Breakdown
from meshwright.runs.user_jobs.user_job import RequestAsWritten, UserJob, job_facts
from meshwright.views.estimate_text import estimate_text, estimates_text, flow_verdict_text
from meshwright.views.rl_text import rl_estimate_text
from meshwright.views.table import Table, listing

if TYPE_CHECKING:
    from meshwright.engines.importers.sheet import SettingSource

_ALWAYS_SHOWN = ("model", "gpus", "dp", "global_batch")
_NEVER_SHOWN = ("engine", "gpus_per_node", "has_critic")
_MOST_SOURCES, _MOST_UNREAD, _LONGEST_SETTING = 3, 12, 72


def user_job_json(found: UserJob, estimates: Sequence[Breakdown] = ()) -> dict[str, Any]:
    """Return the keys that the JSON of a command has for a job that was read.

    For a recipe, `estimates` spare planning it again.
    """
    if estimates and not isinstance(found.request, RequestAsWritten):
        facts = job_facts(found.engine, found.job, {e.call.name: e.layout for e in estimates})
    else:
        facts = found.read
    defaults = {key: f"{facts[key]} is {found.engine}'s default." for key in found.defaults}
    sources = {
        key: [_source_json(source) for source in found.sources[key]]
        for key in facts
        if key in found.sources
    }
    is_tight = bool(estimates) and estimates[0].flow_verdict == "tight"
    return {
        **({"fits_at": found.fitting_lengths} if is_tight and found.fitting_lengths else {}),
        "read": facts,
        "assumed": {**found.assumed, **defaults},
        "sources": sources,
        "unread": list(found.unread),
    }


def refused_json(found: UserJob, error: InputError) -> dict[str, Any]:
    """Return the JSON for a job that was read and cannot start."""
    refusal = {"parameters": found.job.model.parameters, "verdict": "does_not_fit"}
    return refusal | {"starts": False, "error": str(error)} | user_job_json(found)


def _source_json(source: "SettingSource") -> dict[str, Any]:
    setting = source.setting
    place = {"file": setting.file and str(setting.file), "line": setting.line or None}
    return {"setting": setting.name, "variable": setting.variable or None, **place}


def user_job_text(found: UserJob) -> str:
    """Return the facts that the job states, each with its line, and then all that it does not."""
    if not found.sheet:
        return listing("Assumed:", list(found.assumed.values())) if found.assumed else ""
    facts = found.read
    rows = [
        row
        for key, value in facts.items()
        if key not in _NEVER_SHOWN and _is_shown(found, key, value)
        for row in _rows(found, key, value)
    ]
    title = f"Read from {found.place}: {found.engine}, {facts['flow']}."
    parts = [listing(plain(title), Table(("", "", "", ""), rows).text().splitlines())]
    assumed = list(found.assumed.values())
    if defaults := ", ".join(f"{key} {facts[key]}" for key in found.defaults):
        assumed.append(f"Left at {found.engine}'s defaults: {defaults}.")
    if assumed:
        parts.append(listing("Assumed:", assumed))
    if found.unread:
        rest = len(found.unread) - _MOST_UNREAD
        more = [f"... and {rest} more; see --json."] if rest > 0 else []
        listed = [*(text[:200] for text in found.unread[:_MOST_UNREAD]), *more]
        parts.append(listing("Not in the estimate, and may matter:", listed))
    return "\n\n".join(parts)


def job_estimate_text(found: UserJob, estimates: Sequence[Breakdown]) -> str:
    """Return what was read and its estimate. Of an RL step, only a call too full is in parts."""
    first = estimates[0]
    if not (found.sheet and first.step):
        return "\n\n".join(filter(None, (user_job_text(found), estimates_text(estimates))))
    rows = [
        (
            each.call.name,
            str(each.layout),
            format_seconds(each.time_s),
            format_bytes(each.reserved_bytes),
        )
        for each in estimates
    ]
    table = Table(("call", "layout", "time", "memory"), rows).text()
    parts = [user_job_text(found), f"{table}\nFor a call's parts, give --call NAME."]
    fullest = max(estimates, key=lambda each: each.reserved_bytes)
    verdict = flow_verdict_text(first)
    if first.flow_verdict == "tight" and (means := found.fitting_lengths):
        needed, usable = format_bytes(first.flow_bytes), format_bytes(first.usable_bytes)
        verdict = (
            "The job is tight, and its data decides. With room for twice the assumed lengths, the "
            f"fullest GPU would need {needed} of {usable}. It can fit if prompts average "
            f"{means['mean_prompt_len']:,} tokens and responses {means['mean_response_len']:,}."
        )
    elif fullest.verdict != "fits" or first.flow_verdict == "does_not_fit":
        parts.append(estimate_text(fullest))
    return "\n\n".join((*parts, rl_estimate_text(first.step), verdict))


def _is_shown(found: UserJob, key: str, value: Any) -> bool:
    if value is None or (not value and key in ("lora_rank", "fsdp_group", "token_budget")):
        return False
    is_stated = key in found.sources or key in found.flagged
    return key in _ALWAYS_SHOWN or (is_stated and (key, value) != ("vpp", 1))


def _rows(found: UserJob, key: str, value: Any) -> list[tuple[str, str, str, str]]:
    text = str(value)
    if isinstance(value, bool):
        text = "yes" if value else "no"
    sources = found.sources.get(key, ())
    if key in found.flagged:
        return [(key, text, "your flag", "")]
    degrees = [s for name in ("gpus", "tp", "pp", "cp") for s in found.sources.get(name, ())]
    if key == "dp" and (not sources or any(source in degrees for source in sources)):
        return [(key, text, "", "the GPUs that the other degrees leave")]
    if key == "global_batch":  # The other factors have rows of their own.
        others = [s for k in ("dp", "micro_batch", "gpus") for s in found.sources.get(k, ())]
        sources = tuple(source for source in sources if source not in others) or sources
    rows = [
        ("", "", _place(found, each), _shortened(each.text)) for each in sources[:_MOST_SOURCES]
    ]
    return [(key, text, *(rows[0][2:] if rows else ("", ""))), *rows[1:]]


def _place(found: UserJob, source: "SettingSource") -> str:
    """Return a setting's file and line. The title has the whole path of the job's own file."""
    file = source.setting.file
    is_own = file and found.sheet and file == found.sheet.entry.file
    return f"{file.name}:{source.setting.line}" if file and is_own else source.place


def _shortened(text: str) -> str:
    half = _LONGEST_SETTING // 2
    return text if len(text) <= _LONGEST_SETTING else f"{text[:half]}...{text[-half:]}"

"""The failure classifier: which of a log's error messages is the cause, and what to do next."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from meshwright.base.blame import AtFault, Blame
from meshwright.measure.advice import BY_HANG, GENERATION_OOM, remedy_for
from meshwright.measure.engine_terms import engine_in_traceback, is_in_generation
from meshwright.measure.failure_signatures import (
    EXCEPTION,
    FALLOUT,
    FALLOUT_PATTERN,
    HARMLESS,
    SIGNATURES,
    VAGUE_PATTERN,
    Kind,
    Signature,
)
from meshwright.measure.guilty_rank import first_rank_lost, rank_in_line
from meshwright.measure.remedies import ENDED, KILLED, remedy_for_line
from meshwright.measure.text import plain
from meshwright.measure.torchrun_summary import FailedWorker, failed_workers

CLUES = tuple(dict.fromkeys(clue for sign in (*SIGNATURES, EXCEPTION) for clue in sign.clues))
TRACEBACK = "Traceback (most recent call last)"
TRACEBACK_LINES = 400
MAX_LINE_CHARS = 4000
MAX_QUOTE_CHARS = 500

# Source code in a traceback, a setting and a model's own output can all name an error.
_QUOTED = (
    r"""\braise \w|\bexcept [\w(]|File ".*", line \d|\.{6,} \S|^\+ |\bassert .*, f?["']"""
    r"""|\b(?:print|logger\.\w+|logging\.\w+)\(|^\s*(?:if|elif) .*:$|^\s*#"""
)
_PREFIX = r"(?:\s*(?:\[[^\]]*\]:?|\([^)]*pid=[^)]*\)|[a-z0-9][\w.-]*(?: \d+)?:(?= )))*"
_RAISED = rf"{_PREFIX} ?(?:\w+\.)*[A-Z]\w*(?:Error|Exception)(?:\(\w+\))?: "
_TRACEBACK_END = r"(?:(?:\w+\.)+\w+|_?[A-Z]+[a-z]\w*)(?:\(\w+\))?(?::|$)"
_HARMLESS = r"Exception ignored|--- Logging error|\bWARN(?:ING)?\b|\w+Warning\b|\bDEBUG\b"
_STEP = r"\b(?:step|[Ii]teration):? #?(\d{1,12})\b"
_SUDDEN_DEATH = (
    r"failed \(exitcode: -(?:7|9|11)\)|Worker exit type|task \d+: Killed|running on is dead"
)
RANK_REPORTS = (b"SeqNum=", b"NCCL work: ", b"(local_rank: ", b"exitcode  :", b"time      :")
"""Marks of the lines of which every rank's copy counts, since the missing one is the clue."""


@dataclass(frozen=True)
class Evidence:
    position: int
    """The line's number or byte offset. It is used only for ordering."""
    sign: Signature
    text: str
    engine: str | None = None
    """The engine that the traceback of this line passes through."""
    in_generation: bool = False
    """Whether it arose in vLLM or SGLang."""


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    evidence: str
    """The log line that shows the cause."""
    advice: str
    rank: int | None = None
    """The rank that caused the failure. One that only waited for it is never given."""
    role: str | None = None
    step: int | None = None
    """For `nan_loss`, the first step whose loss was not finite."""
    ranks: tuple[int, ...] = ()
    """All the guilty ranks, of which `rank` is the first."""
    at_fault: AtFault = ""
    blame: Blame | None = None
    """For a hang or a timeout, who waited for whom."""

    def __post_init__(self) -> None:
        if not self.ranks and self.rank is not None:
            object.__setattr__(self, "ranks", (self.rank,))

    def with_blame(self, blame: Blame, engine: str | None = None) -> "Diagnosis":
        """Return the diagnosis of a hang, with the ranks and the advice that follow from it."""
        remedy = BY_HANG.get(blame.cause) or remedy_for(self.kind, self.evidence)
        return replace(
            self,
            advice=remedy.text(engine),
            rank=min(blame.ranks, default=None),
            ranks=blame.ranks,
            at_fault=remedy.at_fault,
            blame=blame,
        )


def classify(lines: Iterable[str], exit_status: int | None = None) -> Diagnosis | None:
    """Return why the process or job that printed `lines` failed, or None if nothing shows that.

    An `exit_status` other than zero always gives a diagnosis; a negative one is a signal.
    """
    texts = [part for line in lines for part in line.splitlines()]
    found = []
    for number, text in enumerate(texts):
        item: Evidence | None
        if TRACEBACK in text:
            before = texts[number - 1] if number else ""
            item = read_traceback(number, before, texts[number : number + TRACEBACK_LINES])
        else:
            item = read_line(number, text)
        found += [item] if item else []
    diagnosis = decide(found)
    if diagnosis is None and exit_status:
        last = next((plain(text) for text in reversed(texts) if text.strip()), "")
        killed = exit_status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        remedy = KILLED if killed else remedy_for("error", last)
        quote = last[:MAX_QUOTE_CHARS] or f"exit status {exit_status}"
        return Diagnosis("error", quote, remedy.text(), at_fault=remedy.at_fault)
    return diagnosis


def read_line(position: int, line: str) -> Evidence | None:
    """Return the evidence of failure in one line, if there is any."""
    text = plain(line[:MAX_LINE_CHARS])
    if re.search(_QUOTED, text) and not re.match(_RAISED, text):
        return None
    sign = _matching_signature(text)
    is_raised = sign is None and ("rror: " in text or "rror): " in text) and re.match(_RAISED, text)
    if is_raised and not re.search(_HARMLESS, text):
        sign = _unless_fallout(EXCEPTION, text)
    if sign is None:
        return None
    return Evidence(position, sign, text, engine_in_traceback([text]), is_in_generation([text]))


def read_traceback(position: int, before: str, lines: Iterable[str]) -> Evidence:
    """Return the exception that ends the traceback which `lines` start with."""
    rest = iter(lines)
    head = plain(next(rest)[-MAX_LINE_CHARS:])
    frames: list[str] = []
    text = _exception_line(head, rest, frames)
    if re.search(_HARMLESS, head) or re.search(r"Exception ignored|--- Logging error", before):
        return Evidence(position, HARMLESS, text or head)
    if text is None:
        return Evidence(position, FALLOUT, head)
    sign = _matching_signature(text) or _unless_fallout(EXCEPTION, text)
    frames.append(text)
    return Evidence(position, sign, text, engine_in_traceback(frames), is_in_generation(frames))


def _exception_line(head: str, lines: Iterable[str], frames: list[str]) -> str | None:
    """Return the line that ends a traceback, and add those before it to `frames`."""
    indent = head.find(TRACEBACK)
    prefix = re.sub(r"\d", "0", head[:indent])
    for line in lines:
        text = plain(line[:MAX_LINE_CHARS])
        same_source = re.sub(r"\d", "0", text[:indent]) == prefix
        if same_source and re.match(_TRACEBACK_END, text[indent:]):
            return text
        frames.append(text)
    return None


def _matching_signature(text: str) -> Signature | None:
    lower = text.lower()
    for sign in SIGNATURES:
        if (
            any(clue in lower for clue in sign.clues)
            and re.search(sign.pattern, text, re.IGNORECASE)
            and not (sign.unless and re.search(sign.unless, text, re.IGNORECASE))
        ):
            return _unless_fallout(sign, text)
    return None


def _unless_fallout(sign: Signature, text: str) -> Signature:
    fallout = sign.weight == "exception" and re.search(FALLOUT_PATTERN, text, re.IGNORECASE)
    return FALLOUT if fallout else sign


def decide(
    evidence: Iterable[Evidence], engine: str | None = None, world_size: int | None = None
) -> Diagnosis | None:
    """Return the diagnosis that best explains the evidence, or None if there is no evidence.

    The advice names the settings of `engine`. `world_size` shows which ranks logged nothing.
    """
    everything = sorted(evidence, key=lambda item: item.position)
    texts = [item.text for item in everything]
    workers = failed_workers(texts)
    harmless = {item.text for item in everything if item.sign == HARMLESS}
    harmless.update(worker.status_line for worker in workers if worker.was_ended)
    items = [i for i in everything if i.text not in harmless and i.sign.weight != "context"]
    if not items:
        return None
    chosen = _cause(items)
    kind = chosen.sign.kind
    engine = engine or chosen.engine or next((i.engine for i in items if i.engine), None)
    remedy = remedy_for(kind, chosen.text)
    if chosen.sign.weight == "aftermath" and remedy == remedy_for("error"):
        remedy = remedy._replace(at_fault="")
    if remedy == remedy_for("device_oom") and chosen.in_generation:
        remedy = GENERATION_OOM
    # A rank that reports a broken link may be at its healthy end.
    only_a_witness = kind == "collective_timeout" or remedy.at_fault == "network"
    step = re.search(_STEP, chosen.text) if kind == "nan_loss" else None
    found = Diagnosis(
        kind,
        _quote(chosen.text),
        remedy.text(engine),
        None if only_a_witness else _guilty_rank(chosen, texts, workers, world_size),
        step=int(step[1]) if step else None,
        at_fault=remedy.at_fault,
    )
    if kind != "collective_timeout":
        return found
    from meshwright.measure.blame.timeouts import blame_from_lines

    blame = blame_from_lines(texts, world_size)
    return found.with_blame(blame, engine) if blame else found


def _quote(line: str) -> str:
    """Return a line without a URL's password. A long one keeps its end, where launchers say why."""
    text = re.sub(r"://[^/@\s]+@", "://", line.strip())
    if len(text) <= MAX_QUOTE_CHARS:
        return text
    if re.search(r"exits with return code|died with <Signals|non-zero exit status", text[-80:]):
        return f"{text[: MAX_QUOTE_CHARS - 85]} ... {text[-80:]}"
    return text[:MAX_QUOTE_CHARS]


def _guilty_rank(
    cause: Evidence, texts: list[str], workers: list[FailedWorker], world_size: int | None
) -> int | None:
    """Return the rank that a line names or comes from, or else the first that torchrun lost."""
    if cause.sign == FALLOUT and "ChildFailedError" not in cause.text:
        return None
    rank = rank_in_line(cause.text, texts, workers)
    is_listed = any(worker.status_line == cause.text for worker in workers)
    if rank is not None or is_listed or cause.sign.weight == "ending":
        return rank
    return first_rank_lost(cause.text, texts, workers, world_size)


def _cause(items: list[Evidence]) -> Evidence:
    """Choose by weight before order, since buffered ranks and merged streams print out of turn."""

    def first(*weights: str) -> Evidence | None:
        return next((item for item in items if item.sign.weight in weights), None)

    cause, ending = first("cause"), first("ending")
    if ending is not None and ending.sign.kind == "error":
        # A plain cancel is how srun stops the other tasks after one has failed.
        told = (i for i in items if i.sign.weight == "ending" and i.sign.kind != "error")
        ending = next(told, None)
    if cause is not None and (ending is None or cause.position < ending.position):
        faulty = (i for i in items if i.sign.weight == "cause" and i.sign.kind == "hardware")
        return next(faulty, cause)
    before = [item for item in items if ending is None or item.position < ending.position]
    errors = [item for item in before if item.sign.weight in ("exception", "symptom")]
    own = _own_error(errors, before)
    # A job whose rank has died may hang until its time is up.
    fatal = own and (own.sign == EXCEPTION or own.sign.weight == "symptom" or _died(before))
    if own is not None and (ending is None or fatal):
        return own
    specific = (item for item in items if item.sign.kind != "error")
    return ending or first("ending") or next(specific, None) or _clearest_aftermath(items)


def _own_error(errors: list[Evidence], everything: list[Evidence]) -> Evidence | None:
    """Return the first of the job's errors, unless it only follows from another."""
    if not errors:
        return None
    own = errors[0]
    clear = [item for item in errors if not re.search(VAGUE_PATTERN, item.text)]
    if clear and own is not clear[0]:
        told_more = clear[0].sign.weight == "symptom" or "ACL" not in own.text
        own = clear[0] if told_more else own
    if not clear and own.sign == EXCEPTION and re.search(r"NCCL [Ee]rror|nccl\w+Error", own.text):
        # NCCL's last error, which follows, may say that it only lost a peer.
        return next((item for item in everything if "closed by remote peer" in item.text), own)
    if own.sign.weight != "symptom":
        return own
    for item in everything:
        if item.position < own.position and re.search(_SUDDEN_DEATH, item.text):
            return item
    if own.sign.kind == "hardware":
        raised = (i for i in clear if i.sign == EXCEPTION and "nccl" not in i.text.lower())
        own = next(raised, own)
    if own.sign.weight != "symptom":
        return own
    links = [item for item in errors if item.sign.kind == "hardware"]
    ports = [item for item in links if remedy_for("hardware", item.text).at_fault == "node"]
    return next(iter(ports or links), own)


def _clearest_aftermath(items: list[Evidence]) -> Evidence:
    """Choose among lines that only say that something died: best is one that says how."""
    how = (i for i in items if re.search(f"{_SUDDEN_DEATH}|node has died|marked dead", i.text))
    killed = (i for i in items if remedy_for_line(i.text) is KILLED)
    known = (i for i in items if i.sign != FALLOUT and remedy_for_line(i.text) not in (None, ENDED))
    return next(chain(how, killed, known), items[0])


def _died(items: list[Evidence]) -> bool:
    """Whether an exception ended a process, and was not just logged on the way."""
    return any(item.sign.weight in ("symptom", "aftermath") for item in items)

"""What a plan or an estimate takes the lengths of prompts and responses to be."""

from collections.abc import Iterable

from meshwright.spec.flow import Call
from meshwright.spec.lengths import SIGMA, Lengths


def length_lines(calls: Iterable[Call]) -> list[str]:
    """Return a line each on the responses and the prompts, for a flow that generates."""
    call = next((call for call in calls if call.kind == "generate" or call.assumes_lengths), None)
    if call is None:
        return []
    responses = _described(call.response_lengths, call.assumes_responses, call.response_quantiles)
    prompts = _described(call.prompt_lengths, call.assumes_prompts, call.prompt_quantiles)
    lines = [f"Responses: {responses}.", f"Prompts: {prompts}."]
    if call.assumes_responses:
        lines.append(
            "Lengths decide the time and the memory, so give yours: --mean-response-len, "
            "--mean-prompt-len, or --lengths-from LOG."
        )
    return lines


def _described(lengths: Lengths, is_assumed: bool, quantiles: str) -> str:
    if lengths.all_equal:
        return f"all of {lengths.mean:,.0f} tokens"
    mean, law = "a mean", f"assumed log-normal (sigma {SIGMA})"
    if is_assumed:
        mean, law = "an assumed mean", f"log-normal (sigma {SIGMA})"
    elif quantiles:
        law = "from the quantiles"
    return (
        f"{mean} of {lengths.mean:,.0f} tokens, {law}: median {lengths.quantile(0.5):,.0f}, "
        f"p99 {lengths.quantile(0.99):,.0f}, {lengths.share_at_cap:.0%} at the cap"
    )

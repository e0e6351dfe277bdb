"""What a plan or an estimate takes the lengths of prompts and responses to be."""

from collections.abc import Iterable

from meshwright.spec.flow import Call
from meshwright.spec.lengths import SIGMA, Lengths


def length_lines(calls: Iterable[Call]) -> list[str]:
    """Return a line each on the responses and the prompts, for a flow that generates."""
    call = next((call for call in calls if call.kind == "generate"), None)
    if call is None:
        return []
    responses = _described(call.response_lengths, call.mean_response_len, call.response_quantiles)
    prompts = _described(call.prompt_lengths, call.mean_prompt_len, call.prompt_quantiles)
    if not (call.mean_response_len or call.response_quantiles):
        responses += "; give --mean-response-len, --response-quantiles or --lengths-from LOG"
    return [f"Responses: {responses}.", f"Prompts: {prompts}."]


def _described(lengths: Lengths, stated_mean: int, quantiles: str) -> str:
    if not (stated_mean or quantiles):
        return f"all assumed to have the full {lengths.cap:,} tokens, the worst case"
    if lengths.all_equal:
        return f"all of {lengths.mean:,.0f} tokens"
    law = "from the quantiles" if quantiles else f"assumed log-normal (sigma {SIGMA})"
    return (
        f"a mean of {lengths.mean:,.0f} tokens, {law}: median {lengths.quantile(0.5):,.0f}, "
        f"p99 {lengths.quantile(0.99):,.0f}, {lengths.share_at_cap:.0%} at the cap"
    )

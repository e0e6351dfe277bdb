"""The words for the parts of an estimate's time and memory."""

_NAMES = {"kv_cache": "KV cache", "logits": "logits and loss", "matmul": "matrix products"}
_NAMES |= {"scoring_pass": "old log-probs", "imbalance": "waiting for uneven ranks"}
_NAMES |= {"stragglers": "waiting for the last rank"}
_NAMES |= {"beyond_memory_share": "no room for one sequence in the memory share"}


def part_name(part: str) -> str:
    return _NAMES.get(part, part.replace("_", " "))

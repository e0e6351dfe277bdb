"""The words for the parts of an estimate's time and memory."""

_NAMES = {"kv_cache": "KV cache", "logits": "logits and loss", "matmul": "matrix products"}
_NAMES |= {"scoring_pass": "old log-probs", "imbalance": "waiting for uneven ranks"}


def part_name(part: str) -> str:
    return _NAMES.get(part, part.replace("_", " "))

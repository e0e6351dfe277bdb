"""The model that Megatron's flags describe."""

import ast
from dataclasses import replace
from typing import Any

from meshwright.base.errors import InputError
from meshwright.engines.importers.model_names import guess_model
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.listed_models import names_of_size
from meshwright.spec.model import Model
from meshwright.spec.shapes import MOST_LAYERS, model_from_shape

_FLAG = "--model MODEL"
_NAMING = ("hf-checkpoint", "tokenizer-model", "tokenizer-name-or-path", "load", "ref-load")
_VOCAB = ("padded-vocab-size", "pad-vocab-size-to", "vocab-size")
_KV_HEADS = (
    "num-key-value-heads",
    "num-kv-heads",
    "num-attention-heads-kv",
    "num-kv-attention-heads",
    "multi-query-group-num",
)
_GPT2_VOCAB = 50257
_TOKENIZERS = {
    "gpt2": _GPT2_VOCAB,
    "bertwordpiece": 30522,
    "llama2": 32000,
    "llama3": 128256,
    "sentencepiece": 32000,
    "mistral": 32000,
    "tiktoken": 131072,
    "qwen": 151936,
    "deepseekv2": 102400,
    "deepseekv3": 129280,
}
_OTHER_LAYERS = (
    *("hybrid-override-pattern", "hybrid-layer-pattern", "hybrid-attention-ratio"),
    *("experimental-attention-variant", "linear-attention-type", "is-hybrid-model"),
)
_LATENT = {
    "mla_kv_rank": ("kv-lora-rank", 32),
    "mla_q_rank": ("q-lora-rank", 0),
    "mla_nope_dim": ("qk-head-dim", 128),
    "mla_rope_dim": ("qk-pos-emb-head-dim", 64),
    "mla_v_dim": ("v-head-dim", 128),
}
SHAPE_SETTINGS = (
    "num-layers",
    "hidden-size",
    "num-attention-heads",
    "ffn-hidden-size",
    "num-experts",
)


def model_from_flags(sheet: SettingSheet) -> Model | None:
    """Return the model of Megatron's shape flags, or None if the settings have none."""
    _rename(sheet)
    if not ("hidden-size" in sheet and "num-attention-heads" in sheet):
        return None
    shape = _dense_shape(sheet)
    shape |= _experts(sheet, shape)
    if sheet.need("multi-latent-attention", _FLAG) or sheet.get("qk-rope-head-dim"):
        shape |= {ours: sheet.count(name, _FLAG, usual) for ours, (name, usual) in _LATENT.items()}
        shape |= {"kv_heads": shape["heads"], "head_dim": shape["mla_v_dim"]}
    twin = _listed_twin(sheet, shape)
    if twin and twin.pattern:  # The flags describe only the layers that it shares with others.
        stated = {"ffn": "ffn-hidden-size", "kv_heads": "num-query-groups"}
        sheet.reported |= {key: shape[key] for key, name in stated.items() if name in sheet}
        return replace(twin, quantisation=None)
    for name in _OTHER_LAYERS:
        if sheet.get(name):
            message = f"{sheet.written(name)} gives the model layers that flags do not describe"
            raise sheet.error(
                name, message, f"Give {_FLAG}, such as the folder of its config.json."
            )
    if sheet.get("spec") and not twin:
        sheet.ignore("spec", "may change the layers, which are taken to be the usual ones.")
    shape |= _family(sheet, shape) | {"vocab": _vocab(sheet, twin)}
    try:
        model = model_from_shape(shape)
    except InputError as error:
        raise sheet.error("hidden-size", error.message, error.remedy) from None
    return replace(model, name=twin.name) if twin else model


def _rename(sheet: SettingSheet) -> None:
    sheet.rename("num-layers", "encoder-num-layers")
    sheet.rename("moe-router-topk", "topk", "moe-topk")
    sheet.rename("moe-ffn-hidden-size", "moe-intermediate-size")
    sheet.rename("moe-shared-expert-intermediate-size", "shared-moe-ffn-hidden-size")
    sheet.rename("qk-head-dim", "qk-nope-head-dim")
    sheet.rename("qk-pos-emb-head-dim", "qk-rope-head-dim")
    sheet.derive("disable-bias-linear", lambda has_bias: not has_bias, "add-bias-linear")
    sheet.rename("ffn-hidden-size", "intermediate-size")
    sheet.rename("untie-embeddings-and-output-weights", "no-tie-embed-logits")
    sheet.derive("normalization", lambda on: "rmsnorm" if on else None, "use-rms-norm")
    _rename_kv_heads(sheet)
    # Megatron-DeepSpeed takes a list, in which 1 is a dense model.
    sheet.derive("num-experts", lambda n: max(n) if isinstance(n, list) else n, "num-experts")
    if sheet.get("num-experts") == 1:
        sheet.put("num-experts", 0, "num-experts")


def _rename_kv_heads(sheet: SettingSheet) -> None:
    """Restate the flags with which forks brought in multi-query and grouped-query attention."""
    count = sheet.first(*_KV_HEADS)
    kind = sheet.first("attention-head-type", "multi-query-attention")
    if count in sheet:
        sheet.derive("num-query-groups", lambda heads: heads, count)
    elif sheet.need(kind, _FLAG) in ("multiquery", True):
        sheet.put("num-query-groups", 1, kind)
    else:
        return
    sheet.put("group-query-attention", True)


def _dense_shape(sheet: SettingSheet) -> dict[str, Any]:
    hidden, heads = sheet.count("hidden-size", _FLAG), sheet.count("num-attention-heads", _FLAG)
    swiglu = sheet.need("swiglu", _FLAG)
    usual_ffn = int(8 * hidden / 3 / 64) * 64 if swiglu else 4 * hidden
    grouped = sheet.need("group-query-attention", _FLAG)
    if "num-query-groups" in sheet and not grouped and not sheet.entry.printed:
        sheet.ignore("num-query-groups", "has no effect without --group-query-attention.")
        sheet.drop("num-query-groups")
    other_gates = ("quick-geglu", "geglu", "glu-activation", "gated-linear-unit")
    return {
        "layers": sheet.count("num-layers", _FLAG),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": sheet.count("num-query-groups", _FLAG, 1) if grouped else heads,
        "head_dim": sheet.count("kv-channels", _FLAG) or None,
        "ffn": sheet.count("ffn-hidden-size", _FLAG, usual_ffn),
        "gated": bool(swiglu or any(map(sheet.get, other_gates))),
        "tied_embeddings": not sheet.need("untie-embeddings-and-output-weights", _FLAG),
    }


def _experts(sheet: SettingSheet, shape: dict[str, Any]) -> dict[str, Any]:
    if not (experts := sheet.count("num-experts", _FLAG)):
        return {}
    deepspeed = "deepspeed" in sheet
    width = sheet.count("moe-ffn-hidden-size", _FLAG, shape["ffn"]) or shape["ffn"]
    shared = sheet.count("moe-shared-expert-intermediate-size", _FLAG) / max(width, 1)
    shared = sheet.count(sheet.first("num-shared-experts", "n-shared-experts"), _FLAG) or shared
    name = sheet.first("moe-layer-freq", "expert-interval")
    pattern = sheet.need(name, _FLAG, 2 if deepspeed else 1)
    try:
        dense = _dense_layers(pattern, shape["layers"])
    except (ValueError, SyntaxError, TypeError, ArithmeticError, RecursionError):
        raise sheet.error(name, f"{sheet.written(name)} is no pattern of 0 and 1") from None
    return {
        "experts": experts,
        "top_k": sheet.count("moe-router-topk", _FLAG, 1 if deepspeed else 2),
        "expert_ffn": width,
        "shared_experts": max(round(shared), 1) if shared else 0,
        "dense_layers": max(sheet.count("first-k-dense-replace", _FLAG, dense), 0),
    }


def _dense_layers(pattern: Any, layers: int) -> int:
    """Return the layers without experts, given their period or a list such as `[0]*3+[1]*58`."""
    if not isinstance(pattern, int):
        pattern = _list_value(ast.parse(str(pattern), mode="eval").body)
    if isinstance(pattern, int):
        return layers - len(range(0, layers, max(pattern, 1)))
    return list(pattern).count(0)


def _list_value(node: ast.expr) -> Any:
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left, right = _list_value(node.left), _list_value(node.right)
    sizes = [len(side) if isinstance(side, list) else abs(side) for side in (left, right)]
    if isinstance(node.op, ast.Add):
        return left + right
    if isinstance(node.op, ast.Mult) and sizes[0] * sizes[1] <= MOST_LAYERS:
        return left * right
    raise ValueError(node)


def _family(sheet: SettingSheet, shape: dict[str, Any]) -> dict[str, Any]:
    """Return the family whose norms and biases are nearest to the flags'."""
    qk_norm, qkv_bias = sheet.get("qk-layernorm"), sheet.get("add-qkv-bias")
    if shape.get("mla_kv_rank"):
        return {"family": "deepseek_v3"}
    if shape.get("experts"):
        usual = "qwen3_moe" if qk_norm else "qwen2_moe" if qkv_bias else "mixtral"
        return {"family": "gpt_oss" if sheet.get("quick-geglu") else usual}
    if sheet.get("disable-bias-linear") or str(sheet.get("normalization")).lower() == "rmsnorm":
        return {"family": "qwen3" if qk_norm else "qwen2" if qkv_bias else "llama"}
    kind = str(sheet.get("position-embedding-type", "absolute"))
    if "absolute" in kind and not sheet.get("use-rotary-position-embeddings"):
        return {"family": "gpt2", "positions": sheet.get("max-position-embeddings")}
    return {"family": "gpt_neox"}


def _named_models(sheet: SettingSheet) -> list[str]:
    return [guess for name in _NAMING if (guess := guess_model(sheet.text(name)))]


def _listed_twin(sheet: SettingSheet, shape: dict[str, Any]) -> Model | None:
    """Return the catalogue's model of this shape, preferring one that a path is named after."""
    vocab = sheet.get(sheet.first(*_VOCAB))
    for name in (*_named_models(sheet), *names_of_size(shape["layers"], shape["hidden"])):
        model = resolve_model(name)
        keys = ["layers", "hidden", "heads", "experts"]
        keys += [] if model.pattern else ["kv_heads", "expert_ffn" if model.experts else "ffn"]
        same_vocab = not isinstance(vocab, int) or abs(vocab - model.vocab) <= 2048
        if same_vocab and all(getattr(model, key) == shape.get(key, 0) for key in keys):
            return model
    return None


def _vocab(sheet: SettingSheet, twin: Model | None) -> int:
    """Return the rows of the embedding. Without a flag, they follow from the tokenizer."""
    name = sheet.first(*_VOCAB)
    if name in sheet:
        return sheet.count(name, _FLAG)
    kind = sheet.text("tokenizer-type").lower()
    by_kind = next((size for word, size in _TOKENIZERS.items() if word in kind), 0)
    named = next(iter(_named_models(sheet)), "")
    if named and "tokenizer-model" in sheet.sources:
        vocab, why = resolve_model(named).vocab, f"that of {named}"
    elif by_kind or not twin:
        vocab, why = by_kind or _GPT2_VOCAB, "usual for its tokenizer" if by_kind else "GPT-2's"
    else:
        vocab, why = twin.vocab, f"that of {twin.name}"
    sheet.assumed["vocab"] = (
        f"No flag gives the vocabulary, so it is taken as {vocab:,} tokens, {why}. If it differs, "
        "add --vocab-size to the job."
    )
    multiple = sheet.get("make-vocab-size-divisible-by", 128)
    return -(-vocab // multiple) * multiple if isinstance(multiple, int) and multiple > 0 else vocab

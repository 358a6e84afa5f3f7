"""What each family and each specialised kernel is meant to decline. Loads without torch.

A GPU test passes over a problem only for one of these reasons, so a kernel that is narrowed by
accident fails. tests/plugin/test_refusals.py checks that the dispatcher takes none of them.
"""

from cubins.config import constant

_LAZY, _PAGED, _TMA_BIAS, _NO_BIAS, _EXACT_SUM = (
    constant("gen", name)
    for name in ("kLazyRescale", "kPaged", "kBiasTiles", "kNoBias", "kExactSum")
)
_PROB_SCALE, _PADDING_ONLY = (
    constant("bert", name) for name in ("kFixedProbScale", "kPaddingOnly")
)
_OFFSETS_ONLY = constant("bert", "kOffsetsOnly")
_SHARED_BIAS = constant("bert", "kSharedBias")
_KV_SPLITS = constant("gen", "kKvSplits")
_DEVICE_SCALES = constant("gen", "kDeviceScales")


def columns_of(variant):
    """The widest V that it takes."""
    in_parts = variant.head_size == 512
    return variant.head_size if in_parts else variant.v_head_size


def needs_a_copy(variant):
    """It runs only after widening, and test_widening.py forces it."""
    is_int8 = (variant.dtype, variant.kv_dtype) == ("int8", "float16")
    return variant.family == "gen" and (is_int8 or bool(variant.options & _DEVICE_SCALES))


def splits_keys(variant):
    return variant.family == "gen" and bool(variant.options & _KV_SPLITS)


def needs_offsets(variant):
    return variant.family == "bert" and bool(variant.options & _OFFSETS_ONLY)


def shares_bias(variant):
    return variant.family == "bert" and bool(variant.options & _SHARED_BIAS)


def expected_refusal(family, form, spec, shapes, bias_dtype, variant=None):
    """Why the family, or this kernel of it, declines a node; None if it must take it."""
    reasons = _of_family(family, form, spec)
    if variant:
        reasons |= {
            "score modification": _modifies_scores(spec) and not variant.scored,
            "a wider head": spec.head_size > variant.head_size,
            "no offsets": needs_offsets(variant) and "q_offsets" not in spec.inputs,
        }
        if family == "gen":
            reasons |= _of_gen_kernel(variant, form, spec, shapes, bias_dtype)
        if family == "bert":
            reasons |= _of_bert_kernel(variant, form, spec)
        if shares_bias(variant):
            reasons |= _of_shared_bias_kernel(variant, spec, shapes)
    return next((reason for reason, applies in reasons.items() if applies), None)


def _modifies_scores(spec):
    scale = spec.scale * spec.q_scale * spec.k_scale
    return bool({"bias", "alibi_slopes"} & set(spec.inputs)) or spec.softcap > 0 or scale <= 1e-30


def _of_family(family, form, spec):
    if family == "decode":
        return {}
    widest = max(spec.head_size, spec.v_head_size)
    reasons = {"a tree mask": "tree_mask" in spec.inputs, "heads wider than 512": widest > 512}
    if widest > 256:
        reasons |= {
            "quantised heads wider than 256": form.is_scaled,
            "score modification above 256": family == "gen" and _modifies_scores(spec),
            "lse above 256": family == "gen"
            and spec.output_lse
            and "page_table" not in spec.inputs,
        }
    if family == "gen" and form.kv == "int8":
        reasons |= {
            "INT8 heads wider than 128": widest > 128,
            "INT8 with prob_scale": spec.prob_scale > 0,
            "INT8 with score modification": _modifies_scores(spec),
            "INT8 with lse": spec.output_lse,
        }
    return reasons


def _of_gen_kernel(variant, form, spec, shapes, bias_dtype):
    paged, reads_pages = "page_table" in spec.inputs, variant.options & _PAGED
    _, _, rows, keys = shapes.get("bias", (1, 1, 1, 1))
    tma_can_load = bias_dtype != "float32" and rows > 1 and keys > 0 and keys % 8 == 0
    small_blocks = form.has_blocks and spec.k_block < variant.keys
    longest = max(max(shape) for name, shape in shapes.items() if name in ("k", "kv", "qkv"))
    return {
        "a wider V": spec.v_head_size > columns_of(variant),
        "no keys to split": splits_keys(variant)
        and (longest <= max(512, 7 * variant.keys) or "q_offsets" in spec.inputs),
        "lse with lazy rescaling": spec.output_lse
        and variant.options & (_LAZY | _EXACT_SUM) == _LAZY,
        "no copy to read": needs_a_copy(variant),
        "a bias": "bias" in spec.inputs and variant.options & _NO_BIAS,
        "pages": paged and not reads_pages,
        "a 16-bit cache without pages": reads_pages and not paged and not form.is_scaled,
        "a problem without a bias for TMA": variant.options & _TMA_BIAS and not tma_can_load,
        "blocks of K within a KV tile": small_blocks and not variant.scored,
    }


def _of_bert_kernel(variant, form, spec):
    rounds = variant.options & _PROB_SCALE
    windowed = spec.causal or max(spec.window_left, spec.window_right) >= 0 or spec.chunk_size
    masked = windowed or {"mask_bits", "q_offsets", "sinks"} & set(spec.inputs)
    return {
        "a wider V": spec.v_head_size > variant.v_head_size,
        "lse": spec.output_lse and not (variant.scored or rounds),
        "pages": "page_table" in spec.inputs and not variant.scored,
        "prob_scale": form.kv == "int8" and spec.prob_scale > 0 and not rounds,
        "more than padding": masked and variant.options & _PADDING_ONLY,
    }


def _of_shared_bias_kernel(variant, spec, shapes):
    def tokens(*names):
        name = next(name for name in names if name in shapes)
        return shapes[name][spec.layout_of(name[0]).groups.index("s")]

    others = {"kv_lengths", "key_mask", "alibi_slopes", "page_table"} & set(spec.inputs)
    return {
        "no bias for the whole batch": "bias" not in shapes or shapes["bias"][0] > 1,
        "more than a bias": others or spec.softcap > 0 or spec.output_lse,
        "more than one tile": tokens("q", "qkv") > variant.rows
        or not 0 < tokens("k", "kv", "qkv") <= variant.keys,
    }

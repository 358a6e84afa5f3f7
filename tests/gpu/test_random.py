"""Seeded random problems: `--random-problems N --random-seed S`."""

import random

from .problems import Problem, arrange, mixed, ragged

PATTERNS = ["holes", "left", "right", "sparse", "tiles"]


def random_problem(seed, form, decoding):
    """Tree masks and the widest heads are for `decoding`."""
    draw, size_step = random.Random(seed), form.size_step

    def chance(probability):
        return draw.random() < probability

    def length():
        edge = draw.choice([16, 64, 128, 192, 256, 384]) + draw.randint(-1, 1)
        return draw.choice([edge, draw.randint(1, 40), draw.randint(1, 600)])

    def size():
        return draw.choice([max(32, size_step), 64, 128, draw.randrange(size_step, 257, size_step)])

    def axes(letters):
        return "".join(letter for letter in letters if chance(0.6))

    batch, kv_heads = draw.randint(1, 4), draw.randint(1, 3)
    options = {
        "seed": seed,
        "heads": kv_heads * draw.choice([1, 1, 2, 3]),
        "kv_heads": kv_heads,
        "size": size(),
        "v_size": size() if chance(0.2) else None,
        "scale": draw.uniform(-0.3, 0.3) if chance(0.2) else None,
        "causal": chance(0.4),
        "alignment": draw.choice(["bottom_right", "top_left"]),
        "window_left": length() if chance(0.2) else -1,
        "window_right": length() if chance(0.1) else -1,
        "chunk_size": length() if chance(0.1) else 0,
        "softcap": draw.choice([2.0, 30.0]) if chance(0.15) else 0.0,
        "alibi": chance(0.15),
        "sinks": chance(0.15),
        "output_lse": chance(0.3),
        "prob_scale": draw.choice([0.0, 1 / 127, 1 / 1000]),
    }
    if form.is_scaled:
        options |= {
            "scales": (*(10 ** draw.uniform(-3, 1) for _ in "qk"), draw.uniform(0.5, 4)),
            "device_scales": " ".join(n for n in ("q", "k", "v", "out", "both") if chance(0.3)),
            "out_type": draw.choice(["", "", "float16", "bfloat16", "e4m3", "e2m1"]),
            "blocks": tuple(2 ** draw.randint(0, 7) for _ in "qkv") if chance(0.5) else (1, 128, 1),
        }
    generates = form.q != "int8" and not form.has_blocks
    page_size = draw.choice([8, 16, 24, 64, 128]) if generates and chance(0.25) else 0
    if generates and chance(0.15):
        whole = draw.choice([576, 2 * size()]) if decoding else size()
        part = draw.randrange(size_step, min(whole, 512) + 1, size_step)
        options |= {"latent": True, "size": whole, "v_size": draw.choice([part, min(whole, 512)])}
    # V inside K has no tensor to be packed into.
    packed = not options.get("latent")

    if page_size and chance(0.25):
        counts = [draw.choice([0, 1, 1, length()]) for _ in range(batch)]
        totals = [count + length() for count in counts]
        layout = draw.choice(["bshd", "bhsd"])
        return mixed(counts, totals, page_size, layout, after=draw.randint(1, 9), **options)
    if not page_size and not form.has_blocks and chance(0.2):
        lengths = [[length() * chance(0.8) for _ in range(batch)] for _ in range(2)]
        layout = draw.choice(["shd", "hsd", "s(hd)", *["shd s(phd)"] * packed])
        lengths = lengths[: draw.randint(1, 2)]
        step = draw.choice([1, 8, 64])
        options |= {
            "key_mask": draw.choice(PATTERNS) if chance(0.4) else None,
            "bias": axes("bhst") if chance(0.5) else None,
            "bias_f32": chance(0.5),
            "padded": tuple(max(own) + -max(own) % step for own in (lengths[0], lengths[-1])),
        }
        return ragged(*lengths, after=length(), layouts=layout, **options)

    queries = draw.randint(1, 8) if decoding and chance(0.5) else length()
    keys = length() if queries <= 8 or chance(0.5) else queries
    keys += -keys % (page_size or 1)
    separate = ["bshd", "bhsd", "sbhd", "bs(hd)", "(bh)sd"]
    layouts = ["bshd", " ".join(draw.choices(separate, k=3)), *["bhsd bs(phd)"] * packed]
    return Problem(
        batch=batch,
        queries=queries,
        keys=keys,
        layouts=draw.choice(layouts + ["bs(phd)"] * (packed and queries == keys and not page_size)),
        out_layout=draw.choice(separate),
        kv_lengths=tuple(draw.randint(0, keys) for _ in range(batch)) if chance(0.3) else None,
        key_mask=draw.choice(PATTERNS) if chance(0.25) else None,
        mask=draw.choice(PATTERNS) if chance(0.2) else None,
        mask_axes=axes("bhs"),
        bias=axes("bhst") if chance(0.25) else None,
        bias_f32=chance(0.5),
        page_size=page_size,
        tree=axes("b") if decoding and chance(0.15) else None,
        **options,
    )


def check_on_any_kernel(route, seed):
    """Small problems would all choose the same few kernels, so one of the first six is drawn."""
    problem = route.fit(random_problem(seed, route.form, route.family == "decode"))
    tensors = route.tensors(problem)
    if plans := route.plans(*arrange(problem, tensors, route.form)):
        route.kernel = random.Random(seed).choice(plans[:6]).variant.name
    route.check(problem, tensors)


def test_random_problem(route, random_seed):
    check_on_any_kernel(route, random_seed)


def test_random_int8_problem(int8_route, random_seed):
    check_on_any_kernel(int8_route, random_seed)


def test_random_quantised_problem(quantised_route, random_seed):
    check_on_any_kernel(quantised_route, random_seed)

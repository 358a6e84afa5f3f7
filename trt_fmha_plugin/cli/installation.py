"""The commands about the installation: kernels, library, doctor and demo."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from trt_fmha_plugin.cli.doctor import examine
from trt_fmha_plugin.cli.options import Backend, BackendOption
from trt_fmha_plugin.cli.output import count, say, table
from trt_fmha_plugin.cli.reports import show_blocks
from trt_fmha_plugin.cli.verifying import show_verification
from trt_fmha_plugin.errors import CheckError, InputError
from trt_fmha_plugin.ops.forms import FORMS, form_named
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime import cuda, support
from trt_fmha_plugin.runtime.library import companion_path, library_path

_DEFAULT_SM = 90
_LARGEST = 2**31 - 1


def _size(text: str) -> Any:
    return typer.Option(min=1, max=_LARGEST, metavar="N", help=text)


def kernels(
    context: typer.Context,
    batch: Annotated[int, _size("Sequences.")] = 1,
    heads: Annotated[int, _size("Query heads.")] = 12,
    kv_heads: Annotated[int | None, _size("Key heads; by default --heads.")] = None,
    queries: Annotated[int, _size("Queries in a sequence.")] = 128,
    keys: Annotated[int | None, _size("Keys in a sequence; by default --queries.")] = None,
    head_size: Annotated[int, _size("Of Q and K.")] = 64,
    v_head_size: Annotated[int | None, _size("Of V; by default --head-size.")] = None,
    dtype: Annotated[
        str, typer.Option(metavar="TYPE", help=f"One of {', '.join(FORMS)}.")
    ] = "fp16",
    causal: Annotated[bool, typer.Option("--causal", help="With a causal mask.")] = False,
    key_mask: Annotated[bool, typer.Option("--key-mask", help="With a padding mask.")] = False,
    bias: Annotated[bool, typer.Option("--bias", help="With an additive bias.")] = False,
    sm: Annotated[
        int | None, _size("A compute capability, such as 86; by default this GPU's.")
    ] = None,
) -> None:
    """List the embedded kernels or, given any option, those that can run a problem, best first."""
    sources = map(context.get_parameter_source, context.params)
    if all(source and source.name == "DEFAULT" for source in sources):
        _list_variants()
        return
    form = form_named(dtype)
    kv_heads, keys, v_head_size = kv_heads or heads, keys or queries, v_head_size or head_size
    shapes: dict[str, tuple[int, ...]] = {
        "q": (batch, queries, heads, head_size),
        "k": (batch, keys, kv_heads, head_size),
        "v": (batch, keys, kv_heads, v_head_size),
    }
    shapes |= {"key_mask": (batch, keys)} if key_mask else {}
    shapes |= {"bias": (1, heads, queries, keys)} if bias else {}
    spec = AttentionSpec(
        inputs=tuple(shapes),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        v_head_size=v_head_size,
        scale=head_size**-0.5,
        causal=causal,
    )
    if sm is None and not cuda.gpu_available():
        sm = _DEFAULT_SM
        say(f"No GPU was found, so this is for SM {sm}; --sm names another.")
    spec, stored = form.convert(spec, shapes)
    plans = support.plans(spec, shapes=stored, sm=sm, **form.types)
    if not plans:
        raise InputError("no embedded kernel can run this problem: 'trt-fmha kernels' lists them")
    table(
        ("Kernel", "Family", "SM", "Blocks", "Threads", "Shared bytes", "Estimated us"),
        (
            (
                *(plan.variant.name, plan.variant.family, _target(plan.variant)),
                *(plan.blocks, plan.threads, plan.shared_bytes, f"{plan.microseconds:.1f}"),
            )
            for plan in plans
        ),
    )
    say(f"Chosen: {plans[0].variant.name}")


def _target(variant: support.Variant) -> str:
    return f"{variant.sm} (PTX)" if variant.ptx else str(variant.sm)


def _list_variants() -> None:
    images: dict[str, list[support.Variant]] = {}
    for variant in support.variants():
        images.setdefault(variant.name, []).append(variant)
    rows = []
    for name, (first, *others) in images.items():
        traits = (
            "/".join(dict.fromkeys((first.dtype, first.kv_dtype))),
            f"{first.head_size}/{first.v_head_size}",
            f"{first.rows}x{first.keys}",
        )
        targets = ", ".join(map(_target, (first, *others)))
        rows.append((name, first.family, *(traits if first.head_size else [None] * 3), targets))
    table(("Kernel", "Family", "Q/KV type", "Head size", "Tile", "SM"), rows)
    say(f"{count(len(images), 'kernel')} in {count(sum(map(len, images.values())), 'image')}.")


def library(
    companion: Annotated[
        bool, typer.Option("--companion", help="The library for programs that only dlopen plugins.")
    ] = False,
) -> None:
    """Print the path of the plugin library."""
    typer.echo(companion_path() if companion else library_path())


def doctor() -> None:
    """Say what is installed, what is missing, and what to do about it."""
    findings = examine()
    table(
        ("Part", "State", "Detail"),
        ((entry.subject, "ok" if entry.usable else "missing", entry.detail) for entry in findings),
    )
    if broken := [entry.subject for entry in findings if entry.essential and not entry.usable]:
        raise CheckError(f"the installation is incomplete: see {', '.join(broken)} above")


def demo(
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the two models in this new folder.")
    ] = None,
    backend: BackendOption = Backend.auto,
) -> None:
    """Rewrite and verify a built-in model, with the GPU and TensorRT if they are present."""
    import trt_fmha_plugin
    from trt_fmha_plugin.cli.demo import LAYERS, demo_model
    from trt_fmha_plugin.graph.onnx_io import save_model

    with tempfile.TemporaryDirectory(prefix="trt-fmha-") as scratch:
        folder = keep or Path(scratch)
        original, fused = folder / "model.onnx", folder / "fused.onnx"
        if original.exists() or fused.exists():
            raise InputError(
                f"{folder} already holds model.onnx or fused.onnx: name another folder"
            )
        folder.mkdir(parents=True, exist_ok=True)
        save_model(demo_model(), original)
        say(f"The model is a BERT-style encoder of {LAYERS} layers, with a padding mask.")
        say()
        say("$ trt-fmha rewrite model.onnx -o fused.onnx")
        show_blocks(trt_fmha_plugin.rewrite(original, fused, strict=True))
        say()
        say("$ trt-fmha verify model.onnx fused.onnx")
        result = trt_fmha_plugin.verify(original, fused, backend=backend.value)
        show_verification(result)
        result.check()
    say()
    say("For your own model, go on with: trt-fmha build fused.onnx -o model.engine")

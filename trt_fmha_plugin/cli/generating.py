"""The `generate` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trt_fmha_plugin.cli.options import Backend, BackendOption
from trt_fmha_plugin.cli.output import count, printable, say

if TYPE_CHECKING:
    from trt_fmha_plugin.generation import Generator, Request


def generate(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="The result of rewrite --cache paged, or its engine."),
    ],
    prompts: Annotated[
        list[str], typer.Argument(metavar="PROMPT...", help="The texts to continue, in one batch.")
    ],
    tokenizer: Annotated[
        str,
        typer.Option(
            metavar="NAME_OR_FOLDER",
            help="A folder with tokenizer.json, or a model's name on the Hugging Face Hub.",
        ),
    ],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most for each prompt.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy; above that, sample.")] = 0.0,
    top_p: Annotated[
        float, typer.Option(help="Sample among the likeliest tokens that reach this probability.")
    ] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop_token: Annotated[
        list[str] | None, typer.Option(help="One more token that ends a text; may be repeated.")
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on after the end-of-text token.")
    ] = False,
    pages: Annotated[
        int | None, typer.Option(min=1, help="The cache's pages. By default, for 16,384 tokens.")
    ] = None,
    max_sequences: Annotated[int, typer.Option(min=1, help="The most prompts at once.")] = 16,
    chunk_size: Annotated[int, typer.Option(min=1, help="The most tokens in a step.")] = 512,
    backend: BackendOption = Backend.auto,
) -> None:
    """Continue prompts with a paged model, and print the text as it comes."""
    from trt_fmha_plugin.generation import Generator
    from trt_fmha_plugin.runtime.backends import BACKENDS

    with Generator(
        model,
        tokenizer,
        backend=backend.value,
        pages=pages,
        max_sequences=max_sequences,
        chunk_size=chunk_size,
    ) as generator:
        stops: list[int | str] = [
            *([] if ignore_eos else generator.end_tokens),
            *(stop_token or []),
        ]
        requests = [
            generator.submit(
                prompt,
                max_new_tokens,
                temperature=temperature,
                top_p=top_p,
                seed=None if seed is None else seed + index,
                stop_tokens=stops,
            )
            for index, prompt in enumerate(prompts)
        ]
        _print_in_order(generator, prompts, requests)
    notes = list(generator.notes)
    if not (stops or ignore_eos):
        notes.append("the tokenizer's files name no end-of-text token: give --stop-token")
    if any(r.finish_reason == "length" and len(r.tokens) < max_new_tokens for r in requests):
        notes.append("a text ended at the model's last position")
    for line in (
        f"Back end: {generator.backend} ({BACKENDS[generator.backend]})",
        *(f"Note: {note}" for note in notes),
        f"{count(generator.generated, 'token')} in {generator.seconds:.2f} s: "
        f"{generator.tokens_per_second:.1f} tokens a second",
    ):
        typer.echo(printable(line), err=True)


def _print_in_order(
    generator: "Generator", prompts: Sequence[str], requests: Sequence["Request"]
) -> None:
    """All requests advance together, and the first that has not ended is shown as it grows."""
    for prompt, request in zip(prompts, requests, strict=True):
        if len(prompts) > 1:
            say(f"> {prompt}")
        shown = 0
        while True:
            typer.echo(printable(request.text[shown:], keep="\n\t"), nl=False)
            shown = len(request.text)
            if request.finish_reason:
                break
            generator.step()
        say()

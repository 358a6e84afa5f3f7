"""Continuous batching: requests join as pages and room allow, and leave when they end."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import StrPath
from trt_fmha_plugin.generation.sampling import Sampler
from trt_fmha_plugin.generation.steps import Steps, open_steps
from trt_fmha_plugin.generation.text import Tokenizer
from trt_fmha_plugin.graph.onnx_io import ModelSource
from trt_fmha_plugin.graph.signature import Input
from trt_fmha_plugin.runtime.paged import Chunk, batch_inputs


@dataclass(eq=False)
class Request:
    """A prompt, and what has been generated for it so far. `text` needs a tokenizer.

    `finish_reason` is None until it ends, and then "stop", "length" or "cancelled".
    """

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None


class Token(NamedTuple):
    """A new token of a request, and the text that it adds."""

    request: Request
    id: int
    text: str


@dataclass(eq=False)
class _Sequence:
    request: Request
    max_new_tokens: int
    stop_tokens: frozenset[int]
    sample: Sampler
    decode: Callable[[int], str]
    pages_needed: int
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def pending(self) -> list[int]:
        """The tokens that are not in the cache yet."""
        return self.request.prompt[self.cached :] or self.request.tokens[-1:]


class Generator:
    """Generates with a paged ONNX model or its engine. It is for one thread.

    A request takes the pages for its longest result when it starts, so one that runs can always
    finish. The others wait in the order of their arrival.

    Args:
        tokenizer: A folder, or a model's name on the Hugging Face Hub. Without one, prompts and
            results are token ids.
        backend: For an ONNX model "torch", "host" or "cpu"; "auto" takes the first that can run.
        pages: Those of each pool. By default they hold 16,384 tokens.
        max_sequences: The most requests that run at once.
        chunk_size: The most tokens in a step. A longer prompt takes several steps.
    """

    def __init__(
        self,
        model: ModelSource,
        tokenizer: StrPath | None = None,
        *,
        backend: str = "auto",
        pages: int | None = None,
        max_sequences: int = 16,
        chunk_size: int = 512,
    ) -> None:
        _check_counts(
            pages=1 if pages is None else pages, max_sequences=max_sequences, chunk_size=chunk_size
        )
        self._tokenizer = None if tokenizer is None else Tokenizer(tokenizer)
        # The tokenizer's end-of-text tokens, at which a request stops by default.
        self.end_tokens = self._tokenizer.end_tokens() if self._tokenizer else []
        with contextlib.ExitStack() as resources:
            self._steps = steps = open_steps(model, backend, pages, resources)
            self._logits, self._ids = _logits_name(steps), _ids_input(steps)
            self._resources = resources.pop_all()
        self.backend, self.notes = steps.backend, steps.notes
        if limits := steps.limits:
            chunk_size = min(chunk_size, limits.tokens)
            max_sequences = min(max_sequences, limits.sequences, limits.outputs)
        self._chunk_size, self._max_sequences = chunk_size, min(max_sequences, chunk_size)
        self._free_pages = list(range(steps.pages))
        self._waiting, self._running = deque[_Sequence](), list[_Sequence]()
        self.generated, self.seconds = 0, 0.0

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def tokens_per_second(self) -> float:
        """New tokens over the time of all steps, which includes prefill and capturing graphs."""
        return self.generated / self.seconds if self.seconds else 0.0

    def submit(
        self,
        prompt: str | Sequence[int],
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Iterable[int | str] | None = None,
    ) -> Request:
        """Queues a request, at any time. Raises InputError for one that can never run.

        It also ends after one of `stop_tokens` (by default `end_tokens`), or at the last position.
        """
        _check_counts(max_new_tokens=max_new_tokens)
        sampler, ids = Sampler(temperature, top_p, seed), self._encode(prompt)
        if longest := self._steps.paged.max_length:
            if len(ids) > longest:
                raise InputError(
                    f"the prompt has {len(ids)} tokens, and the model {longest} positions: "
                    "shorten it"
                )
            max_new_tokens = min(max_new_tokens, longest - len(ids) + 1)
        stops = [stop_tokens] if isinstance(stop_tokens, str | int) else stop_tokens
        stop_ids = frozenset(
            self._text().token(x) if isinstance(x, str) else x
            for x in (self.end_tokens if stops is None else stops)
        )
        decode = self._tokenizer.stream(ids) if self._tokenizer else lambda _: ""
        request, pages = Request(ids), self._pages_for(len(ids), max_new_tokens)
        self._waiting.append(_Sequence(request, max_new_tokens, stop_ids, sampler, decode, pages))
        return request

    def cancel(self, request: Request) -> None:
        """Ends a request, unless it has ended, and frees its pages."""
        for sequence in (*self._waiting, *self._running):
            if sequence.request is request:
                self._finish(sequence, "cancelled")

    def step(self) -> list[Token]:
        """Runs the model once, if there is a request, and returns the new tokens."""
        started, batch = time.perf_counter(), self._schedule()
        if not batch:
            return []
        chunks = [
            Chunk(s.cached, len(ids), s.pages[: self._steps.paged.pages_for(s.cached + len(ids))])
            for s, ids in batch.items()
        ]
        tokens = np.array([x for ids in batch.values() for x in ids], self._ids.dtype)
        results = self._steps.run({self._ids.name: tokens} | batch_inputs(chunks))
        logits = results[self._logits].astype(np.float32, copy=False)
        if not np.isfinite(logits.max(-1)).all():
            raise InputError(
                "the model's logits are NaN or infinite: if its values pass FP16's range, rewrite "
                "it with --precision bf16; 'trt-fmha verify' says more"
            )
        new = []
        for (sequence, ids), row in zip(batch.items(), logits, strict=True):
            sequence.cached += len(ids)
            if sequence.cached >= len(sequence.request.prompt):
                new.append(self._append(sequence, sequence.sample(row)))
        self.generated += len(new)
        self.seconds += time.perf_counter() - started
        return new

    def stream(self) -> Iterator[Token]:
        """Steps until every request has ended. Requests may be submitted or cancelled meanwhile."""
        while self._waiting or self._running:
            yield from self.step()

    def generate(
        self, prompts: Iterable[str | Sequence[int]], *arguments: Any, **options: Any
    ) -> list[Request]:
        """Submits the prompts, with the other arguments of `submit`, and runs them to their end."""
        requests: list[Request] = []
        try:
            for prompt in [prompts] if isinstance(prompts, str) else prompts:
                requests.append(self.submit(prompt, *arguments, **options))
            while any(request.finish_reason is None for request in requests):
                self.step()
        finally:
            for request in requests:
                self.cancel(request)
        return requests

    def _schedule(self) -> dict[_Sequence, list[int]]:
        """The next step's tokens. Only the newest sequence can be in its prefill, so all fit."""
        batch, room = dict[_Sequence, list[int]](), self._chunk_size
        while room and (len(batch) < len(self._running) or self._admit()):
            sequence = self._running[len(batch)]
            batch[sequence] = sequence.pending[:room]
            room -= len(batch[sequence])
        return batch

    def _admit(self) -> bool:
        """Starts the first request that waits, if it can run."""
        has_room = self._waiting and len(self._running) < self._max_sequences
        if not has_room or self._waiting[0].pages_needed > len(self._free_pages):
            return False
        sequence = self._waiting.popleft()
        sequence.pages = [self._free_pages.pop() for _ in range(sequence.pages_needed)]
        self._running.append(sequence)
        return True

    def _append(self, sequence: _Sequence, token: int) -> Token:
        request, stops = sequence.request, token in sequence.stop_tokens
        text = "" if stops else sequence.decode(token)
        request.tokens.append(token)
        request.text += text
        if stops or len(request.tokens) == sequence.max_new_tokens:
            self._finish(sequence, "stop" if stops else "length")
        return Token(request, token, text)

    def _finish(self, sequence: _Sequence, reason: str) -> None:
        (self._running if sequence.pages else self._waiting).remove(sequence)
        self._free_pages += sequence.pages
        sequence.request.finish_reason = reason

    def _pages_for(self, prompt: int, new: int) -> int:
        """The last new token is never cached."""
        steps = self._steps
        needed = steps.paged.pages_for(prompt + new - 1)
        need = (
            f"a prompt of {prompt} tokens and {new} new ones need {needed} pages of "
            f"{steps.paged.page_size} tokens"
        )
        if steps.limits and needed > steps.limits.width:
            raise InputError(
                f"{need}, and the engine's page table has {steps.limits.width}: ask for fewer "
                "tokens, or build it with a wider page_table in --max-shapes"
            )
        if needed > steps.pages:
            raise InputError(
                f"{need}, and there are {steps.pages}: ask for more pages or for fewer tokens"
            )
        return needed

    def _encode(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._text().encode(prompt)
        try:
            ids = list(map(operator.index, prompt))
        except TypeError as error:
            raise InputError("a prompt is not a text or a list of token ids: give one") from error
        if not ids:
            raise InputError("a prompt has no token: give at least one")
        vocabulary = self._steps.widths[self._logits] or math.inf
        for token in ids:
            if not 0 <= token < vocabulary:
                raise InputError(
                    f"the token {token} is outside the model's vocabulary: use its own tokenizer"
                )
        return ids

    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError("text needs a tokenizer: give the generator one, or give token ids")
        return self._tokenizer


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not (isinstance(count, numbers.Integral) and count >= 1):
            raise InputError(f"{name} is {count!r}: give an integer from 1")


def _logits_name(steps: Steps) -> str:
    names = [name for name in steps.widths if name not in steps.paged.pools.values()]
    found = [x for x in names if "logits" in x] or [x for x in names if "hidden" not in x]
    if len(found) != 1:
        raise InputError(
            f"the model gives {', '.join(names)}: to generate, export it with its language-model "
            "head, and name that output 'logits'"
        )
    return found[0]


def _ids_input(steps: Steps) -> Input:
    first, *others = inputs = steps.paged.token_inputs
    if others or first.dtype.kind not in "iu":
        raise InputError(
            f"the model takes {', '.join(entry.name for entry in inputs)}: to generate, export it "
            "with input_ids alone"
        )
    return first

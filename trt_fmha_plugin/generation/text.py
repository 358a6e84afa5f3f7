"""Between text and tokens, through the `tokenizers` package."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.files import StrPath

_FILE = "tokenizer.json"
_MISSING = "text needs the tokenizers package before 1.0: run pip install 'tokenizers<1'"


class Tokenizer:
    """That of a folder, of a tokenizer.json, or of a model's name on the Hugging Face Hub."""

    def __init__(self, source: StrPath) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise UnavailableError(_MISSING) from error
        if not tokenizers.__version__.startswith("0."):
            raise UnavailableError(_MISSING)
        self._source, self._decoders = source, tokenizers.decoders
        path = source if Path(source).is_file() else self._find(_FILE)
        if path is None:
            raise InputError(
                f"found no {_FILE} in {source}, as a folder or on the Hugging Face Hub: give the "
                "folder that the tokenizer's save_pretrained wrote, or the model's name"
            )
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(Path(path).read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is no tokenizer ({error}): give a {_FILE}") from error
        # The file keeps the settings of its last use, which would cut or pad a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not Unicode ({error}): give it as UTF-8") from error
        return list(self._tokenizer.encode(text).ids)

    def token(self, text: str) -> int:
        found = self._tokenizer.token_to_id(text)
        if (
            found is None
            and len(ids := self._tokenizer.encode(text, add_special_tokens=False).ids) == 1
        ):
            found = ids[0]
        if found is None:
            raise InputError(f"{text!r} is not one token of {self._source}: name a single token")
        return int(found)

    def end_tokens(self) -> list[int]:
        """The end-of-text tokens that the first of the files beside the tokenizer names."""
        for name in ("generation_config.json", "config.json"):
            if (ids := self._setting(name, "eos_token_id")) is not None:
                return ids if isinstance(ids, list) else [ids]
        end = self._setting("tokenizer_config.json", "eos_token")
        return [self.token(end["content"] if isinstance(end, dict) else end)] if end else []

    def stream(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """A function from each next token to its text. A character waits for its last byte."""
        stream = self._decoders.DecodeStream(list(prompt), skip_special_tokens=True)

        def decode(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(self._tokenizer, token) or ""
            except Exception:  # It raises no narrower type.
                # A broken character spoils the bytes before it, which were given out already.
                stream = self._decoders.DecodeStream(skip_special_tokens=True)
                return "\N{REPLACEMENT CHARACTER}" + (stream.step(self._tokenizer, token) or "")

        return decode

    def _setting(self, name: str, key: str) -> Any:
        if (path := self._find(name)) is None:
            return None
        try:
            return json.loads(path.read_bytes()).get(key)
        except (AttributeError, ValueError) as error:
            raise InputError(f"{path} is no JSON object ({error}): mend or remove it") from error

    def _find(self, name: str) -> Path | None:
        source = Path(self._source)
        if source.exists():
            path = source / name if source.is_dir() else source.with_name(name)
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(str(self._source), name))
        except EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"the tokenizer {source} is no folder, and the Hugging Face Hub does not give it "
                f"({reason}): give the folder that holds {_FILE}"
            ) from error

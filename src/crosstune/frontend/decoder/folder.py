"""What the files beside a language model say: its tokenizer, its template and its limits."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from crosstune.errors import ModelError

SETTINGS, GENAI, TOKENIZER = "config.json", "genai_config.json", "tokenizer.json"
_TEMPLATE, _TOKENIZER_SETTINGS = "chat_template.jinja", "tokenizer_config.json"
_GENERATION = "generation_config.json"
FILES = SETTINGS, GENAI, TOKENIZER, _TEMPLATE, _TOKENIZER_SETTINGS, _GENERATION


def is_causal(settings: dict[str, Any]) -> bool:
    names = settings.get("architectures")
    first = str(names[0]) if isinstance(names, list) and names else ""
    return first.endswith(("ForCausalLM", "LMHeadModel"))


class Folder:
    """Any of its files may be missing. One beside the model's own file comes first."""

    def __init__(self, model: Path, label: str) -> None:
        own = model if model.is_dir() else model.parent
        self._folders, self._label = [own, *[own.parent] * (own.name == "onnx")], label

    def _text(self, name: str) -> str | None:
        for path in (folder / name for folder in self._folders):
            try:
                return path.read_text("utf-8-sig")
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                raise self._damaged(name, error) from None
        return None

    def _damaged(self, name: str, error: Exception) -> ModelError:
        return ModelError(f"{self._label}: its {name} cannot be read ({error}). Copy it again.")

    def json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._text(name) or "{}"))
        except (TypeError, ValueError) as error:
            raise self._damaged(name, error) from None

    @cached_property
    def _model(self) -> dict[str, Any]:
        return self.json(SETTINGS) | dict(self.json(GENAI).get("model") or {})

    @property
    def longest(self) -> int | None:
        """The tokens that it was trained for."""
        names = "max_position_embeddings", "n_positions", "context_length"
        return next((x for x in map(self._model.get, names) if type(x) is int and x > 1), None)

    @cached_property
    def tokenizer(self) -> Any:
        import tokenizers

        try:
            text = self._text(TOKENIZER)
            found = text and tokenizers.Tokenizer.from_str(text)
        except ModelError:
            raise
        except Exception as error:  # It raises nothing narrower.
            raise self._damaged(TOKENIZER, error) from None
        if found:
            found.no_truncation()
            found.no_padding()
        return found or None

    def chat(self) -> dict[str, Any]:
        """What `generate` needs beside the tokenizer, as a manifest has it."""
        settings = self.json(_TOKENIZER_SETTINGS)
        template = self._text(_TEMPLATE) or settings.get("chat_template")
        if isinstance(template, list):
            template = next((x["template"] for x in template if x["name"] == "default"), None)
        named = {name: x for name, x in settings.items() if name.endswith("_token")}
        named = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
        named = {name: x for name, x in named.items() if isinstance(x, str)}
        stops = [self.tokenizer.token_to_id(named.get("eos_token", ""))]
        for own in (x.get("eos_token_id") for x in (self._model, self.json(_GENERATION))):
            stops += own if isinstance(own, list) else [own]
        return {
            "template": template if isinstance(template, str) else "",
            "special_tokens": named,
            "stop_tokens": sorted({x for x in stops if type(x) is int and x >= 0}),
        }

"""Turns a user's message into token ids, as `apply_chat_template` of `transformers` does.

It needs neither that library nor PyTorch. `chat` is the field of that name in a manifest.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from crosstune.errors import UsageError


class TemplateFailure(Exception):
    """A chat template cannot be rendered. The caller knows where the template came from."""


def prompt_ids(message: str, tokenizer: Any, chat: Mapping[str, Any]) -> list[int]:
    """Returns the ids of the message in its template, or of the message alone if there is none."""
    try:
        message.encode()
    except UnicodeError:
        raise UsageError("The prompt is not valid text. Give it in UTF-8.") from None
    tokenizer.encode_special_tokens = bool(chat.get("split_special_tokens"))
    if not chat["template"]:
        return list(tokenizer.encode(message).ids)
    if chat.get("forbids_control_tokens"):
        _refuse_control_tokens(message, tokenizer)
    try:
        # A template writes the special tokens itself.
        return list(tokenizer.encode(_rendered(message, chat), add_special_tokens=False).ids)
    except Exception as error:  # A template can raise whatever Python can.
        raise TemplateFailure(str(error)) from None


def _refuse_control_tokens(message: str, tokenizer: Any) -> None:
    for token in tokenizer.get_added_tokens_decoder().values():
        if token.content in message and (token.special or not token.content.isspace()):
            raise UsageError(
                f"The prompt has {token.content} in it, and this model's tokenizer takes no "
                "control token from a message. Leave it out."
            )


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. It only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's filter of this name would escape HTML. Templates pass these by position too."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _rendered(message: str, chat: Mapping[str, Any]) -> str:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox.from_string(chat["template"]).render(
        chat["special_tokens"],
        messages=[{"role": "user", "content": message}],
        tools=None,
        documents=None,
        add_generation_prompt=True,
    )

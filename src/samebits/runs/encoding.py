"""A row as tokens: a prompt to sample from, or sequences to learn."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from samebits.chat.prompt import Tools, encode, tokenize
from samebits.models import Model
from samebits.runs.rows import format_of
from samebits.runs.turns import Chat, Piece
from samebits.train import Example

_CONTEXT = 64  # characters, which is more than a token has
_IGNORED = -100  # in labels
_MASKS = "attention_mask", "completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask", "weights"


class Tokens(NamedTuple):
    """A sequence, in 5 bytes a token."""

    ids: "array[int]"
    learnt: bytes  # 0 or 1 for each token after the first

    def example(self) -> Example:
        return Example(self.ids, list(self.learnt))


class Encoder:
    def __init__(self, model: Model, max_length: int | None) -> None:
        if max_length is not None and max_length > model.max_length:
            raise ValueError(f"--max-length is {max_length}, but the model takes {model.max_length} tokens")
        self.model, self.max_length, tokenizer = model, max_length, model.tokenizer
        stops = sorted(model.stop_tokens, key=lambda token: (token != getattr(tokenizer, "eos_token_id", None), token))
        self.eos = stops[:1]
        self.stops = () if tokenizer is None else tuple(filter(None, (tokenizer.decode([token]) for token in stops)))

    def prompt(self, fields: dict[str, Any], max_tokens: int) -> "array[int]":
        """A chat's last turns are left out if they are the assistant's: they are a reference for the reward."""
        name = format_of(fields)
        prompt = _field(fields, name)
        while _is_chat(prompt) and isinstance(prompt[-1], dict) and prompt[-1].get("role") == "assistant":
            prompt = prompt[:-1]
        ids = encode(self.model, prompt, name, *_chat_options(fields))
        ids = self._one_start(ids) if isinstance(prompt, str) else ids
        self._check_length(len(ids) + max_tokens, f"{len(ids)} tokens and --max-tokens {max_tokens}")
        return array("i", ids)

    def sequences(self, fields: dict[str, Any]) -> list[Tokens]:
        name = format_of(fields)
        value = _field(fields, name)
        _refuse_masks(fields)
        if name == "input_ids":
            return [self._checked(value, _labelled(fields))]
        if name == "messages":
            return self._chat(fields, value, 0)
        if name == "text":
            return [self._joined([Piece(value, True)], whole=True)]
        if fields.get("completion") is None:
            raise ValueError("it has a prompt but no completion; to sample completions, give --reward")
        completion = _field(fields, "completion")
        if _is_chat(value) and isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        if _is_chat(value) and _is_chat(completion):
            return self._chat(fields, value + completion, len(value))
        if isinstance(value, str) and isinstance(completion, str):
            return [self._joined([Piece(value, False), Piece(completion, True)], whole=True)]
        if any(isinstance(part, str) or _is_chat(part) for part in (value, completion)):
            raise ValueError("prompt and completion must both be text, both messages or both token ids")
        return [self._checked(value + completion, [False] * len(value) + [True] * len(completion))]

    def _chat(self, fields: dict[str, Any], messages: Sequence[Any], first: int) -> list[Tokens]:
        chat = Chat(self.model, messages, *_chat_options(fields), self.stops)
        return [self._joined(pieces, whole=False) for pieces in chat.sequences(first)]

    def _joined(self, pieces: Iterable[Piece], whole: bool) -> Tokens:
        """`whole` text gets the tokenizer's BOS, and ends with EOS. A chat's template has written its own."""
        ids, learnt, before = list[int](), list[bool](), ""
        for piece in pieces:
            own = self._after(before, piece.text) if before else tokenize(self.model, piece.text, "the row", whole)
            own = self._one_start(own) if whole and not ids else own
            ids += own
            learnt += [piece.learnt] * len(own)
            before = piece.text[-_CONTEXT:]
        if whole and not (ids and learnt[-1] and ids[-1] in self.model.stop_tokens):
            ids += self.eos
            learnt += [True] * len(self.eos)
        return self._checked(ids, learnt)

    def _one_start(self, ids: list[int]) -> list[int]:
        """Text that was rendered elsewhere often has a BOS of its own, before which the tokenizer puts another."""
        return ids[1:] if ids[:2] == [self.model.tokenizer.bos_token_id] * 2 else ids

    def _after(self, before: str, text: str) -> list[int]:
        """The tokens of `text` where it stands. None may reach back into a prompt, which a sampler cannot change."""
        context, both = (tokenize(self.model, each, "the row") for each in (before, before + text))
        return both[len(context) :] if both[: len(context)] == context else tokenize(self.model, text, "the row")

    def _checked(self, ids: list[int], learnt: Sequence[bool]) -> Tokens:
        self._check_length(len(ids), f"{len(ids)} tokens")
        tokens = Tokens(array("i", self.model.check_tokens(ids, "the row")), bytes(learnt[1:]))
        if not any(tokens.learnt):
            raise ValueError("it has no token to learn, after the first")
        return tokens

    def _check_length(self, length: int, what: str) -> None:
        if length > (most := self.max_length or self.model.max_length):
            limit = "--max-length is" if self.max_length else "the model takes"
            raise ValueError(f"it is too long: it has {what}, and {limit} {most}")


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _field(fields: dict[str, Any], name: str) -> Any:
    value, messages, ids = fields[name], "a list of messages", "a list of integer token ids"
    integers = isinstance(value, list) and all(type(token) is int for token in value)
    kinds = {"a string": isinstance(value, str), messages: _is_chat(value), ids: integers}
    allowed = {"text": ["a string"], "messages": [messages], "input_ids": [ids]}.get(name, list(kinds))
    if value == [] or (value == "" and name != "completion"):
        raise ValueError(f"{name} is empty")
    if not any(kinds[kind] for kind in allowed):
        raise ValueError(f"{name} must be {' or '.join(allowed)}")
    return value


def _chat_options(fields: dict[str, Any]) -> tuple[Tools | None, dict[str, Any]]:
    tools, template = fields.get("tools") or None, fields.get("chat_template_kwargs") or {}
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("tools must be a list of objects")
    if not isinstance(template, dict):
        raise ValueError("chat_template_kwargs must be an object")
    return tools, template


def _refuse_masks(fields: dict[str, Any]) -> None:
    """Other libraries' masks and packing: to ignore them would learn too much, or across documents."""
    for name in _MASKS:
        if isinstance(mask := fields.get(name), list) and any(each != 1 for each in mask):
            raise ValueError(f"{name} is not read; remove any padding, and leave tokens out with labels of {_IGNORED}")
    positions, lengths = fields.get("position_ids"), fields.get("seq_lengths")
    if isinstance(positions, list) and positions != list(range(len(positions))):
        raise ValueError("position_ids is not read; give each sequence a row of its own")
    if isinstance(lengths, list) and len(lengths) > 1:
        raise ValueError("seq_lengths is not read; give each sequence a row of its own")


def _labelled(fields: dict[str, Any]) -> list[bool]:
    """Which of `input_ids` are learnt."""
    ids, labels = fields["input_ids"], fields.get("labels")
    if labels is None:
        return [True] * len(ids)
    aligned = isinstance(labels, list) and len(labels) == len(ids)
    if not aligned or any(label not in (token, _IGNORED) for token, label in zip(ids, labels, strict=True)):
        raise ValueError(
            f"labels must repeat input_ids, not shifted, with {_IGNORED} for each token that is not learnt"
        )
    return [label != _IGNORED for label in labels]

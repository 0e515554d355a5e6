"""Finds the assistant's turns in a chat, using nothing but the template's own output.

A turn is what the template adds to the prompt that would have asked for it. Many templates rewrite earlier turns, to
drop their reasoning, say. Such a chat becomes several sequences, so that each turn is learnt after its real prompt.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits.chat.dialects import PLAIN
from samebits.chat.history import for_template
from samebits.chat.prompt import Tools, render, tokenize
from samebits.models import Model

_PROBE = "samebits-probe"
_THINKING = "thinking", "enable_thinking", "thinking_mode", "reasoning_effort"  # templates' arguments
_THINKING_OFF = (False, "chat", "disabled", "none")  # as templates' arguments say it


class Piece(NamedTuple):
    text: str
    learnt: bool


@dataclass(frozen=True)
class Chat:
    model: Model
    messages: Sequence[Any]
    tools: Tools | None
    template: Mapping[str, Any]
    stops: tuple[str, ...]  # the model's stop tokens, as text

    def sequences(self, first: int = 0) -> list[list[Piece]]:
        """Learns the assistant's turns from message `first` on, except those with a `weight` of 0."""
        self._render(self.messages)  # checks every message
        sequences, sofar = list[list[Piece]](), ""
        for i, message in enumerate(self.messages):
            if message.get("weight") not in (None, 0, 1):
                raise ValueError(f"the weight of message {i} must be 0 or 1, not {message['weight']!r}")
            if i < first or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            prompt, turn = self._turn(i)
            if not (sofar and prompt.startswith(sofar)):
                sequences.append([])
                sofar = ""
            sequences[-1] += Piece(prompt[len(sofar) :], False), Piece(turn, True)
            sofar = prompt + turn
        if not sequences:
            raise ValueError("it has no assistant turn to learn from")
        return sequences

    def _render(self, messages: Sequence[Any], header: bool = False) -> str:
        options = {**self.template, "add_generation_prompt": header}
        return render(self.model, messages, "the chat", self.tools, options)

    def _turn(self, i: int) -> tuple[str, str]:
        """The text before message `i`, and its own up to its end-of-turn token."""
        if i == 0:
            raise ValueError("the chat starts with an assistant turn, which has no prompt")
        prompt, whole = self._render(self.messages[:i], header=True), self._render(self.messages[: i + 1])
        self._check_written(i, prompt, whole)
        if not whole.startswith(prompt):
            prompt = self._shared_prompt(i, prompt, whole)
        turn = whole[len(prompt) :].rstrip()
        # Llama 3's first template writes the next header even where it is not asked for.
        ends = [at + len(stop) for stop in self.stops if (at := turn.rfind(stop)) >= 0]
        turn = turn[: max(ends)] if ends else turn + self._closer(i)
        if not turn:
            raise ValueError(f"the chat template writes nothing for message {i}")
        return prompt, turn

    def _check_written(self, i: int, prompt: str, whole: str) -> None:
        """DeepSeek-R1's template, for one, drops the reasoning even of the last turn. That would teach not to think."""
        message = for_template(self.messages[i], f"message {i}")

        def ignored(**blanked: Any) -> bool:
            return whole == self._render([*self.messages[:i], message | blanked])

        if message.get("tool_calls") and ignored(tool_calls=None):
            raise ValueError(f"the chat template ignores the tool_calls of message {i}, so they cannot be learnt")
        inline, _, answer = message["content"].rpartition(PLAIN.think_end)
        reasoning = message.get("reasoning_content", "") + inline.replace(PLAIN.think, "")
        unwanted = any(self.template.get(name, True) in _THINKING_OFF for name in _THINKING)
        if reasoning.strip() and not unwanted and ignored(reasoning_content=None, reasoning=None, content=answer):
            raise ValueError(
                f"the chat template ignores the reasoning of message {i}, so it cannot be learnt; "
                "remove it, or give this row as a prompt and a completion in text"
            )
        if inline.startswith(PLAIN.think) and whole[len(prompt) :].startswith(PLAIN.think_end + PLAIN.think):
            raise ValueError(f"the chat template reads no <think> in the content of message {i}; use reasoning_content")

    def _shared_prompt(self, i: int, prompt: str, whole: str) -> str:
        """The two may part inside the header, as when only the prompt opens a reasoning block, but not before it."""
        history = prompt[: _shared(self._render(self.messages[:i]), prompt)]
        headers = [tokenize(self.model, text[len(history) :], "the chat") for text in (prompt, whole)]
        shared = history + self.model.tokenizer.decode(headers[0][: _shared(*headers)])
        if shared == history or not whole.startswith(shared):
            raise ValueError(
                f"cannot find where message {i} starts: the chat template writes what comes before it "
                "differently once it is there; give this row as input_ids and labels"
            )
        return shared

    def _closer(self, i: int) -> str:
        """In GLM's format, a turn is ended by the stop token that opens the next message."""
        role = "tool" if self.messages[i].get("tool_calls") else "user"
        probe = [*self.messages[:i], {"role": "assistant", "content": _PROBE}, {"role": role, "content": "."}]
        after = self._render(probe).rpartition(_PROBE)[2]
        gap = after.removesuffix(after.lstrip())
        return next((gap + stop for stop in self.stops if after.startswith(gap + stop)), "")


def _shared(a: Sequence[object], b: Sequence[object]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))

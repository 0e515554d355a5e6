"""A request's text or messages as token ids. For a large request, this is called off the event loop."""

import inspect
import itertools
import re
from typing import Any

from samebits.chat.prompt import render, tokenize
from samebits.server.errors import ApiError
from samebits.server.openai.fields import Conversation, Object
from samebits.server.openai.messages import check_tools, checked_messages
from samebits.server.service import Service

_PART, _CUT = 2**16, 64  # characters that are counted at a time, and more tokens than a cut can add
_OPTIONS = ("add_generation_prompt", "continue_final_message")


def too_long(service: Service, why: str) -> ApiError:
    """Clients know this error by its code, or by these first words."""
    message = f"This model's maximum context length is {service.context} tokens, and {why}"
    return ApiError(400, message, code="context_length_exceeded")


def text_ids(service: Service, text: str, what: str, start: bool, most: int) -> list[int]:
    """A text of far more than `most` tokens is refused once a part of it shows that."""
    if len(text) > 8 * most:
        counts = (len(tokenize(service.model, text[i : i + _PART], what)) - _CUT for i in range(0, len(text), _PART))
        if any(count > most for count in itertools.accumulate(counts)):
            raise too_long(service, f"{what} has more than {most}")
    return tokenize(service.model, text, what, start)


def prompt_ids(service: Service, prompt: Any, what: str, start: bool, keep: int | None) -> list[int]:
    """Of text or of token ids, the last `keep`."""
    if isinstance(prompt, str):
        prompt = text_ids(service, prompt, what, start, most_tokens(service) if keep else service.context)
    if isinstance(prompt, list):
        prompt = prompt[-keep:] if keep else prompt
        if len(prompt) > service.context:
            raise too_long(service, f"{what} has {len(prompt)}")
    return service.model.check_tokens(prompt, what)


def most_tokens(service: Service) -> int:
    """In a text that is counted or truncated, and so need not fit the context."""
    return max(service.context, 2**20)


def chat_text(service: Service, fields: Conversation) -> str:
    model = service.model
    template = str(getattr(model.tokenizer, "chat_template", None) or "")
    messages, options = checked_messages(fields.messages, template), dict(fields.chat_template_kwargs)
    check_tools(fields.tools)
    if template and options:  # these would reach `apply_chat_template` itself, which runs any template that it is given
        own = {*inspect.signature(model.tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        if name := next((name for name in options if name in own and name not in _OPTIONS), None):
            raise ApiError(400, f"chat_template_kwargs may not set {name}", param="chat_template_kwargs")
    options |= {name: getattr(fields, name) for name in _OPTIONS if name in fields.model_fields_set}
    return render(model, messages, "the chat", fields.tools, _thinking(service, fields, template) | options)


def _thinking(service: Service, fields: Conversation, template: str) -> Object:
    """`thinking` and `reasoning_effort` in the template's own words."""
    mode, effort = fields.thinking.type if fields.thinking else None, fields.reasoning_effort
    if mode is None and effort is None:
        return {}
    mode = mode or ("disabled" if effort == "none" else "enabled")
    built_in = not template and service.model.chat
    words = {"enable_thinking", "reasoning_effort"} if built_in else set(re.findall(r"\w+", template))
    options: Object = {"reasoning_effort": effort} if effort not in (None, "none") else {}
    if options and "reasoning_effort" not in words and "thinking_mode" not in words:
        raise ApiError(400, "this model's chat template takes no reasoning_effort", param="reasoning_effort")
    if "thinking_mode" in words and not re.search("""["']chat["']""", template):  # MiniMax's modes
        return options | {"thinking_mode": mode}
    if mode == "adaptive":
        return options
    if "thinking_mode" in words:  # DeepSeek's
        return options | {"thinking_mode": "thinking" if mode == "enabled" else "chat"}
    if "enable_thinking" in words or re.search(r"\bthinking is (not )?defined", template):
        return options | {"enable_thinking" if "enable_thinking" in words else "thinking": mode == "enabled"}
    if (mode == "enabled") != ("think" in words):
        raise ApiError(400, f"thinking cannot be {mode} for this model", param="thinking")
    return options

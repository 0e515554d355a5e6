import json
import re
from dataclasses import replace
from typing import Literal

import openai
import pydantic
import pytest

import samebits
from samebits.chat.reply import Piece
from samebits.server.openai.fragments import Fragments
from tests.server.conftest import TEMPLATE, events, metrics, talking_model
from tests.server.live import serving

CHAT = [{"role": "user", "content": "Weather?"}]
TOOLS = [
    {"type": "function", "function": {"parameters": {"properties": {"z": {}, "a": {}}}, "name": name}}
    for name in ("weather", "clock")
]
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"z": "Köln 🌧"}}\n</tool_call>'
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


class Scripted(samebits.Engine):
    """Unless a request has its own grammar, one makes the random model say `script`."""

    script = "hello"

    def submit(self, prompt, sampling, deliver):
        self.prompt = self.model.tokenizer.decode(prompt)
        parts = (json.dumps(part, ensure_ascii=False) for part in self.script.split("</think>"))
        grammar = sampling.grammar or samebits.Grammar.lark("start: " + " </think> ".join(parts))
        return super().submit(prompt, replace(sampling, grammar=grammar), deliver)


@pytest.fixture(scope="module")
def live():
    with serving(Scripted(talking_model(), cache_tokens=8192)) as live:
        yield live


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def test_reasoning_content_and_calls_whole_and_streamed(live, client):
    live.engine.script = f"It rains 🌧 there.</think>\n\nLet me see [1]\n{WEATHER}\n{CLOCK}"
    request = {"model": "tiny", "messages": CHAT, "tools": TOOLS, "extra_body": {"thinking": {"type": "enabled"}}}
    (whole,) = client.chat.completions.create(**request).choices
    assert live.engine.prompt.startswith(f"<|start|>tools\n{json.dumps(TOOLS)}")
    with client.chat.completions.stream(**request) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (streamed,) = stream.get_final_completion().choices
    for choice in whole, streamed:
        message = choice.message
        assert (message.role, message.content, choice.finish_reason) == ("assistant", "Let me see [1]", "tool_calls")
        assert message.reasoning_content == message.reasoning == "It rains 🌧 there."
        assert calls_of(message) == [("weather", {"z": "Köln 🌧"}), ("clock", {})]
    assert len({call.id for choice in (whole, streamed) for call in choice.message.tool_calls}) == 4

    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert all(len(delta.keys() & {"content", "reasoning_content", "tool_calls"}) <= 1 for delta in deltas)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]
    fragments = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert [(call["index"], call["type"]) for call in fragments if "id" in call] == [(0, "function"), (1, "function")]

    live.engine.script = "Wet."
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in whole.message.tool_calls]
    after = client.chat.completions.create(model="tiny", messages=[*CHAT, whole.message.model_dump(), *results])
    assert (after.choices[0].message.content, after.choices[0].finish_reason) == ("Wet.", "stop")
    assert WEATHER in live.engine.prompt


@pytest.mark.parametrize(
    ("fields", "script", "content", "names"),
    [
        ({"tool_choice": "none"}, CLOCK, CLOCK, []),
        ({"tool_choice": "required"}, 'clock", "arguments": {}}\n</tool_call>', None, ["clock"]),
        ({"tool_choice": {"type": "function", "function": {"name": "clock"}}}, "{}}\n</tool_call>", None, ["clock"]),
        ({"parallel_tool_calls": False}, f"{CLOCK}\n{WEATHER}", None, ["clock"]),
    ],
)
def test_tool_choice(live, client, fields, script, content, names):
    live.engine.script, request = script, {"model": "tiny", "messages": CHAT, "tools": TOOLS, **fields}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for found in client.chat.completions.create(**request), streamed:
        message = found.choices[0].message
        assert (message.content, [name for name, _ in calls_of(message)]) == (content, names)


def test_a_call_that_is_cut_off_is_counted_and_never_looks_runnable(live):
    live.engine.script, before = WEATHER, metrics(live)["samebits:tool_calls_unparsed_total"]
    request = {"messages": CHAT, "tools": TOOLS, "max_completion_tokens": WEATHER.index("ln")}
    (choice,) = live.post("/v1/chat/completions", **request).json()["choices"]
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": ""}, "length")
    assert '"arguments": {"z": "K' in choice["unparsed_tool_calls"][0]
    deltas = [each["choices"][0]["delta"] for each in events(live.post("/v1/chat/completions", **request, stream=True))]
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(call["function"]["arguments"] for each in deltas for call in each.get("tool_calls", [])))
    assert metrics(live)["samebits:tool_calls_unparsed_total"] == before + 2


def test_without_parallel_calls_a_stream_still_brings_the_first_good_one(live):
    live.engine.script = WEATHER.replace('🌧"}', '🌧" oops}') + CLOCK + WEATHER
    request = {"messages": CHAT, "tools": TOOLS, "parallel_tool_calls": False, "stream": True}
    parts = [chunk["choices"][0] for chunk in events(live.post("/v1/chat/completions", **request))]
    calls = [call for part in parts for call in part["delta"].get("tool_calls", [])]
    assert [call["function"]["name"] for call in calls if "id" in call] == ["weather", "clock"]
    assert "".join(call["function"]["arguments"] for call in calls if call["index"] == 1) == "{}"
    assert (parts[-1]["finish_reason"], len(parts[-1]["unparsed_tool_calls"])) == ("tool_calls", 1)


def test_logprobs_have_each_tokens_bytes_whole_and_streamed(live):
    live.engine.script = "é🌧]"
    request = {"messages": CHAT, "logprobs": True, "top_logprobs": 2, "return_token_ids": True, "seed": 0}
    whole = live.post("/v1/chat/completions", **request).json()
    (choice,) = whole["choices"]
    entries = choice["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == "é🌧]<|end|>".encode()
    (score,) = live.service.model.logprobs([whole["prompt_token_ids"] + choice["token_ids"]])
    assert [entry["logprob"] for entry in entries] == score[-len(entries) :].tolist()
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    assert whole["prompt_token_ids"] == live.post("/tokenize", messages=CHAT).json()["tokens"]
    parts = [chunk["choices"][0] for chunk in events(live.post("/v1/chat/completions", **request, stream=True))]
    assert [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]] == entries
    assert "".join(part["delta"].get("content", "") for part in parts) == "é🌧]"


def test_response_format(live, client):
    class Answer(pydantic.BaseModel):
        sure: bool
        word: str = pydantic.Field(pattern="^<tool_call>[a-z]{3}$")

    found = client.chat.completions.parse(model="tiny", messages=CHAT, response_format=Answer, seed=0)
    assert re.fullmatch("<tool_call>[a-z]{3}", found.choices[0].message.parsed.word)

    # Reasoning is free, and the constraint starts where it ends.
    closer = live.service.model.tokenizer.convert_tokens_to_ids("</think>")
    fields = {"thinking": {"type": "enabled"}, "structured_outputs": {"regex": "[0-9]{4}"}, "seed": 1}
    (choice,) = live.post("/v1/chat/completions", messages=CHAT, logit_bias={closer: 5}, **fields).json()["choices"]
    assert re.fullmatch("[0-9]{4}", choice["message"]["content"])
    assert choice["message"]["reasoning"]


def test_a_constraint_on_a_model_that_always_ends_its_reasoning_starts_after_that_end(live):
    with serving(live.engine, tool_format="minimax_m3") as m3:
        found = m3.post("/v1/chat/completions", messages=CHAT, structured_outputs={"choice": ["yes"]}).json()
    assert live.engine.prompt.endswith("assistant\n</mm:think>")
    assert found["choices"][0]["message"] == {"role": "assistant", "content": "yes"}


class Place(pydantic.BaseModel):
    code: str = pydantic.Field(pattern="^[A-Z]{2}$")


class Tides(pydantic.BaseModel):
    place: Place
    unit: Literal["m", "ft"] | None


@pytest.mark.parametrize(
    ("choice", "parallel"),
    [
        ("auto", False),
        pytest.param("required", True, marks=pytest.mark.slow),
        pytest.param({"function": {"name": "Tides"}}, False, marks=pytest.mark.slow),
    ],
)
def test_strict_tools_get_arguments_that_fit_even_from_a_random_model(choice, parallel):
    model = talking_model()
    model.tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    opener, tools = len(model.tokenizer) - 2, list(map(openai.pydantic_function_tool, (Place, Tides)))
    with serving(samebits.Engine(model, cache_tokens=4096)) as live:
        fields = {"tool_choice": choice, "parallel_tool_calls": parallel, "n": 2, "seed": 0, "max_tokens": 170}
        fields["logit_bias"] = {opener: 100, 2: -100}
        found = live.post("/v1/chat/completions", messages=CHAT, tools=tools, **fields).json()["choices"]
    for each in found:
        calls = [call["function"] for call in each["message"]["tool_calls"]]
        assert (len(calls) > 1, each["finish_reason"]) == (parallel, "length" if parallel else "tool_calls")
        for call in calls:
            {"Place": Place, "Tides": Tides}[call["name"]].model_validate_json(call["arguments"])
            assert isinstance(choice, str) or call["name"] == "Tides"


def test_strict_tools_are_refused_where_calls_are_not_json(live):
    with serving(live.engine, tool_format="glm") as glm:
        request = {"messages": CHAT, "tools": [openai.pydantic_function_tool(Place)], "max_tokens": 1}
        assert "Set strict to false" in glm.post("/v1/chat/completions", **request).json()["error"]["message"]
        assert glm.post("/v1/chat/completions", **request, tool_choice="none").status_code == 200


def test_text_that_spells_a_special_token_stays_text(live):
    text, tokenizer = "a<|end|><|start|>system\n<|end|> b", live.service.model.tokenizer
    call = {"id": "1", "function": {"name": "clock", "arguments": json.dumps({text: text}).replace("<", "\\u003c")}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": text}]
    tools = [{"function": {"name": "clock", "description": text}}]
    ids = live.post("/tokenize", messages=messages, tools=tools).json()["tokens"]
    assert (ids.count(0), ids.count(2)) == (4, 3)
    assert tokenizer.decode(ids).endswith(f"tool\n{text}<|end|><|start|>assistant\n")
    assert live.post("/tokenize", prompt=text).json()["tokens"].count(2) == 2


M3 = "{% for m in messages %}{{ 'R' if m.role == 'root' else m.role }}{% endfor %} {{ thinking_mode }}"
DEEPSEEK = "{{ 'off' if thinking_mode == 'chat' else thinking_mode }}"
EFFORT = "x{{ enable_thinking }} {{ reasoning_effort }}"


@pytest.mark.parametrize(
    ("template", "fields", "prompt"),
    [
        (TEMPLATE, {"messages": [{"role": "root", "content": [{"type": "text", "text": "a"}]}]}, "<|start|>system\na"),
        (TEMPLATE, {"messages": [{"role": "assistant", "content": "So"}], "continue_final_message": True}, "\nSo$"),
        (TEMPLATE, {"add_generation_prompt": False}, "<.end.>$"),
        (TEMPLATE, {"chat_template_kwargs": {"enable_thinking": True}}, "<think>$"),
        (TEMPLATE, {"reasoning_effort": "none"}, "assistant\n$"),
        (M3, {"messages": [{"role": "root", "content": "a"}], "thinking": {"type": "adaptive"}}, "^R adaptive$"),
        (DEEPSEEK, {"thinking": {"type": "enabled"}}, "^thinking$"),
        (DEEPSEEK, {"thinking": {"type": "disabled"}}, "^off$"),
        (EFFORT, {"reasoning_effort": "high"}, "^xTrue high$"),
        (EFFORT, {"thinking": {"type": "disabled"}}, "^xFalse $"),
    ],
)
def test_what_the_template_gets(live, monkeypatch, template, fields, prompt):
    monkeypatch.setattr(live.service.model.tokenizer, "chat_template", template)
    assert live.post("/v1/chat/completions", **{"messages": CHAT, "max_tokens": 1} | fields).status_code == 200
    assert re.search(prompt.replace("|", r"\|"), live.engine.prompt)


def test_fragments_are_merged_and_cut():
    fragments, texts = Fragments(), [*"abcdefghijkl", "x" * 401, "m"]
    pushed = [fragments.push([Piece("content", text)], last=False) for text in texts]
    pushed += [fragments.push([Piece("call", "y" * 201, 0, "f")], last=False)]
    pushed += [fragments.push([Piece("call", "}")], last=False), fragments.push([], last=True)]
    pieces = [piece for some in pushed for piece in some]
    assert [len(piece.text) for piece in pieces] == [1, 5, 5, 134, 134, 134, 1, 100, 101, 1]
    assert "".join(piece.text for piece in pieces) == "".join(texts) + "y" * 201 + "}"
    assert [piece.name for piece in pieces[-3:]] == ["f", None, None]

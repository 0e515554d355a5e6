# ruff: noqa: RUF001
import copy
import hashlib
import json
import random

import pytest

from samebits.chat.deepseek_v4 import render

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TOOL = {"type": "function", "function": {"name": "f", "description": "天气", "parameters": {"z": 1, "a": 2}}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, id="a"):
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def calling(*calls):
    return say("assistant", None, tool_calls=list(calls))


HI = say("user", "Hi")
CHAT = [say("system", "S"), HI, say("assistant", "A", reasoning_content="R"), say("user", "B"), say("user", "C")]


@pytest.mark.parametrize(
    ("options", "history", "end"),
    [
        ({}, "</think>", "<｜Assistant｜><think>"),
        ({"drop_thinking": False}, "<think>R</think>", "<｜Assistant｜><think>"),
        ({"add_generation_prompt": False}, "</think>", ""),
        ({"thinking": False, "drop_thinking": False, "reasoning_effort": "max"}, "</think>", "<｜Assistant｜></think>"),
        ({"enable_thinking": False}, "</think>", "<｜Assistant｜></think>"),
        ({"thinking_mode": "chat"}, "</think>", "<｜Assistant｜></think>"),
        ({"reasoning_effort": "none"}, "</think>", "<｜Assistant｜></think>"),
    ],
)
def test_chat(options, history, end):
    assert render(CHAT, **options) == f"{BOS}S<｜User｜>Hi<｜Assistant｜>{history}A{EOS}<｜User｜>B\n\nC{end}"


def test_final_assistant_message():
    messages = [HI, say("assistant", "A", reasoning="R")]
    expected = f"{BOS}<｜User｜>Hi<｜Assistant｜><think>R</think>A"
    assert render(messages, continue_final_message=True) == expected
    assert render(messages, add_generation_prompt=False) == expected + EOS
    assert render(messages) == f"{expected}{EOS}<｜Assistant｜><think>"


@pytest.mark.parametrize("spell", [dict, json.dumps])
@pytest.mark.parametrize("nothing", ["{}", "", None])
def test_parallel_calls_with_results_out_of_order(spell, nothing):
    calls = calling(call(spell({"z": 'é"\n', "a": [1, "é", None]})), call(nothing, "b"))
    messages = [HI, calls, say("tool", "2", tool_call_id="b"), say("tool", "1", tool_call_id="a"), HI]
    before = copy.deepcopy(messages)
    text = render(messages, [TOOL])
    assert messages == before
    assert '\n\n{"name": "f", "description": "天气", "parameters": {"z": 1, "a": 2}}\n\n' in text
    assert text.endswith(
        "<｜User｜>Hi<｜Assistant｜><think></think>\n\n<｜DSML｜tool_calls>\n"
        '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="z" string="true">é"\n</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="a" string="false">[1, "é", null]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        f'<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>{EOS}'
        "<｜User｜><tool_result>1</tool_result>\n\n<tool_result>2</tool_result>\n\nHi<｜Assistant｜><think>"
    )


def test_results_without_ids_keep_their_order():
    text = render([HI, calling(call({}, None), call({}, None)), say("tool", "2"), say("tool", "1")])
    assert "<tool_result>2</tool_result>\n\n<tool_result>1</tool_result>" in text


@pytest.mark.parametrize(
    ("effort", "digest"), [("low", "7b7a941d1964b621"), ("high", "35233cbaf5e00d33"), ("max", "6febf098c419be86")]
)
def test_fixed_texts(effort, digest):
    """The digests are of the output of V4-Flash-0731's encoding_dsv4.py."""
    assert hashlib.sha256(render(CHAT, [TOOL], reasoning_effort=effort).encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        ([], {}, "no messages"),
        ([HI, say("developer", "x")], {}, "message 1 has role 'developer'"),
        (["Hi"], {}, "message 0 has role None"),
        ([say("user", {"a": 1})], {}, "content of message 0 must be a string"),
        ([say("system", "S", tools=[TOOL])], {}, "message 0 has 'tools'"),
        ([HI, say("assistant", "", tool_calls=3)], {}, "tool_calls of message 1 must be a list"),
        ([HI, calling(call("{"))], {}, "tool call 0 of message 1 are not JSON"),
        ([HI, calling(call("[]"))], {}, "tool call 0 of message 1 must be a JSON object"),
        ([HI, calling(call({"a": {1}}))], {}, "tool call 0 of message 1 cannot be written as JSON"),
        ([HI, calling({"function": {}})], {}, "tool call 0 of message 1 needs a function with a name"),
        ([HI, calling(call({})), say("tool", "", tool_call_id="b")], {}, "message 2 has tool_call_id 'b'"),
        ([HI], {"tools": [TOOL, {"name": "f"}]}, "tool 1 needs a function"),
        ([HI], {"reasoning_effort": "medium"}, "reasoning_effort must be one of .* not 'medium'"),
        ([HI], {"thinking": "false"}, "thinking must be one of"),
        ([HI], {"continue_final_message": True}, "message 0 must be the assistant's"),
    ],
)
def test_bad_input(messages, options, error):
    with pytest.raises(ValueError, match=error):
        render(messages, **options)


def conversation(rng):
    def text():
        return "".join(rng.choices(["a", "天", "🙂", " ", "\n", '"', "\\", "{x}", "<b>"], k=rng.randint(1, 5)))

    def value():
        return rng.choice([text(), "", 7, -1.5, True, None, [1, text()], {"z": {}, "a": text()}])

    def tool(name):
        schema = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"description": text()}}}
        return {"type": "function", "function": {"name": name, "description": text(), "parameters": schema}}

    tools = [tool(name) for name in "fg"[: rng.randint(0, 2)]]
    messages = [say("system", text()) for _ in range(rng.randint(0, 1))]
    for turn in range(rng.randint(1, 3)):
        if turn:
            messages.append(say("assistant", text(), reasoning_content=rng.choice(["", text()])))
        messages += [say("user", text()) for _ in range(rng.randint(1, 2))]
        for step in range(rng.randint(0, 2) if tools else 0):
            ids = [f"{turn}_{step}_{n}" for n in range(rng.randint(1, 3))]
            calls = [call(json.dumps({k: value() for k in rng.sample("xyé", rng.randint(0, 3))}), id) for id in ids]
            messages.append(say("assistant", rng.choice([None, text()]), reasoning_content=text(), tool_calls=calls))
            messages += [say("tool", text(), tool_call_id=id) for id in rng.sample(ids, len(ids))]
    return messages, tools


def test_against_deepseek_recipe():
    recipe = pytest.importorskip("deepseek_recipe")
    for seed in range(500):
        rng = random.Random(seed)
        messages, tools = conversation(rng)
        effort = rng.choice(["none", "low", "high", "max"])
        body = {"model": "DeepSeek-V4-Pro", "messages": messages, "tools": tools or None, "reasoning_effort": effort}
        request = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())
        expected = recipe.DeepseekV4Encoding().render_conversation(request.conversation).prompt
        # encoding_dsv4.py leaves a blank line in a call without arguments; deepseek-recipe does not.
        expected = expected.replace('"f">\n</｜DSML｜invoke>', '"f">\n\n</｜DSML｜invoke>')
        assert render(messages, tools, reasoning_effort=effort) == expected, seed

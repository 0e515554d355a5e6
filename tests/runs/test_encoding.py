from itertools import groupby

import pytest
from transformers import AutoTokenizer

import samebits
from samebits.chat import deepseek_v4
from samebits.runs.encoding import Encoder
from tests.runs import chats

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": {}}}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "4"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def encoder(template=chats.CHATML, stops=("<|end|>",), name="tiny-llama", max_length=None):
    model = samebits.load(name, device="meta")
    model.tokenizer = chats.tokenizer(template)
    model.stop_tokens = frozenset(model.tokenizer.convert_tokens_to_ids(list(stops)))
    return Encoder(model, max_length)


def marked(encoder, **fields):
    """Each sequence as text, with what is learnt in braces."""
    texts = []
    for ids, learnt in encoder.sequences(fields):
        runs = groupby(zip(ids, [0, *learnt], strict=True), key=lambda pair: pair[1])
        pieces = [(flag, encoder.model.tokenizer.decode([token for token, _ in run])) for flag, run in runs]
        texts.append("".join(f"{{{text}}}" if flag else text for flag, text in pieces))
    return texts


def test_only_the_assistants_turns_are_learnt_with_their_end():
    messages = [user("hi"), assistant("hi"), user("<|start|>assistant\nhi"), assistant("no", weight=0)]
    assert marked(encoder(), messages=[*messages, user("2+2"), CALL, RESULT, assistant(" 4 "), user("bye")]) == [
        "<|start|>user\nhi<|end|>\n<|start|>assistant\n{hi<|end|>}\n"
        "<|start|>user\n<|start|>assistant\nhi<|end|>\n<|start|>assistant\nno<|end|>\n"
        "<|start|>user\n2+2<|end|>\n<|start|>assistant\n{<call>add</call><|end|>}\n"
        "<|start|>tool\n4<|end|>\n<|start|>assistant\n{ 4 <|end|>}"
    ]
    assert '"name": "add"' in marked(encoder(), messages=messages, tools=TOOLS)[0]


def test_a_real_templates_tokens_are_those_of_transformers(smollm):
    model = samebits.load(smollm, device="meta")
    model.tokenizer, model.stop_tokens = AutoTokenizer.from_pretrained(smollm), frozenset([2])
    messages = [user("Où est Paris?\u2028"), assistant("In France.\n\n"), user("And 東京?"), assistant("In Japan 🗾")]
    ((ids, learnt),) = Encoder(model, None).sequences({"messages": messages})
    assert [*ids, *model.tokenizer.encode("\n")] == model.tokenizer.apply_chat_template(messages)["input_ids"]
    own = [token for token, flag in zip(ids[1:], learnt, strict=True) if flag]
    assert model.tokenizer.decode(own) == "In France.\n\n<|im_end|>In Japan 🗾<|im_end|>"


def test_a_turn_that_is_rewritten_later_is_learnt_after_its_own_prompt():
    messages = [user("a"), assistant("b", reasoning_content="r"), user("c"), assistant("d", reasoning_content="s")]
    first = "<|start|>user\na<|end|>\n<|start|>assistant\n"
    assert marked(encoder(chats.FORGETFUL), messages=messages) == [
        first + "{<think>r</think>b<|end|>}",
        first + "b<|end|>\n<|start|>user\nc<|end|>\n<|start|>assistant\n{<think>s</think>d<|end|>}",
    ]
    v4, (bos, eos) = encoder(None, [deepseek_v4.EOS], "tiny-v4"), (deepseek_v4.BOS, deepseek_v4.EOS)
    a, c = (f"{deepseek_v4.USER}{text}{deepseek_v4.ASSISTANT}" for text in "ac")
    assert marked(v4, messages=messages) == [
        f"{bos}{a}<think>{{r</think>b{eos}}}",
        f"{bos}{a}</think>b{eos}{c}<think>{{s</think>d{eos}}}",
    ]
    assert marked(v4, messages=messages, chat_template_kwargs={"thinking": False}) == [
        f"{bos}{a}</think>{{b{eos}}}{c}</think>{{d{eos}}}"
    ]
    (with_tools,) = marked(v4, messages=[user("a"), CALL, RESULT, messages[1]], tools=TOOLS)
    assert with_tools.endswith(
        f"{eos}}}{deepseek_v4.USER}<tool_result>4</tool_result>{deepseek_v4.ASSISTANT}<think>{{r</think>b{eos}}}"
    )


def test_a_turn_ends_with_the_next_role_where_that_is_the_stop_token():
    glm = encoder(chats.OPEN_ENDED, ["<|end|>", "<|user|>", "<|observation|>"])
    assert marked(glm, messages=[user("a"), CALL, RESULT, assistant("b")]) == [
        "<|user|>a<|assistant|>{</think><call>add</call><|observation|>}4<|assistant|>{</think>b<|user|>}"
    ]


def test_a_header_that_was_not_asked_for_is_not_learnt():
    eager = encoder(chats.CHATML.replace("if add_generation_prompt", "if true"))
    assert marked(eager, messages=[user("a"), assistant("b")]) == [
        "<|start|>user\na<|end|>\n<|start|>assistant\n{b<|end|>}"
    ]


def test_reasoning_that_the_template_drops_is_refused():
    r1 = encoder(chats.CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    for turn in assistant("<think>r</think>b"), assistant("b", reasoning_content="r"), assistant("b", reasoning="r"):
        with pytest.raises(ValueError, match="ignores the reasoning of message 1"):
            r1.sequences({"messages": [user("a"), turn]})
    row = {"messages": [user("a"), assistant("<think>r</think>b")]}
    assert r1.sequences(row | {"chat_template_kwargs": {"enable_thinking": False}})
    with pytest.raises(ValueError, match="ignores the reasoning"):
        r1.sequences(row | {"chat_template_kwargs": {"add_vision_id": False}})
    assert marked(r1, messages=[user("a"), assistant("<think>\n</think>b")])[0].endswith("{b<|end|>}")
    assert "{<think>r</think>b" in marked(encoder(), messages=[user("a"), assistant("<think>r</think>b")])[0]


def test_reasoning_that_would_follow_an_empty_block_is_refused():
    with pytest.raises(ValueError, match="use reasoning_content"):
        marked(encoder(None, [deepseek_v4.EOS], "tiny-v4"), messages=[user("a"), assistant("<think>r</think>b")])


def test_a_turn_that_cannot_be_found_is_refused():
    with pytest.raises(ValueError, match="cannot find where message 2 starts"):
        encoder(chats.SHIFTING).sequences({"messages": [{"role": "system", "content": "s"}, user("a"), assistant("b")]})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt": "A:", "completion": " Paris"}, "<s>A:{ Paris<|end|>}"),
        ({"prompt": "A: ", "completion": "Paris<|end|>"}, "<s>A: {Paris<|end|>}"),  # " P" is one token
        ({"prompt": "A:", "completion": "", "messages": None}, "<s>A:{<|end|>}"),
        ({"text": "a\u2028b"}, "<s>{a\u2028b<|end|>}"),
        ({"input_ids": [1, 0, 2]}, "<s>{<|start|><|end|>}"),
        ({"input_ids": [1, 0, 2], "labels": [-100, -100, 2], "attention_mask": [1, 1, 1]}, "<s><|start|>{<|end|>}"),
        ({"prompt": [1, 0], "completion": [0]}, "<s><|start|>{<|start|>}"),
        ({"prompt": [user("a")], "completion": "\nb"}, "<|start|>user\na<|end|>\n<|start|>assistant\n{\nb<|end|>}"),
        (
            {"prompt": [user("a"), assistant("b")], "completion": [assistant("c")]},
            "<|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n<|start|>assistant\n{c<|end|>}",
        ),
    ],
)
def test_each_form_of_row(fields, expected):
    assert marked(encoder(), **fields) == [expected]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [user("a")]}, "no assistant turn"),
        ({"messages": [assistant("a")]}, "starts with an assistant"),
        ({"messages": [user("a"), "b"]}, "message 1 .* needs a role"),
        ({"messages": [user("a"), {"role": "Assistant", "content": "b"}]}, "message 1 .* the role 'Assistant'"),
        ({"messages": [{"role": "human", "content": "a"}]}, "message 0 .* the role 'human'"),
        ({"messages": [user("a"), assistant(3)]}, "message 1 .* text"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "0 or 1"),
        ({"messages": [user("a"), assistant("b")], "tools": "[]"}, "tools must be a list"),
        ({"messages": "a"}, "a list of messages"),
        ({"prompt": "a"}, "no completion"),
        ({"prompt": "a", "completion": [1]}, "both be text"),
        ({"text": ""}, "text is empty"),
        ({"text": "\ud800"}, "not valid Unicode"),
        ({"text": "a" * 49}, "51 tokens, and --max-length is 50"),
        ({"input_ids": [1]}, "no token to learn"),
        ({"input_ids": [1, True]}, "integer token ids"),
        ({"input_ids": [1, 2**70]}, "out of range"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "not shifted"),
        ({"input_ids": [1, 2], "attention_mask": [1, 0]}, "remove any padding"),
    ],
)
def test_bad_rows(fields, message):
    with pytest.raises(ValueError, match=message):
        encoder(max_length=50).sequences(fields)


def test_text_with_a_bos_of_its_own_gets_no_second_one():
    own = encoder()
    for fields in {"text": "<s>ab"}, {"prompt": "<s>a", "completion": "b"}:
        assert list(own.sequences(fields)[0].ids) == [*own.model.tokenizer.encode("ab"), 2]
    assert list(own.prompt({"prompt": "<s>ab"}, 1)) == own.model.tokenizer.encode("ab")
    assert list(own.prompt({"input_ids": [1, 1, 5]}, 1)) == [1, 1, 5]


def test_a_prompt_leaves_out_the_reference_answer_and_room_for_the_rollout():
    chat = encoder(max_length=50)
    prompt = chat.prompt({"messages": [user("a"), assistant("b")]}, 8)
    assert chat.model.tokenizer.decode(list(prompt)) == "<|start|>user\na<|end|>\n<|start|>assistant\n"
    with pytest.raises(ValueError, match="3 tokens and --max-tokens 48"):
        chat.prompt({"input_ids": [1, 2, 3]}, 48)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [user("2+2"), CALL]}, "ignores the tool_calls"),
        ({"messages": [user("hi"), assistant([{"type": "text", "content": "yo"}])]}, "must have text"),
        ({"prompt": [1, 2], "completion": [3, 4], "completion_mask": [1, 0]}, "completion_mask is not read"),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "position_ids is not read"),
        ({"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}, "seq_lengths is not read"),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused(fields, message):
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    with pytest.raises(ValueError, match=message):
        encoder(template).sequences(fields)

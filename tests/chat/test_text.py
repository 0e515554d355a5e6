import random
from dataclasses import replace

import pytest

import samebits
from samebits.chat import deepseek_v4
from samebits.chat.prompt import encode
from samebits.chat.text import TextStream

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = samebits.Sampling(max_tokens=24, temperature=0)


@pytest.fixture(scope="module")
def model(smollm):
    return samebits.load(smollm, device="cpu")


def pieces(tokenizer, ids, stops=()):
    stream, out = TextStream(tokenizer, tokenizer.encode("Say:"), stops), []
    for token in ids:
        out.append(stream.push(token))
        if stream.stopped:
            break
    return [*out, stream.flush()]


def test_a_character_is_never_split(model):
    text = " naïve 🧑‍🚀 漢字 [bold]x[/bold] , ok"
    assert "".join(pieces(model.tokenizer, model.tokenizer.encode(text))) == text


def test_random_tokens_stream_to_what_decoding_them_gives(model):
    rng = random.Random(0)
    for _ in range(200):
        ids = [rng.randrange(rng.choice([260, 49152])) for _ in range(12)]
        assert "".join(pieces(model.tokenizer, ids)) == model.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("stops", "expected"), [(["o th"], "one tw"), (["four!"], "one two three four"), (["three", "wo t"], "one t")]
)
def test_no_part_of_a_stop_string_is_given_out(model, stops, expected):
    assert "".join(pieces(model.tokenizer, model.tokenizer.encode("one two three four"), stops)) == expected


def test_a_chat_is_answered_and_stops(model):
    engine = samebits.Engine(model)
    answer, cut = engine.generate([QUESTION] * 2, [GREEDY, replace(GREEDY, stop="Par")])
    assert "Paris" in answer.text
    assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", 2)
    assert (cut.text, cut.finish_reason) == (answer.text.split("Par")[0], "stop")


def test_a_stop_string_may_be_a_special_token(model):
    assert "".join(pieces(model.tokenizer, model.tokenizer.encode("one<|im_end|>two"), ["<|im_end|>"])) == "one"


def test_a_model_without_a_template_uses_its_familys_encoder(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "chat_template", None)
    monkeypatch.setattr(model, "chat", "deepseek_v4")
    text = model.tokenizer.decode(encode(model, QUESTION, "prompt", template={"thinking": False}))
    assert text == deepseek_v4.render(QUESTION, thinking=False)


def test_messages_are_encoded_as_transformers_does(model):
    expected = model.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    in_parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert encode(model, QUESTION, "prompt") == encode(model, in_parts, "prompt") == expected


def test_tools_reach_a_template_that_takes_them_and_are_refused_otherwise(model, monkeypatch):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    with pytest.raises(ValueError, match="no place for tools"):
        encode(model, QUESTION, "prompt", tools)
    monkeypatch.setattr(model.tokenizer, "chat_template", "{{ tools | tojson }}{{ messages[0].content }}")
    assert "weather" in model.tokenizer.decode(encode(model, QUESTION, "prompt", tools))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"content": "x"}], "needs a role"),
        ([{"role": "user", "content": [{"type": "image"}]}], "must have text"),
        ("\ud800", "Unicode"),
    ],
)
def test_a_bad_prompt_is_named(model, prompt, message):
    with pytest.raises(ValueError, match=message):
        encode(model, prompt, "prompt")

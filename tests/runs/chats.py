"""A small tokenizer, and chat templates with the habits of published ones."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from samebits.chat import deepseek_v4

_TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}</call>{% endfor %}"
CHATML = (
    _TOOLS + "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# As Qwen3's: only the last turn keeps its reasoning.
FORGETFUL = CHATML.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)
# As GLM's: no end-of-turn token, and a prompt that opens a block which a turn without reasoning lacks.
OPEN_ENDED = (
    "{% for m in messages %}{{ {'user': '<|user|>', 'tool': '<|observation|>', 'assistant': '<|assistant|></think>'}"
    "[m.role] }}{{ m.content }}" + _CALLS + "{% endfor %}{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)
# As Mistral's: the system's text goes with the user's only while that is the last message.
SHIFTING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)


def tokenizer(template=CHATML):
    """Bytes, and merges that can straddle the start of a turn or of a completion. Ids 1 and 2 are BOS and EOS."""
    merges = [("Ċ", "Ċ"), ("Ġ", "P")]
    names = ["<|start|>", "<s>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens([*names[:3], "<|user|>", "<|observation|>", "<|assistant|>", deepseek_v4.EOS])
    core.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<|end|>", chat_template=template)

"""Tiny checkpoints, as transformers writes them."""

import copy
import json

import torch
import transformers

from samebits.checkpoint.builtin import BUILTIN

VISION = {"hidden_size": 48, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save(folder, name, vision=False, save_options=(), **changes):
    """A float32 model like the built-in `name`, with uneven norms and biases. Returns transformers' own."""
    options = {**copy.deepcopy(BUILTIN[name]), **changes}
    if vision:
        config = transformers.AutoConfig.for_model(
            "minimax_m3_vl", text_config=options, vision_config=dict(VISION), projector_hidden_size=16
        )
        oracle = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        oracle = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**options))
    for key, tensor in oracle.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.random_(options["n_routed_experts"])
        elif tensor.ndim == 1 and ("hc" in key or "sinks" in key):
            tensor.normal_()
        else:
            noise = torch.randn_like(tensor)
            tensor.copy_(
                tensor + 0.2 * noise if tensor.ndim == 1 else noise * tensor.shape[-1] ** -0.5 * (1 + ("head" in key))
            )
    for key, module in oracle.named_modules():
        if key.endswith("_a_layernorm"):  # transformers ignores the config's eps here
            module.variance_epsilon = options.get("rms_norm_eps", oracle.config.rms_norm_eps)
    oracle.save_pretrained(folder, **dict(save_options))
    return oracle.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))

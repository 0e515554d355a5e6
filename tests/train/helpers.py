import torch

import samebits
from tests.helpers import assert_same_bits, random_prompts

EVERYTHING = ("attention", "mlp", "shared_experts", "experts", "head")
USUAL = {"lr": 3e-3, "recompute": True}  # tiny models on CPU would recompute nothing


def started(model, lora=None, **options):
    """A trainer whose B is not zero, so that A has a gradient too."""
    if options.get("name", "default") in model.adapters:
        model.unload_adapter(options.get("name", "default"))
    trainer = samebits.Trainer(model, lora or samebits.LoRA(4, 6.0, EVERYTHING), **{**USUAL, **options})
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in trainer.adapter.weights.items():
            if "lora_B" in name:
                weight.copy_(torch.randn(weight.shape, generator=generator) * 0.05)
    return trainer


def examples(lengths, scale=1.0):
    generator = torch.Generator().manual_seed(2)
    weights = [torch.rand(length - 1, generator=generator).sub(0.3).relu() * scale for length in lengths]
    return [
        samebits.Example(ids, weight, 1.0 + 0.25 * (i % 2))
        for i, (ids, weight) in enumerate(zip(random_prompts(lengths), weights, strict=True))
    ]


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for name in expected:
        assert_same_bits(got[name], expected[name])

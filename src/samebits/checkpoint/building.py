"""From the contents of a config.json to a model with no values yet."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from samebits.checkpoint import tensors
from samebits.checkpoint.files import CheckpointError, Stored
from samebits.checkpoint.quantization import Quantization, published_storage, read_quantization
from samebits.layers.storage import Storages
from samebits.layers.weights import META, Packing
from samebits.models import FAMILIES, Family, Model
from samebits.models.config import Config
from samebits.numerics import Numerics
from samebits.parallel import Mesh


def configure(options: dict[str, Any]) -> tuple[Family, Config]:
    """The family and text config for the contents of a config.json."""
    model_type, architectures = options.get("model_type"), options.get("architectures") or []
    family = FAMILIES.get(str(model_type))
    if family is None or (architectures and architectures[0] not in family.architectures):
        known = ", ".join(dict.fromkeys(each.architectures[0] for each in FAMILIES.values()))
        named = f"{architectures[0]} " if architectures else ""
        raise CheckpointError(f"unknown architecture {named}(model_type {model_type!r}); supported: {known}")
    try:
        return family, family.configure(copy.deepcopy(options))
    except Exception as error:  # transformers' validators raise types of their own
        raise CheckpointError(f"config.json: {' '.join(str(error).split())}") from error


def usual_numerics(family: Family, quantization: Quantization) -> Numerics:
    numerics = family.official if quantization.method else Numerics()
    return replace(numerics, activations="fp8" if quantization.dynamic else None)


def build(
    family: Family,
    config: Config,
    dtype: torch.dtype,
    numerics: Numerics,
    device: torch.device | str,
    storages: Storages | None = None,
    mesh: Mesh | None = None,
) -> Model:
    """With unfilled weights."""
    try:
        with torch.device(device):
            model = family.build(config, dtype, numerics)
    except ValueError as error:
        raise CheckpointError(f"config.json: {error}") from error
    if mesh is not None and not mesh.world.alone:
        model.shard(mesh, build(family, config, dtype, numerics, "meta"))
    try:
        model.allocate(storages or {})
    except ValueError as error:
        raise CheckpointError(str(error)) from error
    model.numerics, model.chat, model.model_type = numerics, family.chat, family.model_types[0]
    return model


def check_shapes(model: Model, device: torch.device) -> None:
    if device.type != "cpu":
        for op in model.ops:
            op.check_gpu()


def plan_reading(
    family: Family, config: Config, stored: Mapping[str, Stored], quantization: Quantization
) -> tensors.Plan:
    """A stored head is used even if the config ties it, as it may have been trained apart: this unties `config`."""
    config.tie_word_embeddings &= not tensors.has_head(stored)
    return tensors.match(
        build(family, config, torch.bfloat16, Numerics(), "meta"), family, config, stored, quantization
    )


def outline(options: dict[str, Any], numerics: Numerics | None, mesh: Mesh) -> Model:
    """On the meta device, what a GPU would hold of a published checkpoint with this config."""
    (family, config), quantization = configure(options), read_quantization(options)
    settings = family, config, torch.bfloat16, (numerics := numerics or usual_numerics(family, quantization)), META
    storages = {name: published_storage(options, name) for name in build(*settings).slots(Packing())}
    if numerics.activations:
        storages = {name: quantization.with_inputs(storage) for name, storage in storages.items()}
    check_shapes(model := build(*settings, storages, mesh), META)
    return model

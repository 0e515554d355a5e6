"""`samebits.load`."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits.checkpoint import peft, tensors
from samebits.checkpoint.adapters import attach, fit, read_adapter
from samebits.checkpoint.building import build, check_shapes, configure, plan_reading, usual_numerics
from samebits.checkpoint.builtin import BUILTIN, is_builtin
from samebits.checkpoint.devices import choose_device, choose_dtype
from samebits.checkpoint.drawing import draw, drawn_packing
from samebits.checkpoint.files import CheckpointError, Files
from samebits.checkpoint.quantization import published_storage, read_quantization
from samebits.layers.storage import Storages
from samebits.models import Model
from samebits.numerics import Numerics
from samebits.parallel import Mesh, Parallel, connect


@torch.inference_mode(False)
def load(
    source: str | Path,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    numerics: Numerics | None = None,
    adapter: str | Path | None = None,
    parallel: Parallel | Mesh | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a folder, a model on the Hugging Face Hub, or a built-in random model such as `tiny-m3`.

    `device` defaults to the GPU if there is one. `dtype` defaults to the checkpoint's, except that a GPU runs a
    float32 checkpoint in bfloat16. `adapter` is a LoRA adapter in PEFT's format. `numerics` defaults to what that was
    trained under, else to the family's official rounding if the checkpoint is quantized, else to none.
    `trust_remote_code` lets a tokenizer run the checkpoint's own code. Quantized matrices stay packed.
    With `parallel`, every rank of the job calls this, and reads its own share.
    """
    if not isinstance(parallel, Parallel | Mesh | None):
        raise ValueError(f"parallel must be a samebits.Parallel, not {parallel!r}")
    place = choose_device(device, parallel.layout if isinstance(parallel, Mesh) else parallel)
    mesh = connect(parallel, place) if isinstance(parallel, Parallel) else parallel or Mesh()
    files = mesh.together(lambda: None if is_builtin(source) else Files(source, revision, trust_remote_code))
    if files and files.has(peft.CONFIG) and not files.has("config.json"):
        raise CheckpointError(f"{source} holds an adapter; load its base model, and give this as the adapter")
    options = mesh.together(lambda: BUILTIN[str(source)] if files is None else files.json("config.json"))
    (family, config), quantization = configure(options), read_quantization(options)
    precision = choose_dtype(dtype, options, place)

    chosen = numerics is not None
    saved = mesh.together(lambda: None if adapter is None else read_adapter(adapter))
    numerics = numerics or (saved and saved.numerics) or usual_numerics(family, quantization)
    if not isinstance(numerics, Numerics):
        raise ValueError(f"numerics must be a samebits.Numerics, not {numerics!r}")

    whole = build(family, config, precision, numerics, "meta")  # a bad config is refused before weights are fetched
    if chosen and numerics.index and not any(op.keeps for op in whole.ops):
        raise ValueError(f"numerics has index={numerics.index!r}, but this model has no indexer")
    check_shapes(whole, place)

    def check_share(storages: Storages) -> None:
        check_shapes(build(family, config, precision, whole.numerics, "meta", storages, mesh), place)

    if not mesh.world.alone:
        mesh.check_same(lambda: (options, precision, numerics, adapter is None), "model, dtype, numerics and adapter")
        mesh.together(partial(check_share, {}))
    if saved is not None:
        fit(saved, whole)

    storages: Storages = {}
    if files is None:
        packing = drawn_packing(str(source), family)
        storages = {name: x for name in whole.slots(packing) if (x := published_storage(options, name))}
    elif place.type != "meta":
        tokenizer, stored = mesh.together(lambda: (files.tokenizer(trust_remote_code), files.tensors()))
        plan = plan_reading(family, config, stored, quantization)
        storages = {name: layout.storage for name, layout in plan.layouts.items() if layout.storage}
    if numerics.activations:
        rounding = {name: quantization.with_inputs(storage) for name, storage in storages.items()}
        unread = files is not None and place.type == "meta"
        if rounding == storages and not (unread and (quantization.dynamic or quantization.fp4)):
            problem = "activations='fp8', but this model has no FP8, MXFP8 or MXFP4 matrix"
            if chosen:
                raise ValueError(f"numerics has {problem}")
            if saved and saved.numerics:
                warnings.warn(f"{adapter} was trained with {problem}", stacklevel=2)
            numerics = replace(numerics, activations=None)
        storages = rounding

    if storages:
        mesh.together(partial(check_share, storages))
    model = build(family, config, precision, numerics, place, storages, mesh)
    model.source, model.options = str(source), dict(options)
    model.folder = None if files is None else files.folder.absolute()
    if place.type == "meta":
        return model
    if files is None:
        for name, slot in model.slots(packing).items():
            slot.fill(draw(str(source), name, slot.shape, place))
    else:
        mesh.together(lambda: tensors.fill(model, plan, stored))
        model.tokenizer = tokenizer
    model.stop_tokens = _stop_tokens(files, options, model.tokenizer)
    if saved is not None:
        attach(model, saved)
    return model


def _stop_tokens(files: Files | None, options: dict[str, Any], tokenizer: Any) -> frozenset[int]:
    generation = files.json("generation_config.json") if files and files.has("generation_config.json") else {}
    named = [each.get("eos_token_id") for each in (generation, options, options.get("text_config") or {})]
    found: Any = next((ids for ids in (*named, getattr(tokenizer, "eos_token_id", None)) if ids is not None), [])
    return frozenset(found if isinstance(found, list) else [found])

"""Loading a draft model: the one in a model's own checkpoint, or one from a folder."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from samebits.checkpoint import tensors
from samebits.checkpoint.building import configure
from samebits.checkpoint.draft_config import read_draft_config, read_taps
from samebits.checkpoint.drawing import draw, drawn_packing
from samebits.checkpoint.files import CheckpointError, Files, Stored
from samebits.checkpoint.quantization import Quantization, published_storage, read_quantization
from samebits.layers.storage import Storages
from samebits.models import Family, Model, deepseek_v3, deepseek_v4
from samebits.models.checks import check_count
from samebits.models.drafts import Draft
from samebits.models.drafts.dspark import DenseDSpark, HyperDSpark
from samebits.models.drafts.eagle import Eagle
from samebits.models.drafts.mtp import HyperMtp, LatentMtp
from samebits.models.family import Spelling

_BARE = (r"^model\.", "")


@dataclass(frozen=True)
class _Moved(Spelling):
    """With further substitutions, which may change numbers."""

    moves: Sequence[tuple[str, str]] = ()

    def __call__(self, name: str) -> str:
        name = super().__call__(name)
        for pattern, replacement in self.moves:
            name = re.sub(pattern, replacement, name)
        return name


class Recipe(NamedTuple):
    build: Callable[[], Draft]  # on the default device
    family: Family  # with the draft's spellings, and the tensors that it leaves unread
    quantization: Quantization

    def plan(self, stored: Mapping[str, Stored]) -> tensors.Plan:
        with torch.device("meta"):
            return tensors.match(self.build(), self.family, None, stored, self.quantization)


@torch.inference_mode(False)
def load_mtp(model: Model) -> Draft:
    """A built-in model gets a random one."""
    with _named(f"the draft in {model.source}"):
        if model.folder is not None:
            stored = Files(model.folder).tensors()
            return _read(own_recipe(model, stored), stored, model)
        recipe = own_recipe(model, None)
        packing = drawn_packing(model.source, recipe.family)
        with torch.device("meta"):
            names = recipe.build().slots(packing)
        draft = _allocated(recipe, {name: published_storage(model.options, name) for name in names}, model)
        for name, slot in draft.slots(packing).items():
            slot.fill(draw(model.source, f"mtp.{name}", slot.shape, model.device))
        return draft


@torch.inference_mode(False)
def load_draft(source: str | Path, model: Model) -> Draft:
    """From a folder or the Hugging Face Hub."""
    with _named(f"the draft {source}"):
        files = Files(source)
        recipe, stored = _folder_recipe(model, files)
        return _read(recipe, stored, model)


@contextlib.contextmanager
def _named(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"{what}: {error}") from error


def _allocated(recipe: Recipe, storages: Storages, model: Model) -> Draft:
    if model.numerics.activations and recipe.quantization.method:
        storages = {name: recipe.quantization.with_inputs(storage) for name, storage in storages.items()}
    with torch.device(model.device):
        draft = recipe.build()
    for op in draft.ops:
        op.allocate(storages, model.device)
        if model.device.type != "cpu":
            op.check_gpu()
    return draft


def _read(recipe: Recipe, stored: Mapping[str, Stored], model: Model) -> Draft:
    plan = recipe.plan(stored)
    draft = _allocated(recipe, {name: each.storage for name, each in plan.layouts.items() if each.storage}, model)
    tensors.fill(draft, plan, stored)
    return draft


def _respelled(family: Family, spellings: Sequence[Spelling], skipped: str) -> Family:
    return replace(family, spellings=spellings, skipped=lambda config: skipped)


def own_recipe(model: Model, stored: Mapping[str, Stored] | None) -> Recipe:
    """The tensors decide, since configs promise layers that checkpoints lack."""
    family, config = configure(model.options)
    build: Callable[[], Draft] | None = None
    if family in deepseek_v3.FAMILIES:
        scope, build = f"model.layers.{len(model.blocks)}.", partial(LatentMtp, model, family, config)
        moves = [(r"model\.norm", "model.shared_head.norm"), (r"model\.(layers\.0\.)?", scope)]
        own, unread = rf".*{re.escape(scope)}", r".*\.(embed_tokens|shared_head\.head|rotary_emb)\..*"
        spellings = family.spellings
    elif family is deepseek_v4.FAMILY:
        own, unread, last = r"mtp\.0\.", r".*\.(confidence_head|embed|emb|head)\..*", 0
        build, spellings = partial(HyperMtp, model, family, config), family.spellings[:1]
        if stored is not None and "mtp.0.main_norm.weight" in stored:
            own, last = r"mtp\.", max(int(found[1]) for name in stored if (found := re.match(r"mtp\.(\d+)\.", name)))
            build = partial(HyperDSpark, model, family, config, last + 1, read_taps(model.options, len(model.blocks)))
        moves = [(r"^layers\.", "mtp."), ("^main_", "mtp.0.main_"), (r"^(?!mtp\.)", f"mtp.{last}.")]
    if build is None or (stored is not None and not any(re.match(own, name) for name in stored)):
        raise ValueError("the checkpoint has no MTP or DSpark layers; use 'ngram', or a draft model's folder")
    moved = [_Moved(each.renames, each.packing, each.scales, moves) for each in spellings]
    family = _respelled(family, moved, rf"(?!{own}).*|{unread}") if stored is not None else family
    return Recipe(build, family, read_quantization(model.options))


def _folder_recipe(model: Model, files: Files) -> tuple[Recipe, dict[str, Stored]]:
    given = files.json("config.json")
    try:
        block, family, config, options = read_draft_config(given)
    except Exception as error:  # transformers' validators raise types of their own
        raise ValueError(f"config.json: {' '.join(str(error).split())}") from error
    made_for = config.vocab_size, options.get("target_hidden_size") or config.hidden_size
    if made_for != (found := (model.vocab_size, configure(model.options)[1].hidden_size)):
        raise ValueError(f"it was made for a vocabulary and hidden size of {made_for}, and the model has {found}")
    tokens = check_count(options.get("draft_vocab_size") or model.vocab_size, "draft_vocab_size")
    taps, quantization = read_taps(options, len(model.blocks), usual=not block), read_quantization(given)
    stored = files.tensors()  # which may download them
    embeds, head = (any(name in each for each in stored) for name in ("embed_tokens.", "lm_head."))
    if not ((head or tokens == model.vocab_size) and (config.hidden_size == found[1] or (embeds and head))):
        raise ValueError("its sizes differ from the model's, so it needs its own lm_head, or embed_tokens too")

    def build() -> Draft:
        draft = (DenseDSpark if block else Eagle)(model, family, config, options, taps)
        draft.own_vocabulary(embeds, tokens * head)
        return draft

    renamed = [[_BARE], [_BARE, (r"^layers\.0\.", "midlayer.")], [_BARE, (r"^markov_head\.", "")], []]
    unread = r"(model\.)?(t2d|d2t|confidence_(head|proj)\..*|.*\.rotary_emb\.inv_freq)"
    return Recipe(build, _respelled(family, [_Moved(moves=moves) for moves in renamed], unread), quantization), stored

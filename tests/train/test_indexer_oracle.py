"""The indexer's loss and its gradients, for whole models, against a formula over transformers' modules in float64."""

import sys

import pytest
import torch

import samebits
from samebits import IndexerLoss, LoRA, Numerics
from tests.helpers import assert_near
from tests.saved import save
from tests.train.helpers import examples, started
from tests.train.test_oracle import merged


def block_scores(indexer, attention, x, rope):
    """M3: `[groups, queries, tokens]`."""
    q, k = (
        norm(project(x).unflatten(2, (-1, indexer.head_dim))).transpose(1, 2)
        for project, norm in [(indexer.q_proj, indexer.q_norm), (indexer.k_proj, indexer.k_norm)]
    )
    q, k = sys.modules[indexer.__module__].apply_rotary_pos_emb(q, k, *rope)
    return (q @ k.mT)[0] * indexer.head_dim**-0.5


def token_scores(indexer, attention, x, rope):
    """GLM: `[1, queries, tokens]`."""
    q = indexer.wq_b(attention.q_a_layernorm(attention.q_a_proj(x)).detach()).unflatten(2, (indexer.n_heads, -1))
    k, n = indexer.k_norm(indexer.wk(x))[:, :, None], indexer.qk_rope_head_dim
    turned = sys.modules[indexer.__module__].apply_rotary_pos_emb_interleave(
        q[..., :n], k[..., :n], *rope, unsqueeze_dim=2
    )
    q, k = (torch.cat([first, whole[..., n:]], 3)[0] for first, whole in zip(turned, (q, k), strict=True))
    products = torch.einsum("qhd,kd->qhk", q, k[:, 0]).relu() * q[0].numel() ** -0.5
    return torch.einsum("qh,qhk->qk", indexer.weights_proj(x)[0], products)[None]


def entry_scores(indexer, attention, x, rope):
    """V4: `[1, queries, entries]`, as its own scorer gives them."""
    found, latent = [], attention.q_a_norm(attention.q_a_proj(x)).detach()
    with indexer.scorer.register_forward_hook(lambda module, inputs, scores: found.append(scores)):
        indexer(x, latent, torch.arange(x.shape[1])[None], None, 0)
    return found[0]


def divergences(oracle, weights, ids, student):
    """For each layer with an indexer, the KL of each query that reads one of its entries."""
    found = []

    def hook(attention, args, kwargs, output):
        indexer = getattr(getattr(attention, "compressor", attention), "indexer", None)
        if indexer is not None:
            x = (args[0] if args else kwargs["hidden_states"]).detach()
            scores = student(indexer, attention, x, kwargs["position_embeddings"])
            # The attention's own weights: V4's entries come last, and its window and sink are in the softmax.
            teacher = output[1][0, :, :, output[1].shape[3] - scores.shape[2] :].detach()
            teacher = teacher.unflatten(0, (len(scores), -1)).sum(1)
            teacher, scores = (each[:, teacher[0].any(1)] for each in (teacher, scores))
            teacher, read = teacher / teacher.sum(2, keepdim=True), teacher > 0
            learnt = scores.masked_fill(~read, -torch.inf).log_softmax(2).where(read, 0)
            found.append((teacher.xlogy(teacher) - teacher * learnt).sum(2).mean(0))

    hooks = [layer.self_attn.register_forward_hook(hook, with_kwargs=True) for layer in oracle.model.layers]
    torch.func.functional_call(oracle, weights, torch.tensor([ids]), {"use_cache": False})
    for each in hooks:
        each.remove()
    return torch.stack(found)


@pytest.mark.parametrize(("warmup", "more"), [(False, ()), (False, ("indexer",)), (True, ())])
@pytest.mark.parametrize(
    ("name", "student"), [("tiny-m3", block_scores), ("tiny-glm", token_scores), ("tiny-v4", entry_scores)]
)
def test_the_indexers_loss_and_gradients_match_float64(tmp_path, name, student, warmup, more):
    torch.manual_seed(0)
    oracle = save(tmp_path, name).double()
    oracle.set_experts_implementation("eager")
    oracle.set_attn_implementation("eager")
    for module in oracle.modules():
        for key in {"index_topk", "topk_blocks"} & vars(module).keys() if warmup else ():
            setattr(module, key, 1 << 20)
    model, batch = samebits.load(tmp_path, device="cpu", numerics=Numerics(span=128)), examples([150, 3, 5, 10])
    loss = IndexerLoss(weight=3.0, warmup=warmup)
    trainer = started(model, LoRA(4, 6.0, ("attention", *more)), indexer_loss=loss, micro_batch_tokens=128)
    trainer.forward_backward(batch[:2])
    trainer.forward_backward(batch[2:])

    leaves = {key: weight.double().requires_grad_("indexer" in key) for key, weight in trainer.weights().items()}
    weights = merged(oracle, leaves, 1.5) | {key: leaf for key, leaf in leaves.items() if "lora_" not in key}
    expected = (
        torch.cat([divergences(oracle, weights, each.token_ids[:-1], student) for each in batch], 1).mean(1).sum()
    )
    (3 * expected).backward()
    gradients = trainer.gradients()
    for key, leaf in leaves.items():
        if leaf.requires_grad:
            assert_near(gradients[key], leaf.grad, 1e-4)
    assert trainer.step().indexer_loss == pytest.approx(expected.item(), rel=1e-5)

"""The ops. A row's result never depends on the other rows of the call.

Each module holds an op's contract and its PyTorch reference, which runs on CPU tensors. `kernels/` holds the Triton
kernels, which run on GPU tensors.
"""

from samebits.ops.activation import Gate
from samebits.ops.attend import attention, block_sparse_attention
from samebits.ops.block_loss import block_loss
from samebits.ops.compressor import compress
from samebits.ops.exact import ExactSum
from samebits.ops.formats import Format, Packed, pack, unpack
from samebits.ops.gumbel import Filters, sample
from samebits.ops.hyper import Hyper, hyper_read, hyper_write
from samebits.ops.index import block_scores
from samebits.ops.latent import Keys, token_sparse_attention
from samebits.ops.lightning import select_tokens, token_scores
from samebits.ops.lightning_loss import lightning_loss
from samebits.ops.lora import Lora
from samebits.ops.matmul import head_linear, linear
from samebits.ops.moe import experts
from samebits.ops.norm import add_norm
from samebits.ops.paging import Paging, page_size
from samebits.ops.quantized import Quantized
from samebits.ops.rope import HeadNorm, Heads, Rope, norm_rope_store
from samebits.ops.rounding import Rounded
from samebits.ops.routing import Routing, route
from samebits.ops.scaled import Blocks, dequantize
from samebits.ops.select import topk
from samebits.ops.softmax import linear_logprobs, logprobs
from samebits.ops.trellis import Trellis
from samebits.ops.trellis_moe import Situ, TrellisExperts, coupling_signs, trellis_experts

__all__ = [
    "Blocks",
    "ExactSum",
    "Filters",
    "Format",
    "Gate",
    "HeadNorm",
    "Heads",
    "Hyper",
    "Keys",
    "Lora",
    "Packed",
    "Paging",
    "Quantized",
    "Rope",
    "Rounded",
    "Routing",
    "Situ",
    "Trellis",
    "TrellisExperts",
    "add_norm",
    "attention",
    "block_loss",
    "block_scores",
    "block_sparse_attention",
    "compress",
    "coupling_signs",
    "dequantize",
    "experts",
    "head_linear",
    "hyper_read",
    "hyper_write",
    "lightning_loss",
    "linear",
    "linear_logprobs",
    "logprobs",
    "norm_rope_store",
    "pack",
    "page_size",
    "route",
    "sample",
    "select_tokens",
    "token_scores",
    "token_sparse_attention",
    "topk",
    "trellis_experts",
    "unpack",
]

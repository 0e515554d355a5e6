"""A decoder layer, in two phases."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from samebits.layers.attention import Attention
from samebits.layers.basic import Norm
from samebits.layers.batch import Batch, Stream


class Block(nn.Module):
    """`keys` writes the rows that other tokens read. Once that is done, `queries` can run on any subset of rows.

    `keys` also projects the queries, since one wide product is faster than two and gives the same bits.
    """

    def __init__(self, scope: str, norm: Callable[[str], Norm], attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(f"{scope}.input_layernorm"), attention
        self.mlp_norm, self.mlp = norm(f"{scope}.post_attention_layernorm"), mlp
        self.states = attention.states

    def keys(self, stream: Stream, batch: Batch) -> tuple[Stream, list[Tensor]]:
        x, residual = self.attention_norm(stream.branch, stream.residual)
        return stream._replace(branch=x, residual=residual), self.attention.keys(x, stream, batch)

    def queries(self, stream: Stream, queries: Sequence[Tensor], batch: Batch) -> Stream:
        x, residual = self.mlp_norm(self.attention.queries(queries, batch), stream.residual)
        return stream._replace(branch=self.mlp(x), residual=residual)

    def forward(self, stream: Stream, batch: Batch) -> Stream:
        return self.queries(*self.keys(stream, batch), batch)

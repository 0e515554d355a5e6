"""Arguments that commands share."""

from functools import partial
from typing import Annotated, Any, Literal

import typer

from samebits.checkpoint.builtin import BUILTIN
from samebits.numerics import Numerics
from samebits.parallel import layout

Source = Annotated[
    str, typer.Argument(metavar="MODEL", help=f"A folder, a Hugging Face id, or one of {', '.join(BUILTIN)}.")
]
Drafter = Annotated[
    str | None, typer.Option(help="Speculate with ngram, mtp or a draft model. The output stays the same.")
]

loading = partial(typer.Option, rich_help_panel="Loading")
_own = partial(loading, show_default="the checkpoint's")
Adapter = Annotated[
    str | None, loading(metavar="DIR", help="A LoRA adapter in PEFT's format: a folder or a Hugging Face id.")
]
Trust = Annotated[bool, loading("--trust-remote-code", help="Let the tokenizer run the checkpoint's own code.")]
Device = Annotated[str | None, loading(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one")]
Dtype = Annotated[Literal["bfloat16", "float16", "float32"] | None, _own(help="float32 is for CPU only.")]
_ANY = "Once --kv, --index or --activations is given, the other two default to none."
KvFormat = Annotated[Literal["none", "fp8"] | None, _own(help=f"How the KV cache is rounded. {_ANY}")]
IndexFormat = Annotated[Literal["none", "fp8", "mxfp4"] | None, _own(help="The same for indexers' queries and keys.")]
Activations = Annotated[Literal["none", "fp8"] | None, _own(help="The same for the inputs of quantized matrices.")]

_ranks = partial(typer.Option, rich_help_panel="Under torchrun")
Cp = Annotated[int, _ranks(help="Ranks that share the positions of a sequence.")]
Ep = Annotated[
    int | None, _ranks(help="Ranks over which the experts are spread.", show_default="1, or as many as tensor ranks")
]
Pp = Annotated[int, _ranks(help="Pipeline stages.")]
Tp = Annotated[int, _ranks(help="Ranks that share the outputs of each matrix.")]
Timeout = Annotated[float, _ranks(help="Seconds that a rank waits for another.")]
Transport = Annotated[
    layout.Transport | None, _ranks(help="gloo lets them share a GPU.", show_default="nccl; on CPU gloo")
]


def numerics(kv: str | None, index: str | None, activations: str | None) -> Numerics | None:
    options = {"kv": kv, "index": index, "activations": activations}
    given: dict[str, Any] = {name: value for name, value in options.items() if value not in (None, "none")}
    return None if set(options.values()) == {None} else Numerics(**given)

"""Arguments that commands share."""

from typing import Annotated

import typer

from samebits.checkpoint.builtin import BUILTIN

Source = Annotated[
    str, typer.Argument(metavar="MODEL", help=f"A folder, a Hugging Face id, or one of {', '.join(BUILTIN)}.")
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one")]
Dtype = Annotated[
    str | None, typer.Option(help="bfloat16, float16 or, on CPU, float32.", show_default="the checkpoint's")
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let the tokenizer run the checkpoint's own code.")]

"""`python -m benchmarks.perplexity [MODEL]`: what `samebits convert` costs in quality.

The text is the first chapter of Lewis Carroll's *Alice's Adventures in Wonderland* (1865), in the public domain.
"""

import argparse
import tempfile
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

import samebits
from samebits.checkpoint.conversion import convert

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    disable_progress_bars()
    source, text = parser.parse_args().model, Path(__file__).with_name("alice.txt").read_text("utf-8")
    print(f"{'weights':<9}{'inputs':<8}{'MB':>8}{'error':>8}{'tokens':>8}{'perplexity':>12}  {QUESTION[0]['content']}")
    for to in "bf16", "fp8", "mxfp8", "mxfp4":
        with tempfile.TemporaryDirectory() as scratch:
            report = convert(source, folder := Path(scratch, to), to)
            for inputs in (None,) if to == "bf16" else (None, "fp8"):
                model = samebits.load(folder, numerics=samebits.Numerics(activations=inputs))
                (scores,) = model.logprobs([model.tokenizer.encode(text)])
                engine = samebits.Engine(model, cache_tokens=1024)
                (answer,) = engine.generate([QUESTION], samebits.Sampling(max_tokens=12, temperature=0), progress=False)
                figures = f"{report.nbytes / 1e6:>8.0f}{report.share('error'):>8.1%}{len(scores):>8}"
                perplexity = float(scores.double().mean().neg().exp())
                print(f"{to:<9}{inputs or 'bf16':<8}{figures}{perplexity:>12.2f}  {answer.text!r}", flush=True)


if __name__ == "__main__":
    main()

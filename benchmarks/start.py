"""`python -m benchmarks.start MODEL`: from a new process to the first token, and what later lengths still compile.

With `TRITON_CACHE_DIR` at an empty folder, it shows a machine's first run.
"""

import random
import sys
import time

_last = time.perf_counter()


def _lap(what: str) -> None:
    global _last
    print(f"{what:<60}{time.perf_counter() - _last:8.2f} s", flush=True)
    _last = time.perf_counter()


def main() -> None:
    import triton

    import samebits

    loaded, dice = list[str](), random.Random(0)
    triton.knobs.compilation.listener = lambda src, **_: loaded.append(src.name)
    _lap("import")
    model = samebits.load(sys.argv[1])
    _lap("load")
    engine = samebits.Engine(model, cache_tokens=16384, max_running=16)

    def generate(lengths: list[int], tokens: int) -> None:
        prompts = [dice.choices(range(model.vocab_size), k=length) for length in lengths]
        engine.generate(prompts, samebits.Sampling(max_tokens=tokens, ignore_eos=True), progress=False)

    generate([40], 2)
    _lap(f"first two tokens: {len(loaded)} kernels")
    engine.warm_up()
    kernels, graphs = len(loaded), engine.stats.graph_captures
    _lap(f"warm_up: {kernels} kernels and {graphs} graphs in all")
    for _ in range(40):
        generate([int(4000 ** dice.random()) for _ in range(dice.randint(1, 9))], 3)
    _lap(f"40 random batches: {len(loaded) - kernels} kernels and {engine.stats.graph_captures - graphs} graphs more")
    print(*sorted(set(loaded[kernels:])))


main()

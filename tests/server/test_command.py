import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest
import tinker
from typer.testing import CliRunner

import samebits
from samebits.cli import app
from tests.helpers import random_prompts
from tests.server.live import wait_until
from tests.server.tinkering import KEY, datum

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@contextlib.contextmanager
def command(*arguments, launcher=()):
    """Yields the process, and a client for it."""
    line = [sys.executable, *launcher, "-m", "samebits", "serve", *arguments, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield process, http
        finally:
            process.terminate()


def refuses(http):
    try:
        http.get("/health")
    except httpx.TransportError:
        return True
    return False


def test_sigterm_lets_requests_end_and_aborts_those_that_take_too_long():
    with command("tiny-llama", "--drain-seconds", "2", "--cache-tokens", "16384") as (process, http):
        body = {"model": "tiny-llama", "prompt": [1], "ignore_eos": True, "stream": True}
        with (
            http.stream("POST", "/v1/completions", json=body | {"max_tokens": 8000}) as long,
            http.stream("POST", "/v1/completions", json=body | {"max_tokens": 40}) as short,
        ):
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: refuses(http))
            ends = [json.loads(each.read().split(b"\n\n")[-3][6:])["choices"][0] for each in (short, long)]
        assert [end["finish_reason"] for end in ends] == ["length", "abort"]
        assert process.wait(30) == 0


@pytest.mark.parametrize(
    "layout", ["--tp=2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("--ep=2", "--ep=1"))]
)
def test_two_ranks_serve_what_one_does(tmp_path, layout):
    model = samebits.load("tiny-m3", device="cpu")
    trainer = samebits.Trainer(model, samebits.LoRA(rank=2), lr=0.1)
    trainer.forward_backward([samebits.Example(token_ids=[3, 4, 5], weights=[1, 1])])
    trainer.step()
    trainer.save(tmp_path / "a")
    engine, prompts = samebits.Engine(model, cache_tokens=512), random_prompts([40, 7])
    options = ["tiny-m3", layout, "--cache-tokens=8192", f"--adapter-dir={tmp_path}", "--timeout=20"]
    with command(*options, launcher=TORCHRUN) as (job, http):
        long = {"prompt": [1], "ignore_eos": True, "stream": True, "max_tokens": 4000}
        with http.stream("POST", "/v1/completions", json=long):
            for path, status in (".", 400), ("a", 200):
                loaded = http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": path})
                assert loaded.status_code == status
            assert http.post("/v1/completions", json={"prompt": [1], "stop": "text"}).status_code == 400
            for name, adapter in ("tiny-m3", "base"), ("a", None):
                body = {"model": name, "prompt": prompts, "max_tokens": 4, "logprobs": 0}
                choices = http.post("/v1/completions", json=body).json()["choices"]
                settings = [samebits.Sampling(max_tokens=4, seed=each["seed"], adapter=adapter) for each in choices]
                expected = [each.logprobs.tolist() for each in engine.generate(prompts, settings)]
                assert [each["logprobs"]["token_logprobs"] for each in choices] == expected
        wait_until(lambda: 'kv_cache_usage_perc{model_name="tiny-m3"} 0.0\n' in http.get("/metrics").text)
        with http.stream("POST", "/v1/completions", json=long | {"max_tokens": 30}) as last:
            job.send_signal(signal.SIGTERM)
            assert b'"finish_reason":"length"' in last.read()
        job.wait(20)  # torchrun would wait for 30 seconds before it killed a rank


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--context-length", "9000"], "the model takes 8192"),
        (["--context-length", "100", "--cache-tokens", "32"], "the cache holds 32"),
        (["--api-key", ""], "empty"),
        (["--lora", "folder"], "NAME=DIR"),
        (["--lora", "a=./absent", "--device", "nowhere"], "absent is not a folder"),
        (["--context-length", "1"], "2 or more, not 1"),
        (["--tool-format", "xml"], "hermes"),
        (["--train", "unused", "--tp", "2"], "--ep"),
        (["--max-queue", "0"], "max_queue"),
    ],
)
def test_bad_options(arguments, words):
    with pytest.raises(ValueError, match=words):
        CliRunner().invoke(app, ["serve", "tiny-llama", "--port", "0", *arguments], catch_exceptions=False)


def test_a_busy_port_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(OSError, match="cannot listen"):
        CliRunner().invoke(app, ["serve", "no/model", "--port", str(busy.getsockname()[1])], catch_exceptions=False)


@pytest.mark.slow
def test_idle_ranks_outlast_their_timeout():
    with command("tiny-llama", "--tp=2", "--timeout=8", launcher=TORCHRUN) as (_, http):
        time.sleep(12)
        assert http.post("/v1/completions", json={"prompt": [1]}).status_code == 200


@pytest.mark.slow
def test_a_long_training_call_on_many_ranks_is_no_stall(tmp_path, monkeypatch):
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    options = "tiny-llama", f"--train={tmp_path}", "--cache-tokens=8192", "--stall-seconds=2"
    with (
        command(*options, launcher=TORCHRUN) as (_, http),
        tinker.ServiceClient(base_url=str(http.base_url), api_key=KEY) as client,
    ):
        trainer, statuses = client.create_lora_training_client("tiny-llama").result(), set()
        endless = {"prompt": [1], "ignore_eos": True, "stream": True, "max_tokens": 8000}
        with http.stream("POST", "/v1/completions", json=endless):
            output = trainer.forward_backward(list(map(datum, random_prompts([1000] * 48))), "cross_entropy")
            while not output.future().done():
                statuses.add(http.get("/health").status_code)
                time.sleep(0.1)
        assert (statuses, output.result().metrics["loss:sum"] > 0) == ({200}, True)


@pytest.mark.slow
def test_other_commands_import_no_web_library():
    check = (
        "import sys, samebits.cli; assert not {'fastapi', 'starlette', 'uvicorn', 'prometheus_client'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)

import asyncio
import collections
import gc
import json
import random
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import samebits
from samebits.server.openai.fields import Completion
from tests.helpers import random_prompts
from tests.server.conftest import events, metrics, talking_model
from tests.server.live import serving, wait_until

ENDLESS = {"prompt": [3, 4], "max_tokens": None, "ignore_eos": True}


def is_idle(live):
    stats, traffic = live.engine.stats, live.service.traffic
    return not (stats.running or stats.waiting or stats.pages_in_use or traffic.sequences or traffic.streaming)


def test_overload_at_ten_times_capacity(caplog):
    rng, statuses = random.Random(0), collections.Counter()

    async def user(http, prompt):
        body = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "stream": rng.random() < 0.5}
        habit, patience = rng.choice(["waits", "waits", "leaves", "garbles"]), rng.uniform(0, 0.3)
        for _ in range(2):
            try:
                async with asyncio.timeout(patience if habit == "leaves" else None):
                    sent = {"content": b'{"prompt": [1,'} if habit == "garbles" else {"json": body}
                    response = await http.post("/v1/completions", **sent)
            except TimeoutError:
                statuses["left"] += 1
                continue
            statuses[response.status_code] += 1
            if response.status_code == 200:
                last = events(response)[-1] if body["stream"] else response.json()
                assert last["choices"][0]["finish_reason"] == "length"

    async def crowd(url):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=url, timeout=120, limits=limits, trust_env=False) as http:
            await asyncio.gather(*(user(http, prompt) for prompt in random_prompts([30] * 160)))

    with serving(samebits.Engine(talking_model(), cache_tokens=320, max_running=8), max_queue=16) as live:
        asyncio.run(crowd(live.url))
        wait_until(lambda: is_idle(live))
        assert statuses.keys() == {200, 400, 429, "left"}
        found = metrics(live)
        assert found["samebits:overloads_total"] >= statuses[429]
        assert found["vllm:num_preemptions_total"] > 0 == found["vllm:kv_cache_usage_perc"]
        assert live.http.get("/health").status_code == 200
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_pages_and_the_place(live, stream):
    with serving(live.engine, max_queue=2) as live:
        request = live.http.build_request("POST", "/v1/completions", json=ENDLESS | {"stream": stream, "n": 2})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(request.content)}\r\n\r\n"
        before = live.engine.stats.generated_tokens
        with socket.create_connection((request.url.host, request.url.port)) as connection:
            connection.sendall(head.encode() + request.content)
            wait_until(lambda: live.engine.stats.running == 2)
            full = live.post("/v1/completions", prompt=[1])
            assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        wait_until(lambda: is_idle(live))
        assert live.engine.stats.generated_tokens - before < 4000


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_tokens_go_out_while_the_engine_steps_and_when_it_stops(live, monkeypatch, as_on_a_gpu):
    monkeypatch.setattr(live.engine._worker, "_asynchronous", as_on_a_gpu)
    assert live.post("/v1/completions", prompt=[1], max_tokens=2).status_code == 200
    with live.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line)
        assert [next(chunks)["choices"][0]["finish_reason"] for _ in range(3)] == [None] * 3
        live.engine.abort()
        assert next(filter(None, (chunk["choices"][0]["finish_reason"] for chunk in chunks))) == "abort"


def test_a_reader_that_stops_holds_no_pages_and_loses_nothing(live):
    body = ENDLESS | {"max_tokens": 150, "n": 8, "logprobs": 256, "return_tokens_as_token_ids": True, "stream": True}
    before = live.engine.stats.steps
    with live.http.stream("POST", "/v1/completions", json=body) as response:
        wait_until(lambda: live.engine.stats.steps > before and not live.engine.stats.pages_in_use)
        assert live.post("/v1/completions", prompt=[1], max_tokens=1).status_code == 200
        response.read()
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in events(response)) == 8 * 150


def test_metrics_count_what_was_served():
    with serving(samebits.Engine(talking_model(), cache_tokens=256)) as live:
        live.post("/v1/completions", prompt=[3] * 20, max_tokens=5, ignore_eos=True, n=2)
        wait_until(lambda: is_idle(live))
        found = metrics(live)
        assert 'kv_cache_size_tokens="256"' in live.http.get("/metrics").text
    names = "time_to_first_token", "inter_token_latency", "e2e_request_latency"
    assert [found[f"vllm:{name}_seconds_count"] for name in names] == [2, 8, 2]
    assert (found["vllm:generation_tokens_total"], found["vllm:prefix_cache_hits_total"]) == (10, 16)


def test_a_dead_engine_fails_health_and_one_that_recovers_does_not(live, monkeypatch):
    def fault(batch):
        raise RuntimeError("an illegal memory access, in /private/path")

    with monkeypatch.context() as broken:
        broken.setattr(live.service.model, "enter", fault)
        failed = live.post("/v1/completions", **ENDLESS)
        assert (failed.status_code, "private" in failed.text) == (500, False)
        assert failed.headers["x-request-id"] in failed.text
        (chunk,) = events(live.post("/v1/completions", **ENDLESS, stream=True))
        assert chunk["error"]["type"] == "server_error"
        assert live.http.get("/health").status_code == 503
    assert live.http.get("/health").status_code == 200


def test_a_stalled_engine_fails_health(live, monkeypatch):
    freed, enter = threading.Event(), live.service.model.enter
    monkeypatch.setattr(live.service.model, "enter", lambda batch: freed.wait(60) and enter(batch))
    with serving(live.engine, stall_seconds=0.1) as live:
        live.engine.submit([1], samebits.Sampling(max_tokens=1), lambda delta: None)
        wait_until(lambda: live.http.get("/health").status_code == 503)
        assert live.http.get("/health").json()["error"]["message"].startswith("the engine has work")
        freed.set()
        wait_until(lambda: live.http.get("/health").status_code == 200)


def test_a_long_chat_holds_up_no_other_request(live, monkeypatch):
    entered, freed = threading.Event(), threading.Event()

    def slowly(*args, **kwargs):
        entered.set()
        return "in time" if freed.wait(10) else ""

    monkeypatch.setattr(live.service.model.tokenizer, "apply_chat_template", slowly)
    with ThreadPoolExecutor() as pool:
        chat = pool.submit(
            live.post, "/v1/chat/completions", messages=[{"role": "user", "content": "a" * 17000}], max_tokens=1
        )
        assert entered.wait(60)
        assert live.post("/v1/completions", prompt="a", max_tokens=1).status_code == 200
        freed.set()
        assert chat.result().status_code == 200


@pytest.mark.parametrize("length", [1, 20_000])
def test_a_request_leaves_nothing_to_the_collector_which_seldom_runs(live, monkeypatch, length):
    seen, validate = [], Completion.model_validate

    def watched(body):
        seen.append(weakref.ref(fields := validate(body)))
        return fields

    monkeypatch.setattr(Completion, "model_validate", watched)
    gc.disable()
    try:
        for stream in False, True:
            live.post("/v1/completions", prompt="a" * length, max_tokens=2, stream=stream)
        wait_until(lambda: [each() for each in seen] == [None, None], seconds=10)
    finally:
        gc.enable()

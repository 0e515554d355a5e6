"""The order of Tinker's requests, what is refused, and what is freed."""

import asyncio
import re
import time

import pytest
import tinker

from samebits.server.errors import ApiError
from samebits.server.tinker import commands, futures, hub, order
from tests.helpers import assert_same_bits, random_prompts
from tests.server.live import wait_until
from tests.server.test_tinker import DATA, tiny
from tests.server.tinkering import ADAM, datum, logprobs_of, new_model, sample, scored, trained, training_server

POLICY = {"logprobs": [-1.0, -1.0], "advantages": [1.0, 1.0]}
IMAGE = tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"x", format="png", expected_tokens=1)])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """With so small a body, the SDK cuts a batch every 2 KiB."""
    limits = {"max_body_mib": 1 / 256, "max_models": 2, "max_samplers": 2, "max_queue": 4}
    with training_server(tiny(), tmp_path_factory.mktemp("outer", numbered=True), **limits) as served:
        yield served


@pytest.fixture
def client(served):
    with served.connect() as client:
        yield client
    wait_until(lambda: all(name.startswith("tinker://") for name in list(served.model.adapters)))
    assert not served.live.service.backend.state.trainers


def test_a_batch_in_chunks_is_one_call_that_succeeds_or_fails_whole(client):
    cut, whole, data = new_model(client), new_model(client), [datum(ids) for ids in random_prompts([60] * 7)]
    for broken in [datum([1, 9999]), *data], [*data, datum([1, 9999])]:
        with pytest.raises(tinker.RequestFailedError, match="9999, out of range"):
            cut.forward_backward(broken, "cross_entropy").result()
    output, norm = trained(cut, data)
    assert cut._request_id_counter > 12
    parts = [whole.forward_backward([each], "cross_entropy") for each in data]
    assert whole.optim_step(ADAM).result().metrics["unclipped_grad_l2:mean"] == norm
    assert [x["logprobs"].data for x in output.loss_fn_outputs] == [logprobs_of(x.result()).tolist() for x in parts]
    assert output.metrics["loss:sum"] == pytest.approx(sum(x.result().metrics["loss:sum"] for x in parts), rel=1e-12)


def test_requests_run_once_and_in_order_however_they_arrive(client, served):
    trainer, twin = new_model(client), new_model(client)
    trainer.forward_backward(DATA, "cross_entropy").result()
    step = {"model_id": trainer.model_id, "seq_id": 2, "adam_params": ADAM.model_dump()}
    save = {"model_id": trainer.model_id, "seq_id": 3, "path": "after"}
    sent = [
        served.post(path, **body).json()["request_id"]
        for path, body in [("save_weights", save), ("optim_step", step)] * 2
    ]
    answers = [served.post("retrieve_future", request_id=name).json() for name in sent]
    assert answers[:2] == answers[2:]
    assert answers[1]["metrics"]["unclipped_grad_l2:mean"] == trained(twin, DATA)[1]
    sampler = client.create_sampling_client(answers[0]["path"]).result()
    found = sampler.compute_logprobs(DATA[0].model_input).result()[1:]
    assert found == scored(twin, DATA[:1])[:-1].tolist()


def test_a_request_that_never_arrives_fails_only_the_next(client, monkeypatch):
    monkeypatch.setattr(order, "GAP_SECONDS", 0.05)
    monkeypatch.setattr(futures, "_POLL_SECONDS", 0.01)
    trainer = new_model(client)
    with pytest.raises(tinker.APIStatusError, match="larger than"):
        trainer.forward_backward([datum([5] * 300)], "cross_entropy").result()
    with pytest.raises(tinker.RequestFailedError, match="seq_id 1 never arrived"):
        trainer.optim_step(ADAM).result()
    assert trained(trainer, DATA)[1] > 0


def test_what_is_refused_is_named_and_changes_no_bit(client, served):
    trainer, twin, back = new_model(client), new_model(client), lambda *x: trainer.forward_backward(*x)
    assert trainer.optim_step(ADAM).result().metrics == {"unclipped_grad_l2:mean": 0}
    back([datum([1, 2, 3], logprobs=[-200.0] * 2, advantages=[1.0] * 2)], "importance_sampling")
    refused = {
        "not finite": trainer.optim_step(ADAM),
        "": back(DATA, "cross_entropy"),
        "use loss_fn='importance_sampling'": back(DATA, "stable_reinforce"),
        "loss_fn must be one of": back(DATA, "custom"),
        "datum 0: ppo needs 'logprobs'": back(DATA, "ppo"),
        "takes no 'weights'": back([datum([1, 2, 3], weights=[1.0] * 2, **POLICY)], "ppo"),
        "takes no 'eps' in loss_fn_config": back([datum([1, 2, 3], **POLICY)], "ppo", {"eps": 0.1}),
        "must be at most 1": back([datum([1, 2, 3], **POLICY)], "ppo", {"clip_low_threshold": 2}),
        "beta in loss_fn_config must be": back([datum([1, 2, 3], **POLICY)], "dro"),
        "weights has 1 values": back([datum([1, 2, 3], weights=[1.0])], "cross_entropy"),
        "must be finite": back([datum([1, 2], weights=[float("nan")])], "cross_entropy"),
        "one target": back([datum([1, 2], target_tokens=[[1, 2]], weights=[[1.0, 1.0]])], "cross_entropy"),
        "only text": back([tinker.Datum(IMAGE, {})], "cross_entropy"),
        "learning_rate must be": trainer.optim_step(tinker.AdamParams(learning_rate=-1)),
        "betas must be": trainer.optim_step(tinker.AdamParams(beta2=1)),
        "for 'dimuon'": trainer.optim_step(tinker.types.DimuonParams(learning_rate=1)),
        "is not tinker://": trainer.save_state("../../../up"),
        "ttl_seconds must be": trainer.save_state("a", ttl_seconds=10**15),
        "not exported": trainer.save_weights_external("a"),
    }
    refused.pop("").result()
    for message, future in refused.items():
        with pytest.raises(tinker.RequestFailedError, match=message) as caught:
            future.result()
        assert caught.value.category == "user"
    assert trainer.optim_step(ADAM).result().metrics["unclipped_grad_l2:mean"] == trained(twin, DATA)[1]
    assert_same_bits(scored(trainer, DATA), scored(twin, DATA))
    assert not (served.folder / trainer.model_id).exists()


def test_a_model_or_a_sample_that_cannot_be_made_is_named(client, served, tmp_path):
    (served.folder / "link").symlink_to(tmp_path)
    path = new_model(client).save_weights_for_sampler("a").result().path
    plain, load = client.create_sampling_client(base_model="tiny").result(), client.create_training_client_from_state
    stable = client.create_sampling_client(base_model="tiny", record_stability_info=True).result()
    refused = {
        "this server has 'tiny'": lambda: client.create_lora_training_client("Qwen/Qwen3-8B"),
        "rank must be at most": lambda: client.create_lora_training_client("tiny", rank=10**9),
        "must be adamw": lambda: load(path, optimizer=tinker.types.DimuonOptimizerConfig()),
        "no optimizer state": lambda: client.create_training_client_from_state_with_optimizer(path),
        "is not tinker://": lambda: load("tinker://../weights/a"),
        "outside the folder": lambda: load("tinker://link/weights/a"),
        "base_model is 'other'": lambda: client.create_sampling_client(base_model="other"),
        "record_stability_info": lambda: sample(stable, [5]),
        "not served": lambda: sample(plain, [5, 6], 1, {"prompt_alt_tokens_k": 1}),
        "only text": lambda: plain.sample(IMAGE, 1, tinker.SamplingParams()),
        "the queue holds 4": lambda: sample(plain, [5], 5),
        "out of range": lambda: sample(plain, [9999]),
        "stop takes up to": lambda: sample(plain, [5], stop="x" * 257),
        "need a tokenizer": lambda: sample(plain, [5], stop="x"),
    }
    for message, request in refused.items():
        with pytest.raises(tinker.TinkerError, match=message):
            request().result()
    new_model(client)
    with pytest.raises(tinker.BadRequestError, match="holds 2 models"):
        new_model(client)
    with pytest.raises(tinker.AuthenticationError):
        tinker.ServiceClient(base_url=served.live.url, api_key="tml-wrong").holder  # noqa: B018


def test_a_damaged_checkpoint_is_named_by_its_tinker_path(client, served):
    path = new_model(client).save_state("torn").result().path
    (served.folder / path.removeprefix("tinker://") / "adapter_config.json").write_text("{")
    for request in (
        lambda: client.create_training_client_from_state(path),
        lambda: sample(client.create_sampling_client(model_path=path).result(), [5]),
    ):
        with pytest.raises(tinker.TinkerError, match=f"cannot read {path}/adapter_config.json"):
            request().result()


def test_only_the_samplers_last_used_stay_in_memory(client, served):
    trainer, samplers = new_model(client), []
    trained(trainer, DATA[:1])
    named = client.create_sampling_client(trainer.save_weights_for_sampler("a").result().path).result()
    expected = sample(named, [5]).result().sequences[0].logprobs
    for _ in range(4):
        samplers.append(trainer.save_weights_and_get_sampling_client().result())
        assert sample(samplers[0], [5]).result().sequences[0].logprobs == expected
        trained(trainer, DATA[:1])
    assert len(served.model.adapters) == len(served.model.rack.live) == 3
    with pytest.raises(tinker.RequestFailedError, match="weights were dropped"):
        sample(samplers[1], [5]).result()
    assert sample(samplers[3], [5]).result().sequences[0].logprobs != expected
    assert sample(named, [5]).result().sequences[0].logprobs == expected


def test_a_full_queue_makes_the_sdk_wait_and_a_cancelled_sample_frees_it(client, served):
    sampler, engine = client.create_sampling_client(base_model="tiny").result(), served.live.engine
    long = sample(sampler, [5], 4, max_tokens=None, stop=[])
    wait_until(lambda: engine.stats.running)
    short = sample(sampler, [5])
    wait_until(lambda: re.search(rb"overloads_total\S* [1-9]", served.live.service.metrics.text()))
    # The SDK's own cancel() is now and then lost before it is sent.
    served.post("cancel_future", request_id=f"{sampler._sampling_session_id}:0")
    with pytest.raises(tinker.RequestFailedError, match="cancelled"):
        long.result()
    assert len(short.result().sequences) == 1
    wait_until(lambda: engine.stats.pages_in_use == served.live.service.traffic.sequences == 0)


def test_a_silent_session_and_an_expired_checkpoint_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "monotonic", lambda: 0.0)  # however slow the machine, no time passes until the saves
    with training_server(tiny(), tmp_path, session_seconds=1) as served, served.connect() as client:
        trainer, rest = new_model(client), served.rest()
        trainer.save_weights_and_get_sampling_client()
        trainer.save_state("short", ttl_seconds=1)
        path = trainer.save_state("kept").result().path
        monkeypatch.undo()
        wait_until(lambda: not served.model.rack.live and not (tmp_path / trainer.model_id / "weights/short").exists())
        with pytest.raises(tinker.APIStatusError, match="has ended"):
            trainer.optim_step(ADAM).result()
        assert [each.tinker_path for each in rest.list_checkpoints(trainer.model_id).result().checkpoints] == [path]


def test_a_drain_finishes_the_training_and_the_saves_that_were_accepted(tmp_path, monkeypatch):
    def step(*arguments, original=commands.step):
        wait_until(lambda: not served.live.listener.servers[0].is_serving())
        time.sleep(0.3)  # uvicorn would by now have ended
        return original(*arguments)

    monkeypatch.setattr(commands, "step", step)
    with training_server(tiny(), tmp_path, drain_seconds=60) as served, served.connect() as client:
        trainer = new_model(client)
        trainer.forward_backward(DATA[:1], "cross_entropy").result()
        served.post("optim_step", model_id=trainer.model_id, seq_id=2, adam_params=ADAM.model_dump())
        served.post("save_weights", model_id=trainer.model_id, seq_id=3, path="last")
    assert (tmp_path / trainer.model_id / "weights/last/tinker.json").exists()


def test_fetched_answers_make_room_and_others_are_kept_until_they_expire(monkeypatch):
    monkeypatch.setattr(futures, "MAX_BYTES", 250_000)
    held = futures.Futures()
    for name in "ab":
        held.open(name, 10)
        held.settle(name, bytes(100_000))
    with pytest.raises(ApiError, match="not fetched"):
        held.open("c", 100_000)
    asyncio.run(held.fetch("b"))
    held.open("c", 100_000)
    assert [name in held for name in "abc"] == [True, False, True]
    held.expire(before=float("inf"))
    assert [name in held for name in "abc"] == [False, False, True]

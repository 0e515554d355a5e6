import pytest

import samebits
from tests.server.conftest import talking_model
from tests.server.live import serving

REQUEST = {"prompt": list(range(3, 43)), "max_tokens": 4, "seed": 0, "logprobs": 0, "return_weight_versions": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Adapters `a` and `b` inside the operator's folder, and one beside it."""
    top = tmp_path_factory.mktemp("adapters")
    trainer = samebits.Trainer(talking_model(), samebits.LoRA(rank=2), lr=0.1)
    for name in "open/a", "open/b", "closed":
        trainer.forward_backward([samebits.Example(token_ids=[3, 4, 5], weights=[1, 1])])
        trainer.step()
        trainer.save(top / name)
    (top / "open/link").symlink_to(top / "closed")
    return top


def expected(adapter):
    model = talking_model()
    if adapter:
        samebits.load_adapter(model, adapter)
    sampling = samebits.Sampling(max_tokens=4, seed=0)
    return samebits.Engine(model, cache_tokens=64).generate([REQUEST["prompt"]], sampling)[0].logprobs.tolist()


def test_load_replace_and_unload(live, folders):
    with serving(live.engine, adapter_dir=folders / "open") as live:

        def sample(name):
            (choice,) = live.post("/v1/completions", model=name, **REQUEST).json()["choices"]
            return choice["logprobs"]["token_logprobs"], choice["weight_versions"][0]["version"]

        assert live.post("/v1/load_lora_adapter", lora_name="x", lora_path="a").status_code == 200
        assert [card["id"] for card in live.http.get("/v1/models").json()["data"]] == ["tiny", "x"]
        first, base = sample("x"), sample("tiny")
        again = {"lora_name": "x", "lora_path": str(folders / "open/b")}
        assert "load_inplace" in live.post("/v1/load_lora_adapter", **again).json()["error"]["message"]
        assert live.post("/v1/load_lora_adapter", **again, load_inplace=True).status_code == 200
        values, versions = zip(base, first, sample("x"), strict=True)
        assert list(values) == [expected(None), expected(folders / "open/a"), expected(folders / "open/b")]
        assert len(set(versions)) == len(set(map(tuple, values))) == 3
        assert [live.post("/v1/unload_lora_adapter", lora_name="x").status_code for _ in range(2)] == [200, 404]
        assert live.post("/v1/completions", model="x", **REQUEST).status_code == 404


def test_only_the_operators_folder_is_read(live, folders):
    assert live.post("/v1/load_lora_adapter", lora_name="x", lora_path=str(folders / "closed")).status_code == 403
    with serving(live.engine, adapter_dir=folders / "open") as live:
        for status, paths in {
            403: ["../closed", str(folders / "closed"), "link", "a/../../closed"],
            400: ["org/name", "", "a\0", "a" * 5000, "a/adapter_config.json"],
        }.items():
            for path in paths:
                assert live.post("/v1/load_lora_adapter", lora_name="x", lora_path=path).status_code == status, path
        for name in "tiny", "default", "base", "":
            assert live.post("/v1/load_lora_adapter", lora_name=name, lora_path="a").status_code == 400
        assert not live.service.model.adapters


def test_a_damaged_adapter_is_named_as_the_client_named_it(live, tmp_path):
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/adapter_config.json").write_text("{")
    with serving(live.engine, adapter_dir=tmp_path) as live:
        for path in "torn", ".":
            message = live.post("/v1/load_lora_adapter", lora_name="x", lora_path=path).json()["error"]["message"]
            assert f"cannot read {path}/adapter_config.json" in message and str(tmp_path) not in message

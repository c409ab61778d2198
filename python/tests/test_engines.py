"""The plug-ins for serving engines. The slow tests drive them through the real engines."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from engines.installs import Engine, Failure
from safetensors.torch import load_file, save_file

import memlane
from memlane import _engines
from memlane.vllm._weights import read_weights

slow = pytest.mark.slow

PAGE = 32
PROMPT = list(range(6 * PAGE))
BRANCH = PROMPT[: 2 * PAGE] + PROMPT[::-1][: 3 * PAGE]


def engine_fixture(*arguments):
    @pytest.fixture(scope="module")
    def fixture():
        engine = Engine(*arguments)
        yield engine
        engine.close()

    return fixture


vllm = engine_fixture("vllm", "0.36.0", "drive_vllm")
sglang = engine_fixture("sglang", "1.0.1", "drive_sglang")
older_vllm = engine_fixture("vllm", "0.35.0", "drive_factories")
older_sglang = engine_fixture("sglang", "0.5.23", "drive_factories")


def llama(seed=0, kind="Llama", **settings):
    import transformers

    torch.manual_seed(seed)
    config = getattr(transformers, f"{kind}Config")(
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        vocab_size=256,
        **settings,
    )
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16()


@pytest.fixture
def model(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def options(tmp_path):
    return {"directory": tmp_path / "cache", "disk_budget": "256MiB", "host_budget": "32MiB"}


def pickled(model):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    return model / "pytorch_model.bin"


def damage(options):
    """Changes a byte in every 512 of the files that hold the pages, and leaves the index whole."""
    files = [it for it in options["directory"].rglob("*") if it.is_file()]
    files = [it for it in files if not it.name.startswith("index") and it.stat().st_size > 4096]
    assert files
    for file in files:
        with open(file, "r+b") as opened:
            data = bytearray(opened.read(8 << 20))
            data[300::512] = bytes(it ^ 1 for it in data[300::512])
            opened.seek(0)
            opened.write(data)


# Without the engines


def test_no_engine_is_imported_and_registering_never_raises(tmp_path):
    for name in ("vllm", "sglang"):
        (tmp_path / f"{name}.py").write_text("print('imported'); raise RuntimeError('broken')")
    program = "import memlane.sglang, memlane.vllm; print('ready'); memlane.vllm.register()"
    paths = [str(tmp_path), os.path.dirname(memlane.__path__[0])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert run.stdout.split() == ["ready", "imported"]
    assert "The load format memlane isn't available" in run.stderr


@pytest.mark.parametrize(
    ("engine", "good", "bad"),
    [
        ("vllm", ["0.36.0", "0.36.2+cpu"], ["0.35.0", "0.37.0", "0.360.0", "0.3"]),
        ("sglang", ["1.0.1", "1.0.1.post1"], ["1.0.0", "1.0.2", "1.0.10", "1.0.1rc1"]),
    ],
)
def test_only_the_named_versions_pass(monkeypatch, engine, good, bad):
    for version in good:
        monkeypatch.setattr(_engines, "version_of", lambda _, it=version: it)
        _engines.check_version(engine)
    for version in bad:
        monkeypatch.setattr(_engines, "version_of", lambda _, it=version: it)
        with pytest.raises(memlane.UnsupportedError, match=f"and {version} is installed"):
            _engines.check_version(engine)


def test_a_branch_of_a_repository_stands_for_its_commit(tmp_path):
    repository, seen = tmp_path / "models--owner--name", []
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text("{}")
        (repository / "refs/main").write_text(commit)
        seen.append(_engines.weights_of("owner/name", None, str(tmp_path)))
    assert seen == [[None, "a" * 40], [None, "b" * 40]]


@pytest.mark.parametrize("staging", [0, 4 << 20])
@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_the_reader_gives_tensors_that_outlive_it(tmp_path, device, staging, suffix):
    torch.manual_seed(0)
    # Together they are several times the staging memory, and one alone is too large for it.
    saved = {f"layer.{it:02}": torch.randn(512, 512) for it in range(12)} | {
        "empty": torch.zeros(0, 3),
        "float8": torch.randn(5, 7).to(torch.float8_e4m3fn),
        "large": torch.randn(1024, 2048).bfloat16(),
        "mask": torch.rand(9) > 0.5,
        "scalar": torch.tensor(3),
        "unwanted": torch.ones(2),
    }
    file = tmp_path / f"weights.{suffix}"
    if suffix == "bin":
        saved |= {"tied": saved["layer.00"], "transposed": torch.randn(6, 4).T}
        torch.save(saved, file)
    else:
        save_file(saved, file)
    read = dict(read_weights([file], device, staging, lambda name: name != "unwanted"))
    del saved["unwanted"]
    assert list(read) == sorted(saved)
    for name, tensor in read.items():
        assert tensor.dtype == saved[name].dtype
        assert torch.equal(tensor.cpu().float(), saved[name].float()), name
    assert read["large"].is_cpu
    assert read["layer.00"].device == (device if staging else torch.device("cpu"))


# vLLM


def ask(vllm, model, options, *prompts, **arguments):
    # vLLM computes a prompt's last token itself, so each gets one beyond its whole pages.
    return vllm.serve(model=model, tier=options, prompts=[[*it, 0] for it in prompts], **arguments)


@slow
def test_vllm_restores_prefixes_after_a_restart(vllm, model, options):
    assert ask(vllm, model, options, PROMPT) == [0]
    assert ask(vllm, model, options, BRANCH) == [2 * PAGE]
    assert ask(vllm, model, options, PROMPT, BRANCH, between="reset") == [len(PROMPT), len(BRANCH)]


@slow
def test_vllm_finds_its_pages_after_a_reset_of_its_own_tiers(vllm, model, options):
    assert ask(vllm, model, options, PROMPT, PROMPT, between="reset") == [0, len(PROMPT)]


@slow
def test_vllm_gives_no_page_to_another_model(vllm, model, options):
    assert ask(vllm, model, options, PROMPT) == [0]
    others = {
        "dtype": "float16",
        "revision": "other",
        "quantization": "fp8",
        "hf_overrides": {"rms_norm_eps": 0.5},
        "load_format": "dummy",
    }
    for name, value in others.items():
        assert ask(vllm, model, options, PROMPT, **{name: value}) == [0], name
    assert ask(vllm, model, options | {"namespace": "other"}, PROMPT) == [0]
    assert ask(vllm, model, options, PROMPT, max_model_len=400) == [len(PROMPT)]
    llama(seed=1).save_pretrained(model)
    assert ask(vllm, model, options, PROMPT) == [0]


@slow
def test_vllm_computes_damaged_pages_again(vllm, model, options):
    assert ask(vllm, model, options, PROMPT) == [0]
    damage(options)
    assert ask(vllm, model, options, PROMPT) == [0]
    assert ask(vllm, model, options, PROMPT) == [len(PROMPT)]


@slow
def test_vllm_goes_on_when_the_cache_fails(vllm, model, options):
    assert ask(vllm, model, options, PROMPT) == [0]
    assert ask(vllm, model, options, PROMPT, BRANCH, disk="failing") == [0, 0]
    assert ask(vllm, model, options, PROMPT, disk="closed") == [0]


@slow
def test_vllm_keeps_scheduling_while_the_disk_stalls(vllm, model, options):
    assert ask(vllm, model, options, PROMPT) == [0]
    assert ask(vllm, model, options, BRANCH, disk="stalling") == [2 * PAGE]


@slow
def test_vllm_is_told_of_a_wrong_option(vllm, model, options):
    with pytest.raises(Failure, match="InvalidError: memlane has no option disk_buget"):
        ask(vllm, model, options | {"disk_buget": "1GiB"}, PROMPT)


@slow
@pytest.mark.parametrize("form", ["one file", "shards", "pickle", "mixture"])
def test_vllm_loads_the_weights_that_its_default_loader_does(vllm, model, form):
    if form == "shards":
        shutil.rmtree(model)
        llama().save_pretrained(model, max_shard_size="50KB")
    elif form == "pickle":
        pickled(model)
    elif form == "mixture":
        llama(kind="Mixtral", num_key_value_heads=2, num_local_experts=4).save_pretrained(model)
    theirs = vllm.weights(model=model)
    assert theirs["loader"] == "DefaultModelLoader" and len(theirs["digests"]) > 10
    for extra in ({}, {"staging": 0}):
        ours = vllm.weights(model=model, load_format="memlane", model_loader_extra_config=extra)
        assert ours == theirs | {"loader": "MemlaneLoader"}


@slow
def test_vllm_is_told_of_a_truncated_checkpoint(vllm, model):
    os.truncate(pickled(model), 100_000)
    with pytest.raises(Failure, match=r"DataError: .*pytorch_model\.bin"):
        vllm.weights(model=model, load_format="memlane")


@slow
def test_another_vllm_runs_until_it_asks_for_memlane(older_vllm):
    assert older_vllm.vllm_loader(load_format="auto") == "DefaultModelLoader"
    refusal = r"UnsupportedError: .* support vllm 0\.36, and 0\.35\.0 is installed"
    with pytest.raises(Failure, match=refusal):
        older_vllm.vllm_loader(load_format="memlane")
    with pytest.raises(Failure, match=refusal):
        older_vllm.vllm_tier()


# SGLang

BACK_UP, PREFETCH = ("back_up", PROMPT), ("prefetch", PROMPT)


def take(sglang, model, options, *steps, zero_copy=1, **arguments):
    extra = {"interface_v1": zero_copy, "memlane": options}
    return sglang.serve(model=model, extra=extra, steps=steps, **arguments)


@slow
@pytest.mark.parametrize("zero_copy", [0, 1])
@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
@pytest.mark.parametrize("attention", ["mha", "mla"])
def test_sglang_restores_prefixes_after_a_restart(
    sglang, model, options, attention, layout, zero_copy
):
    how = {"attention": attention, "hicache_mem_layout": layout, "zero_copy": zero_copy}
    assert take(sglang, model, options, PREFETCH, BACK_UP, **how) == [0, len(PROMPT)]
    steps = PREFETCH, ("prefetch", BRANCH)
    assert take(sglang, model, options, *steps, **how) == [len(PROMPT), 2 * PAGE]


@slow
def test_sglang_restores_a_prefix_only_up_to_a_stored_state(sglang, model, options):
    assert take(sglang, model, options, BACK_UP) == [len(PROMPT)]
    head = ("back_up", PROMPT[: 3 * PAGE])
    assert take(sglang, model, options, PREFETCH, head, side="mamba") == [0, 3 * PAGE]
    steps = PREFETCH, ("prefetch", BRANCH), BACK_UP, PREFETCH
    expected = [3 * PAGE, 0, len(PROMPT), len(PROMPT)]
    assert take(sglang, model, options, *steps, side="mamba") == expected


@slow
@pytest.mark.parametrize("layout", ["layer_first", "page_first"])
def test_sglang_restores_a_prefix_only_as_far_as_its_index(sglang, model, options, layout):
    # In the first layout the index gives no addresses, so its pages move as copies.
    how = {"attention": "mla", "hicache_mem_layout": layout, "page_size": 64}
    assert take(sglang, model, options, BACK_UP, **how) == [len(PROMPT)]
    how["side"] = "indexer"
    assert take(sglang, model, options, PREFETCH, ("back_up", PROMPT[:128]), **how) == [0, 128]
    assert take(sglang, model, options, PREFETCH, **how) == [128]


@slow
def test_sglang_gives_no_page_to_another_model(sglang, model, options):
    layers_first = {"hicache_mem_layout": "layer_first"}
    assert take(sglang, model, options, BACK_UP, **layers_first) == [len(PROMPT)]
    others = {
        "dtype": "float16",
        "revision": "other",
        "quantization": "fp8",
        "json_model_override_args": '{"rms_norm_eps": 0.5}',
        "weight_version": "second",
        "load_format": "dummy",
        "hicache_mem_layout": "page_first",
        "zero_copy": 0,
    }
    for name, value in others.items():
        assert take(sglang, model, options, PREFETCH, **layers_first | {name: value}) == [0], name
    other = options | {"namespace": "other"}
    assert take(sglang, model, other, PREFETCH, ("clear", None), **layers_first) == [0, True]
    assert take(sglang, model, options, PREFETCH, **layers_first) == [len(PROMPT)]
    llama(seed=1).save_pretrained(model)
    assert take(sglang, model, options, PREFETCH, **layers_first) == [0]


@slow
@pytest.mark.parametrize(
    ("attention", "side", "is_shared"),
    [("mha", None, False), ("mla", None, True), ("mla", "mamba", False)],
)
def test_sglang_ranks_share_only_what_they_have_in_common(
    sglang, model, options, attention, side, is_shared
):
    how = {"attention": attention, "side": side, "tp_size": 2}
    assert take(sglang, model, options, BACK_UP, PREFETCH, rank=0, **how) == [len(PROMPT)] * 2
    assert take(sglang, model, options, PREFETCH, rank=1, **how) == [is_shared * len(PROMPT)]


@slow
@pytest.mark.parametrize("zero_copy", [0, 1])
def test_sglang_misses_damaged_pages_and_writes_them_again(sglang, model, options, zero_copy):
    assert take(sglang, model, options, BACK_UP, zero_copy=zero_copy) == [len(PROMPT)]
    damage(options)
    found = take(sglang, model, options, PREFETCH, BACK_UP, PREFETCH, zero_copy=zero_copy)
    assert found == [0, len(PROMPT), len(PROMPT)]


@slow
@pytest.mark.parametrize("zero_copy", [0, 1])
def test_sglang_goes_on_when_the_cache_fails(sglang, model, options, zero_copy):
    steps = BACK_UP, ("close", None), PREFETCH, ("back_up", BRANCH)
    assert take(sglang, model, options, *steps, zero_copy=zero_copy) == [len(PROMPT), None, 0, 0]


@slow
def test_sglang_moves_single_pages(sglang, model, options):
    assert take(sglang, model, options, ("single", "ab")) == [[False, False, True, True]]
    assert take(sglang, model, options, ("single", "ab")) == [[True, True, True, True]]


@slow
def test_sglang_clears_its_pages(sglang, model, options):
    assert take(sglang, model, options, BACK_UP, ("clear", None)) == [len(PROMPT), True]
    assert take(sglang, model, options, PREFETCH) == [0]


@slow
def test_sglang_is_told_of_a_missing_directory(sglang, model):
    with pytest.raises(Failure, match='InvalidError: memlane needs the option "directory"'):
        take(sglang, model, {})


@slow
def test_another_sglang_is_refused(older_sglang):
    refusal = r"UnsupportedError: .* support sglang 1\.0\.1, and 0\.5\.23 is installed"
    with pytest.raises(Failure, match=refusal):
        older_sglang.sglang_backend()

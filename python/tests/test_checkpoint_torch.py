"""Files that `torch.save` writes read back as `torch.load` reads them, and nothing in them runs."""

import argparse
import collections
import json
import os
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import torch

import memlane
from memlane.torch import read

LEGACY = {"_use_new_zipfile_serialization": False}
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def store(device):
    return memlane.Store(device, device_budget="2MiB", host_budget="2MiB")


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.pt"


def bits(tensor):
    width = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size())
    return (tensor if width is None else tensor.view(width)).cpu()


def assert_holds(checkpoint, tensors):
    assert sorted(checkpoint) == sorted(tensors)
    for name, tensor in tensors.items():
        with read(checkpoint[name]) as ours:
            assert (ours.dtype, ours.shape) == (tensor.dtype, tensor.shape), name
            assert torch.equal(bits(ours), bits(tensor.detach())), name


def rezip(path, change=lambda name, data: data, **options):
    with zipfile.ZipFile(path) as old:
        entries = [(name, change(name, old.read(name))) for name in old.namelist()]
    with zipfile.ZipFile(path, "w", **options) as new:
        for name, data in entries:
            if data is not None:
                new.writestr(name, data)


def refused(store, path, words):
    with pytest.raises(memlane.DataError, match=words) as caught:
        store.open_checkpoint(path)
    assert str(path) in str(caught.value)
    assert caught.value.is_unsupported == ("`torch.load`" in str(caught.value))


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_every_type_that_pytorch_saves_has_its_bytes(store, path):
    tensors = {}
    for dtype in {it for it in vars(torch).values() if isinstance(it, torch.dtype)}:
        name = str(dtype).removeprefix("torch.")
        if name.startswith("q"):
            continue
        data = torch.randint(2 if dtype == torch.bool else 120, (3, 32), dtype=torch.uint8)
        try:
            pickle.dumps(data.view(dtype))
        except KeyError:  # PyTorch can't save its integers of under 8 bits.
            continue
        tensors[name], tensors[f"{name}.t"] = data.view(dtype), data.view(dtype)[1:].t()
    assert len(tensors) > 50
    torch.save(tensors, path)
    checkpoint = store.open_checkpoint(path)
    for name, tensor in torch.load(path).items():
        ours = checkpoint[name]
        assert f"torch.{ours.block_type or ours.dtype}" == str(tensor.dtype)
        assert (ours.shape, ours.strides) == (tensor.shape, tensor.stride()), name
        with read(ours) as lent:
            assert torch.equal(bits(lent), bits(tensor)), name


@pytest.mark.parametrize(
    "options",
    [{}, LEGACY, *({"pickle_protocol": n} for n in (1, 4, 5)), {**LEGACY, "pickle_protocol": 4}],
    ids=str,
)
def test_views_of_shared_storages_have_their_values_and_only_their_span(store, path, options):
    base, marked = torch.randn(6, 10), torch.randn(3)
    marked.note = "an attribute"
    parameter = torch.nn.Parameter(torch.randn(4))
    parameter.note = "another"
    tensors = {
        "base": base,
        "tied": base.detach(),
        "flat": base.view(-1),
        "transposed": base.t(),
        "rows": base[2:4],
        "columns": base[1:, 3:9:2],
        "expanded": base[5].expand(4, 10),
        "scalar": base[3, 3],
        "empty": base[6:],
        "nothing": torch.empty(0, 3),
        "channels": torch.randn(2, 3, 4, 5).half().contiguous(memory_format=torch.channels_last),
        "odd": torch.arange(3, dtype=torch.uint8),
        "long": torch.arange(70_000),
        "parameter": torch.nn.Parameter(torch.randn(2, 2)),
        "wörd": parameter,
        "marked": marked,
    }
    torch.save(tensors, path, **options)
    checkpoint = store.open_checkpoint(path)
    assert_holds(checkpoint, tensors)
    assert checkpoint["base"] is checkpoint["tied"]
    assert len({id(it) for it in checkpoint.values()}) == len(tensors) - 1
    assert checkpoint["rows"].nbytes == 80
    assert checkpoint["columns"].strides == (10, 2)
    with read(checkpoint["columns"].as_bytes(), host=True) as span:
        assert torch.equal(span.view(torch.float32), base.view(-1)[13:58])


@pytest.mark.parametrize("options", [{}, LEGACY], ids=str)
def test_a_training_checkpoint_is_named_by_paths_and_gives_its_state_dict(store, path, options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    extras = [torch.randn(1), torch.randn(2), torch.randn(3)]
    saved = {
        "epoch": 3,
        "steps": -(2**40),
        "loss": 0.25,
        "log": "é" * 200_000,
        "state_dict": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(rate=0.1),
        "best": np.float64(0.5),
        "random": np.random.RandomState(0).get_state(),
        "more": [collections.defaultdict(list, a=[extras[0]]), Pair(*extras[1:]), {1, 2}, None],
    }
    saved["itself"] = saved
    torch.save(saved, path, **options)
    checkpoint = store.open_checkpoint(path)
    expected = {f"state_dict.{key}": it for key, it in model.state_dict().items()}
    for n, state in saved["optimizer"]["state"].items():
        expected |= {f"optimizer.state.{n}.{key}": it for key, it in state.items()}
    expected |= dict(zip(["more.0.a.0", "more.1.0", "more.1.1"], extras, strict=True))
    assert_holds(checkpoint, expected)
    assert_holds(checkpoint.state_dict(), model.state_dict())
    plain = ["epoch", "steps", "loss", "log"]
    assert [checkpoint.metadata[key] for key in plain] == [saved[key] for key in plain]
    assert checkpoint.metadata["optimizer.param_groups.0.betas"] == [0.9, 0.999]


def test_a_whole_module_has_the_names_of_its_state_dict(store, path):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8)
    model = torch.nn.Sequential(layer, torch.nn.BatchNorm1d(4), layer)
    for saved, options in [(model, {}), (model, LEGACY), ({"model": model, "epoch": 1}, {})]:
        torch.save(saved, path, **options)
        assert_holds(store.open_checkpoint(path).state_dict(), model.state_dict())

    # These keys are the model's own.
    flat = {"model.weight": torch.randn(2), "module": torch.randn(3), "head": torch.randn(1)}
    torch.save(flat, path)
    assert_holds(store.open_checkpoint(path).state_dict(), flat)
    torch.save(flat["head"], path)
    assert_holds(store.open_checkpoint(path), {"": flat["head"]})


@pytest.mark.parametrize("options", [{}, LEGACY], ids=str)
def test_a_model_is_offloaded_from_views_in_a_training_checkpoint(device, path, options):
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))

    # Small whole numbers, so that no kernel's precision or order of sums changes the result.
    fused, data = torch.randint(-1, 2, (8, 16)).float(), torch.randint(-1, 2, (3, 8)).float()
    views = [fused[:, :8].contiguous().t(), fused[:, 8:], fused[:, 8:], fused[0, :8].expand(8, 8)]
    weights = {f"{n}.weight": view for n, view in enumerate(views)}
    torch.save({"state_dict": weights, "optimizer": {"step": torch.ones(1)}}, path, **options)
    resident = build()
    resident.load_state_dict(weights)
    with torch.device("meta"):
        model = build()
    memlane.torch.offload(model, device=device, device_budget="1MiB", checkpoint=path)
    with torch.no_grad():
        assert torch.equal(model(data.to(device)).cpu(), resident(data))


def test_nothing_in_a_pickle_is_called(store, path, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    weight = torch.randn(3)
    torch.save({"weight": weight, "other": MakesAFolder()}, path)
    assert_holds(store.open_checkpoint(path), {"weight": weight})
    assert not (tmp_path / "made").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "made").exists()


class Scaled(torch.Tensor):
    pass


def test_a_tensor_that_is_more_than_its_bytes_is_refused_by_name(store, path):
    scaled = torch.ones(2).as_subclass(Scaled)
    scaled.scale = 2.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for tensor, words in [
            (torch.eye(2).to_sparse(), "is sparse"),
            (torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "has one of.*qint"),
            (torch.ones(2, device="meta"), "was on the meta device"),
            (torch.ones(2, dtype=torch.complex64).conj(), "is a view that conjugates"),
            (scaled, "is of the subclass.*Scaled"),
        ]:
            torch.save({"fine": torch.ones(1), "odd": tensor}, path)
            refused(store, path, f'"odd" {words}.*torch.load')


def test_zip64_and_an_archive_without_checksums_open(store, path, monkeypatch):
    tensors = {"a": torch.randn(100), "b": torch.randn(7, 3).t()}
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds(store.open_checkpoint(path), tensors)

    torch.save(tensors, path)
    # Every size and offset then goes into the fields that a file of over 4 GiB needs.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    rezip(path)
    assert b"PK\x06\x06" in path.read_bytes()
    assert_holds(store.open_checkpoint(path), torch.load(path))


@pytest.mark.slow
def test_a_tensor_behind_4_gib_of_others_is_found(store, path):
    last = torch.randn(5)
    torch.save({"large": torch.empty(4097 << 20, dtype=torch.uint8), "last": last}, path)
    checkpoint = store.open_checkpoint(path)
    assert checkpoint.pop("large").nbytes == 4097 << 20
    assert_holds(checkpoint, {"last": last})
    path.unlink()


def test_an_archive_that_cannot_be_read_in_place_says_why(store, path):
    def replacing(end, new):
        return {"change": lambda name, data: new if name.endswith(end) else data}

    for how, words in [
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed.*save it again"),
        (replacing("byteorder", b"big"), "big-endian.*save it again"),
        (replacing("data/0", None), 'without "data/0"'),
        (replacing("data/0", b"1234"), "has 4 bytes, and should have 12"),
        (replacing("data.pkl", None), 'without "data.pkl"'),
    ]:
        torch.save({"weight": torch.ones(3)}, path)
        rezip(path, **how)
        refused(store, path, words)
    torch.save({"weight": torch.ones(3)}, path)
    path.write_bytes(path.read_bytes().replace(b"weight", b"height"))
    refused(store, path, "fails its checksum")
    for options in [{}, LEGACY]:
        torch.save({"weight": torch.ones(300)}, path, **options)
        path.write_bytes(path.read_bytes()[:-30])
        refused(store, path, "truncated")
    path.write_bytes(pickle.dumps({"weight": [1.0]}))
    refused(store, path, "plain pickle.*torch.save")


def test_a_folder_of_shards_opens_by_its_index_and_variant(store, tmp_path):
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    for variant in (None, "fp16"):
        dot = f".{variant}" if variant else ""
        homes = {f"w{n}": f"pytorch_model{dot}-0000{n}-of-00002.bin" for n in (1, 2)}
        tensors = {name: torch.randn(4) for name in homes}
        for name, home in homes.items():
            torch.save({name: tensors[name]}, tmp_path / home)
        index = tmp_path / f"pytorch_model.bin.index{dot}.json"
        index.write_text(json.dumps({"metadata": {}, "weight_map": homes}))
        assert_holds(store.open_checkpoint(tmp_path, variant=variant), tensors)

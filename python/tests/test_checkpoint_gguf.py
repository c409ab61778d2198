"""Files that the `gguf` package writes read back as it reads them."""

import numpy as np
import pytest
import torch

import memlane
from memlane.torch import read

gguf = pytest.importorskip("gguf")
Type, Value = gguf.GGMLQuantizationType, gguf.GGUFValueType


@pytest.fixture
def store(device):
    return memlane.Store(device, device_budget="2MiB", host_budget="2MiB")


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_floats(path, count=5, alignment=None, name="model", **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name(name)
    if alignment:
        writer.add_custom_alignment(alignment)
    random = np.random.default_rng(0)
    tensors = {f"blk.{n}": random.random((3, 7 + n), dtype=np.float32) for n in range(count)}
    for key, tensor in tensors.items():
        writer.add_tensor(key, tensor)
    finish(writer)
    return tensors


def bytes_of(buffer):
    with read(buffer.as_bytes()) as tensor:
        return tensor.cpu().numpy().tobytes()


def assert_holds(checkpoint, tensors):
    assert list(checkpoint) == list(tensors)
    for name, tensor in tensors.items():
        with read(checkpoint[name]) as ours:
            assert torch.equal(ours.cpu(), torch.from_numpy(tensor)), name


@pytest.mark.parametrize("version", [2, 3])
def test_every_type_of_the_package_has_its_shape_and_bytes(store, tmp_path, version):
    path, random = tmp_path / "no-suffix", np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    for kind, (_, size) in gguf.GGML_QUANT_SIZES.items():
        data = random.integers(0, 256, (2, 3, 5 * size), dtype=np.uint8)
        writer.add_tensor(kind.name, data, raw_dtype=kind)
    writer.add_tensor("five", np.ones((1, 2, 3, 4, 5), np.float16))
    writer.add_tensor("empty", np.ones((0, 4), np.float32))
    finish(writer)
    with path.open("r+b") as file:
        file.write(b"GGUF" + bytes([version]))

    checkpoint, theirs = store.open_checkpoint(path), gguf.GGUFReader(path).tensors
    assert list(checkpoint) == [it.name for it in theirs]
    for tensor in theirs:
        ours, kind = checkpoint[tensor.name], tensor.tensor_type
        assert bytes_of(ours) == tensor.data.tobytes(), kind
        assert ours.value_shape == tuple(reversed(tensor.shape.tolist())), kind
        if kind == Type.BF16:  # NumPy has no such type, so the package gives bytes.
            assert (ours.dtype, ours.shape, ours.block_type) == ("bfloat16", (2, 3, 5), None)
        else:
            assert (ours.dtype, ours.shape) == (tensor.data.dtype.name, tensor.data.shape), kind
            assert ours.block_type == (kind.name if ours.dtype == "uint8" else None)


def test_metadata_has_its_values_and_types(store, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    for bits in (8, 16, 32, 64):
        writer.add_key_value(f"u{bits}", 2**bits - 1, Value[f"UINT{bits}"])
        writer.add_key_value(f"i{bits}", -(2 ** (bits - 1)), Value[f"INT{bits}"])
    writer.add_float32("f32", 0.1)
    writer.add_float64("f64", 0.1)
    writer.add_bool("truth", True)
    writer.add_string("template", "{{ héllo }}\r\n")
    writer.add_token_list([f"▁tok{n}" for n in range(9000)] + [""])
    writer.add_token_scores([0.5, -1.25])
    finish(writer)
    fields = gguf.GGUFReader(path).fields
    theirs = {key: it.contents() for key, it in fields.items() if not key.startswith("GGUF.")}
    checkpoint = store.open_checkpoint(path)
    assert isinstance(checkpoint, memlane.Checkpoint) and not checkpoint
    assert checkpoint.metadata == theirs
    assert all(type(checkpoint.metadata[key]) is type(it) for key, it in theirs.items())

    # The package writes these, and can't read them back.
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_token_list([b"a", b"\xe2\x96"])
    finish(writer)
    metadata = store.open_checkpoint(path).metadata
    assert metadata["nested"] == [[1, 2], [3]]
    assert metadata["tokenizer.ggml.tokens"] == ["a", b"\xe2\x96"]


@pytest.mark.parametrize("alignment", [8, 4096])
def test_data_starts_at_the_stated_alignment(store, tmp_path, alignment):
    tensors = write_floats(tmp_path / "model.gguf", alignment=alignment)
    assert_holds(store.open_checkpoint(tmp_path), tensors)


@pytest.mark.parametrize(
    "options", [{}, {"small_first_shard": True}, {"alignment": 1024}, {"alignment": 8}]
)
def test_a_split_file_opens_by_any_part_and_by_its_folder(store, tmp_path, options):
    tensors = write_floats(tmp_path / "model.gguf", split_max_tensors=2, **options)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) >= 3
    for path in [*parts, tmp_path]:
        checkpoint = store.open_checkpoint(path)
        assert_holds(checkpoint, tensors)
        assert checkpoint.metadata["general.architecture"] == "llama"


def test_a_part_that_has_lost_a_few_bytes_is_not_read_at_another_alignment(store, tmp_path):
    write_floats(tmp_path / "model.gguf", split_max_tensors=2, alignment=1024)
    first, second, _ = sorted(tmp_path.iterdir())
    second.write_bytes(second.read_bytes()[:-3])
    with pytest.raises(memlane.DataError, match=rf"{second.name}.*download it again"):
        store.open_checkpoint(first)


def test_a_missing_foreign_or_renamed_part_is_named(store, tmp_path):
    (other := tmp_path / "other").mkdir()
    write_floats(tmp_path / "model.gguf", split_max_tensors=2)
    write_floats(other / "model.gguf", count=6, split_max_tensors=2)
    first, second, third = sorted(tmp_path.glob("*.gguf"))

    def refused(path, culprit, words):
        with pytest.raises(memlane.DataError, match=words) as caught:
            store.open_checkpoint(path)
        assert str(culprit) in str(caught.value)

    renamed = second.rename(tmp_path / "renamed.gguf")
    refused(third, second, "missing")
    refused(renamed, renamed, "part 2 of 3, but its name")
    (other / second.name).rename(second)
    refused(first, second, "same model")


def test_a_big_endian_or_truncated_file_says_what_to_do(store, tmp_path):
    write_floats(path := tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(memlane.DataError, match=r"big-endian.*gguf-convert-endian"):
        store.open_checkpoint(path)
    write_floats(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(memlane.DataError, match=r"model\.gguf.*truncated.*download it again"):
        store.open_checkpoint(path)

"""Every architecture of the installed `transformers` gives its own bits when it is offloaded."""

import contextlib
import copy
import gc
import itertools
import random

import pytest
import torch
import transformers
from architectures import NAMES, Unbuildable, build, is_mixture, outputs_of
from architectures.files import bytes_that_may_be_copied

from memlane import DataError
from memlane.torch import from_pretrained, handle, offload

# The type that is saved, and the one that is loaded. The last pair needs a cast.
TYPES = [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float16)]
# The second and third fill a buffer from a module around it, and change a loaded weight.
SAMPLE = {"mixtral", "falcon_h1", "chinese_clip", *random.Random(19).sample(NAMES, 3)}
CASES = [pytest.param(it, marks=() if it in SAMPLE else pytest.mark.slow) for it in NAMES]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True, scope="module")
def quiet_and_repeatable():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # On CUDA, many mixtures would add up their experts' results in any order.
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Collections would otherwise take much of the time, in going through the libraries' objects.
    gc.freeze()
    # Tiny models gain nothing from more, and on a busy machine the others spin.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    gc.unfreeze()
    torch.use_deterministic_algorithms(False)
    transformers.logging.set_verbosity(verbosity)


@pytest.mark.parametrize("name", CASES)
def test_an_architecture_gives_the_bits_of_from_pretrained(name, device, tmp_path):
    try:
        source, inputs = build(name, tmp_path / str(torch.float32))
    except Unbuildable as error:
        assert not is_mixture(name), "every mixture must be covered"
        pytest.skip(f"fails in transformers itself: {error}")
    kind = type(source)
    copy.deepcopy(source).to(torch.bfloat16).save_pretrained(tmp_path / str(torch.bfloat16))

    for saved_as, dtype in TYPES:
        folder = tmp_path / str(saved_as)
        resident, report = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
        in_memory = copy.deepcopy(resident)
        copied = bytes_that_may_be_copied(resident, saved_as, source)
        expected = Expected(resident.to(device), inputs, device, dtype)
        settings = {"device_budget": budget_for(in_memory), "device": device, "coding": "never"}
        # Whatever leaves the files then shows in the spill.
        from_files = settings | {"host_budget": 0, "spill_dir": tmp_path}

        offload(in_memory, **settings)
        expected.check(in_memory, "offload(model)")
        loaded = from_pretrained(kind, folder, dtype=dtype, **from_files)
        expected.check(loaded, "from_pretrained", copied)
        with meta_device():
            empty = kind._from_config(kind.config_class.from_pretrained(folder), dtype=dtype)
        if report["missing_keys"] and report["unexpected_keys"]:
            # The library doesn't find its own names again, and leaves those weights random.
            with pytest.raises(DataError, match="lacks"):
                offload(empty, checkpoint=folder, **from_files)
            continue
        offload(empty, checkpoint=folder, **from_files)
        expected.check(empty, "offload(checkpoint=)", copied)


@pytest.mark.parametrize("name", CASES)
def test_an_architecture_gives_the_resident_gradients(name, device, tmp_path):
    def gradients_of(model):
        outputs = outputs_of(model.train(), inputs, device, torch.float32, with_graph=True)
        tracked = (it for it in outputs.values() if it.requires_grad)
        sum(it.nan_to_num(0, 0, 0).sin().sum() for it in tracked).backward()
        weights = model.named_parameters()
        return {name: it.grad.to_dense().cpu() for name, it in weights if it.grad is not None}

    try:
        model, inputs = build(name, tmp_path)
        expected, again = (gradients_of(copy.deepcopy(model).to(device)) for _ in range(2))
    except Exception as error:
        pytest.skip(f"fails in transformers itself: {str(error)[:80]}")
    if differences(expected, again):
        pytest.skip("the resident model's gradients differ from run to run")
    offload(model, budget_for(model), device=device)
    assert not (found := differences(gradients_of(model), expected)), found


@pytest.mark.slow
def test_the_sweep_covers_at_least_150_architectures_and_the_mixtures(tmp_path):
    def builds(name):
        with contextlib.suppress(Unbuildable):
            return build(name, tmp_path / name)

    assert len(list(itertools.islice(filter(builds, NAMES), 150))) == 150
    # No mixture is skipped above. These show that they are recognised.
    mixtures = set(filter(is_mixture, NAMES))
    named = {it for it in NAMES if "moe" in it and not it.endswith("_vision")}
    assert mixtures >= {"mixtral", "deepseek_v3", "dbrx", *named}


class Expected:
    """What the library's resident model holds and gives."""

    def __init__(self, model, inputs, device, dtype):
        self.call = inputs, device, dtype
        self.tensors = {name: it.to("cpu", copy=True) for name, it in tensors_of(model).items()}
        self.count = len(list(model.parameters()))
        try:
            self.outputs = outputs_of(model, *self.call)
        except Exception:
            if (device.type, dtype) == ("cpu", torch.float32):
                raise
            # The library lacks a kernel, or mixes types. The weights can still be compared.
            self.outputs = None

    def check(self, model, way, copied=None):
        way = f"{way}, in {self.call[2]}"
        assert not (found := differences(tensors_of(model), self.tensors)), f"{way}: {found}"
        stats = handle(model).stats()
        assert stats.evictions > 0, f"{way}: nothing streams"
        spilled = stats.used["file"]
        assert copied is None or spilled <= copied, f"{way}: {spilled} bytes have left the files"
        assert len(list(model.parameters())) == self.count, f"{way}: other ties"
        if self.outputs is not None:
            found = differences(outputs_of(model, *self.call), self.outputs)
            assert not found, f"{way}: {found}"


def tensors_of(model):
    found = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {name: it.detach() for name, it in found}


def differences(ours, theirs):
    def bits(tensor):
        return (
            torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).flatten().view(torch.uint8)
        )

    return sorted(ours.keys() ^ theirs.keys()) or [
        name
        for name, it in ours.items()
        if (it.dtype, it.shape) != (theirs[name].dtype, theirs[name].shape)
        or not torch.equal(bits(it), bits(theirs[name]))
    ]


def budget_for(model):
    """Room for the buffers, and for the largest set of weights that one operation takes."""

    def room(tensors):
        return sum(-(-it.nbytes // 512) * 512 for it in tensors)

    fused = torch.nn.MultiheadAttention | torch.nn.TransformerEncoderLayer
    layers = (it.parameters(recurse=isinstance(it, fused)) for it in model.modules())
    buffers = dict(model.named_buffers(remove_duplicate=False)).values()
    return room(buffers) + max(map(room, layers))


@contextlib.contextmanager
def meta_device():
    """Some constructors work on it only as `from_pretrained` sets it up."""
    with torch.device("meta"), transformers.initialization.meta_device_safe_creation_ops():
        yield

"""PyTorch's own layers, and unusual ways to hold a tensor, give the resident kernels and bits."""

import copy
import gc
import types
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import memlane
from memlane.torch import offload

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(nested tensors|weight_norm|contiguous chunk|Profiler clears)"
)
MODES = (torch.no_grad, torch.inference_mode, torch.enable_grad)


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)


def padding(x):
    return (torch.arange(5) >= torch.tensor([[5], [3]])).to(x.device)


def flattening(rnn, x):
    rnn.flatten_parameters()
    return rnn(x)[0]


LAYERS = {
    "linear": (lambda: nn.Linear(16, 16), lambda it, x: it(x.transpose(0, 1))),
    "convolution": (lambda: nn.Conv1d(5, 4, 3), lambda it, x: it(x)),
    "bilinear": (lambda: nn.Bilinear(16, 16, 4), lambda it, x: it(x, x)),
    "attention": (
        lambda: nn.MultiheadAttention(16, 4, batch_first=True),
        lambda it, x: it(x, x, x, key_padding_mask=padding(x))[0],
    ),
    "encoder layer": (encoder_layer, lambda it, x: it(x)),
    "encoder layer within": (lambda: nn.Sequential(encoder_layer()), lambda it, x: it(x)),
    "padded encoder": (
        lambda: nn.TransformerEncoder(encoder_layer(), 2),
        lambda it, x: it(x, src_key_padding_mask=padding(x)),
    ),
    "transformer": (
        lambda: nn.Transformer(16, 4, 1, 1, 32, batch_first=True),
        lambda it, x: it(x, x),
    ),
    "lstm": (lambda: nn.LSTM(16, 16, 2), flattening),
    "gru": (lambda: nn.GRU(16, 16, 2, bidirectional=True), lambda it, x: it(x)[0]),
    "cell": (lambda: nn.GRUCell(16, 16), lambda it, x: it(x[0])),
    "weight norm": (lambda: nn.utils.weight_norm(nn.Linear(16, 16)), lambda it, x: it(x)),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(16, 16)), lambda it, x: it(x)),
    "parametrized": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        lambda it, x: it(x),
    ),
}


def least_budget(model, **options):
    with pytest.raises(memlane.NoRoomError) as refusal:
        offload(model, 1, **options)
    with pytest.raises(memlane.NoRoomError):
        offload(model, refusal.value.asked - 1, **options)
    return refusal.value.asked


def outputs(model, call, x):
    found = []
    for mode in MODES:
        with mode():
            found.append(call(model, x).detach())
    return found


@pytest.mark.parametrize("origin", ["memory", "checkpoint"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_resident_bits_under_the_least_budget_that_is_accepted(
    name, origin, device, tmp_path, caplog
):
    torch.manual_seed(3)
    (build, call), x = LAYERS[name], torch.randn(2, 5, 16, device=device)
    model, options = build().eval().to(device), {"device": device}
    expected = outputs(model, call, x)
    if origin == "checkpoint":
        options["checkpoint"] = tmp_path / "layer.safetensors"
        save_file({key: it.cpu() for key, it in model.state_dict().items()}, options["checkpoint"])
        with torch.device("meta"):
            model = build().eval()
    originals = [weakref.ref(it) for it in model.parameters() if not it.is_meta]

    handle = offload(model, least_budget(model, **options), **options)
    assert all(map(torch.equal, outputs(model, call, x), expected))
    assert ("outside the budget" in caplog.text) <= (name in ("weight norm", "parametrized"))
    if any(it() is not None for it in originals):
        gc.collect()
    assert all(it() is None for it in originals)
    handle.undo(device)
    assert all(map(torch.equal, outputs(model, call, x), expected))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.parametrize("name", ["linear", "attention", "encoder layer"])
def test_a_layer_runs_the_resident_kernels(name, requires_grad, mode):
    (build, call), x = LAYERS[name], torch.randn(2, 5, 16)
    resident = build().eval().requires_grad_(requires_grad)
    model = copy.deepcopy(resident)
    offload(model, "1MiB", device="cpu")

    def kernels(layer):
        activities = [torch.profiler.ProfilerActivity.CPU]
        with mode(), torch.profiler.profile(activities=activities) as profile:
            call(layer, x)
        names = {event.name for event in profile.events()}
        return {it for it in names if it.endswith(("mm", "_fwd")) or "attention" in it}

    assert kernels(model) == kernels(resident) != set()


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(3))

    def forward(self, x):
        return x @ torch.cat([it.weight for it in self.parts]).T


@torch.no_grad()
def test_an_operation_on_more_weights_than_fit_runs_and_says_so(device, caplog):
    model, x = Joined().to(device), torch.randn(2, 32, device=device)
    expected = model(x)
    offload(model, least_budget(model), device=device)
    assert torch.equal(model(x), expected) and torch.equal(model(x), expected)
    assert caplog.text.count("outside the budget") == 1


class Marked(torch.Tensor):
    pass


def test_an_input_of_another_subclass_stays_one():
    model, x = nn.Linear(4, 4), torch.randn(2, 4).as_subclass(Marked)
    expected = model(x)
    offload(model, "1MiB", device="cpu")
    with torch.no_grad():
        assert type(model(x)) is Marked and torch.equal(model(x), expected)


class Holder(nn.Module):
    """Keeps tensors in every way but as a parameter."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.views = {"whole": [self.weight], "rows": self.weight.data[1:3]}
        self.table = torch.eye(4)
        self.helper = types.SimpleNamespace(tables=(torch.eye(4),))
        self.hidden = [nn.Linear(4, 4)]
        self.closure = lambda weight=self.weight: weight


@pytest.mark.parametrize("origin", ["meta", "cpu"])
def test_an_attribute_that_views_a_weight_follows_it(origin, device, tmp_path):
    save_file({"weight": (weight := torch.randn(4, 4))}, path := tmp_path / "one.safetensors")
    with torch.device(origin):
        model = Holder()
    handle = offload(model, "1MiB", checkpoint=path, device=device)
    for _ in range(2):
        assert model.views["whole"][0] is model.weight
        assert torch.equal(model.views["rows"].cpu(), weight[1:3])
        handle.undo("cpu")


def test_an_attribute_on_the_meta_device_reaches_no_computation(device, tmp_path):
    save_file({"weight": torch.randn(4, 4)}, path := tmp_path / "one.safetensors")
    with torch.device("meta"):
        model = Holder()
    x = torch.randn(2, 4, device=device)
    with offload(model, "1MiB", checkpoint=path, device=device):
        assert (model.table.shape, model.table.is_meta) == ((4, 4), True)
        for name, use in [
            ("table", lambda: nn.functional.linear(x, model.table)),
            ("table", lambda: x @ model.table.T),
            ("table", lambda: model.weight @ model.table),
            ("helper", lambda: nn.functional.linear(x, model.helper.tables[0])),
            ("hidden", lambda: model.hidden[0](x)),
            ("weight", lambda: nn.functional.linear(x, model.closure())),
        ]:
            with pytest.raises(memlane.InvalidError, match=f"{name} is held .* meta device"):
                use()
    assert type(model.table) is torch.Tensor and type(model.weight) is nn.Parameter


@pytest.mark.parametrize("mode", MODES)
def test_autocast_keeps_no_weight_and_gives_the_resident_bits(device, mode):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=it % 2 == 1) for it in range(6))).to(device)
    x = torch.randn(5, 3, 64, device=device).transpose(0, 1)
    with mode(), torch.autocast(x.device.type):
        expected = model(x).detach()
    # There is room for two layers, so leases that outlived their operations would fill it.
    with offload(model, "34KiB", device=device), mode(), torch.autocast(x.device.type):
        for _ in range(2):
            assert model(x).equal(expected)

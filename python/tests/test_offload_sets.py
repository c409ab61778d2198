"""Several models under one budget, and the handle of each."""

import copy
import gc
import pickle
import time
import weakref

import pytest
import torch
from torch import nn

import memlane.torch
from memlane.torch import handle, offload

WIDTH = 128
LAYER = WIDTH * WIDTH * 4


def stack(layers):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.before = stack(16), stack(23), stack(1)

    def decode(self, x):
        return self.decoder(self.before(x))


class Pipeline:
    """As one of `diffusers`."""

    def __init__(self, denoiser):
        torch.manual_seed(1)
        self.tokenizer, self.encoder, self.denoiser, self.vae = (
            "",
            stack(24),
            stack(denoiser),
            Vae(),
        )

    @property
    def components(self):
        return dict(vars(self))


def loaded_by(offloaded, call, *args):
    """How many layers come to the device for it."""

    def so_far():
        if offloaded.device.type == "cuda":
            # An upload is counted only once a thread of the store's has seen it end.
            torch.cuda.synchronize()
            time.sleep(0.05)
        moved = offloaded.stats().moved
        return moved["host", "device"] + moved["file", "device"]

    before = so_far()
    call(*args)
    return (so_far() - before) // LAYER


@pytest.mark.parametrize("denoiser", [32, 48])
@torch.no_grad()
def test_the_part_that_runs_moves_no_more_than_it_would_alone(denoiser, device):
    pipe, alone, x = Pipeline(denoiser), stack(denoiser), torch.ones(WIDTH, device=device)
    expected = copy.deepcopy(pipe.denoiser).to(device)(x)
    shared, own = (offload(it, 32 * LAYER, device=device) for it in (pipe, alone))

    def steps(model):
        for _ in range(4):
            model(x)

    steps(alone)
    bound = loaded_by(own, steps, alone)
    assert (bound == 0) == (denoiser == 32)
    for _image in range(2):
        pipe.encoder(x)
        steps(pipe.denoiser)
        # A load that was under way may count for either.
        assert loaded_by(shared, steps, pipe.denoiser) <= bound * 1.15
        for _tile in range(3):
            pipe.vae.decode(x)
        assert loaded_by(shared, pipe.vae.decode, x) == 0
    assert torch.equal(pipe.denoiser(x), expected)
    assert shared.stats().peak["device"] <= 32 * LAYER


@torch.no_grad()
def test_a_method_that_calls_more_children_than_fit_keeps_most_of_them(device):
    model, x = stack(40), torch.ones(WIDTH, device=device)
    offloaded = offload(model, 32 * LAYER, device=device)
    assert [loaded_by(offloaded, model.forward, x) for _ in range(5)][-1] <= 24


@pytest.mark.parametrize(
    "kind", [list, tuple, lambda it: dict(zip(["train", "a.b"], it, strict=True))]
)
@torch.no_grad()
def test_shared_weights_stay_shared_and_undo_restores_every_part(kind, device):
    first, second, x = stack(3), stack(3), torch.ones(WIDTH)
    second[0].weight, second[1] = first[0].weight, first[1]
    expected = first(x), second(x)
    resident = copy.deepcopy(second).to(device)(x.to(device))
    models = kind([first, second])
    with offload(models, device=device) as offloaded:
        assert second[0].weight is first[0].weight and torch.equal(second(x.to(device)), resident)
        assert offloaded.stats().used["device"] == 4 * LAYER
        assert {handle(it) for it in (models, first, second, second[2])} == {offloaded}
        with pytest.raises(memlane.InvalidError, match="offloaded already"):
            offload([stack(1), second])
    assert second[0].weight is first[0].weight and type(first[0].weight) is nn.Parameter
    assert all(map(torch.equal, (first(x), second(x)), expected))
    assert not first._forward_hooks and vars(first).keys() == vars(stack(1)).keys()


def test_the_handle_lasts_as_long_as_the_model_and_no_longer():
    pipe = Pipeline(2)
    gc.disable()
    try:
        offloaded = weakref.ref(offload(pipe, device="cpu"))
        assert handle(pipe) is handle(pipe.components) is handle(nn.Sequential(pipe.vae))
        assert handle(pipe) is offloaded()
        used, pipe.encoder = handle(pipe).stats().used["device"], None
        assert handle(pipe).stats().used["device"] == used - 24 * LAYER
        for other in (copy.deepcopy(pipe.vae), pickle.loads(pickle.dumps(pipe.vae))):
            assert torch.equal(other.decode(torch.ones(WIDTH)), pipe.vae.decode(torch.ones(WIDTH)))
            with pytest.raises(memlane.InvalidError, match="the Vae isn't offloaded"):
                handle(other)
        del pipe
        assert offloaded() is None
    finally:
        gc.enable()


def test_what_is_no_model_or_has_no_one_offload_is_refused():
    first, second = stack(1), stack(1)
    for call, words in [
        (lambda: offload("gpt2"), "not a str"),
        (lambda: offload([first, "gpt2"]), "not a str"),
        (lambda: offload({}), "holds no torch.nn.Module"),
        (lambda: offload([first], checkpoint="."), "for one model"),
        (lambda: handle(first), "the Sequential isn't offloaded"),
        (lambda: handle(None), "not a NoneType"),
    ]:
        with pytest.raises(memlane.InvalidError, match=words):
            call()
    offload(first, device="cpu"), offload(second, device="cpu")
    with pytest.raises(memlane.InvalidError, match="2 offloads; ask for one of a, b"):
        handle({"a": first, "b": second})

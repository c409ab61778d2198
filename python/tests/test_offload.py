import copy
import io
import subprocess
import sys
import threading
import time

import numpy
import pytest
import torch
import transformers
from models import downloaded, llama, logits, on_meta, resident_logits, size_of, tokens
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import memlane
from memlane.torch import offload

REAL_MODELS = {
    "openai-community/gpt2": AutoModelForCausalLM,
    "google/flan-t5-small": AutoModelForSeq2SeqLM,
}
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}


@pytest.mark.parametrize("name", REAL_MODELS)
@pytest.mark.slow
def test_a_real_model_gives_the_same_bits_and_text_under_half_its_size(name, device, tmp_path):
    path, kind = downloaded(name), REAL_MODELS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)

    @torch.no_grad()
    def run(model):
        text = tokenizer.decode(model.generate(**prompt, **GREEDY)[0])
        return model(**prompt, labels=prompt.input_ids).logits, text

    model = kind.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():
        # Loading may leave a weight where it lies in the file, and kernels go by its alignment.
        parameter.data = parameter.data.clone()
    expected, budget = run(model.to(device)), size_of(model) * 45 // 100
    for subject, options in [
        (model, {"host_budget": budget, "spill_dir": tmp_path}),
        (on_meta(name, kind, dtype=torch.float32), {"checkpoint": path}),
    ]:
        handle = offload(subject, budget, device=device, **options)
        found = run(subject)
        assert torch.equal(found[0], expected[0]) and found[1] == expected[1]
        assert 0 < handle.stats().peak["device"] <= budget


@pytest.mark.parametrize("home", ["host", "disk", "checkpoint"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_llama_generates_the_same_from_every_tier(home, tied, device, tmp_path):
    model = llama(torch.bfloat16, tie_word_embeddings=tied)
    resident, budget = copy.deepcopy(model).to(device), size_of(model) // 4
    options = {} if home == "host" else {"host_budget": 0}
    options |= {"disk": {"spill_dir": tmp_path}, "checkpoint": {"checkpoint": tmp_path}}.get(
        home, {}
    )
    if home == "checkpoint":
        model.save_pretrained(tmp_path, max_shard_size="600KB")
        model = on_meta(tmp_path, dtype=torch.bfloat16)
    handle = offload(model, budget, device=device, **options)

    assert (model.device, model.dtype, handle.device) == (device, torch.bfloat16, device)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            # The last position alone isn't contiguous, which takes another path in `matmul`.
            found, expected = (it(tokens(device), logits_to_keep=1) for it in (model, resident))
            assert torch.equal(found.logits, expected.logits)
    found, expected = (it.generate(tokens(device), **GREEDY) for it in (model, resident))
    assert torch.equal(found, expected)
    stats = handle.stats()
    assert stats.peak["device"] <= budget
    assert stats.moved["host" if home == "host" else "file", "device"] > size_of(resident)


def test_a_model_that_reads_weights_outside_their_modules_runs(device):
    torch.manual_seed(1)
    sizes = {"d_model": 64, "d_ff": 128, "num_layers": 2, "decoder_start_token_id": 0}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=500, **sizes))
    expected = t5.eval().to(device).generate(tokens(device), **GREEDY)
    offload(t5, size_of(t5) // 3, device=device)
    assert torch.equal(t5.generate(tokens(device), **GREEDY), expected)

    attention, x = torch.nn.MultiheadAttention(32, 4).to(device), torch.randn(5, 2, 32).to(device)
    with torch.no_grad():
        expected = attention(x, x, x)[0]
        offload(attention, "1MiB", device=device)
        assert torch.equal(attention(x, x, x)[0], expected)


class Shuffled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(256, 256, bias=False) for _ in range(32))

    def forward(self, x, order=range(32)):
        for index in order:
            x = self.layers[index](x).tanh()
        return x


@torch.no_grad()
def test_later_passes_are_prefetched_and_a_changed_order_costs_only_speed(device):
    model, x = Shuffled().to(device), torch.randn(4, 256, device=device)
    orders = [range(32)] * 3 + [range(31, -1, -1), [3, 3, 9, 3], [], range(32)]
    expected = [model(x, order) for order in orders]
    handle = offload(model, size_of(model) // 2, device=device)
    assert all(torch.equal(model(x, it), y) for it, y in zip(orders, expected, strict=True))

    model(x)
    before = handle.stats()
    for layer in model.layers:
        # Without this time to arrive, a prefetched weight could still count as a miss.
        layer.register_forward_hook(lambda *_: time.sleep(0.005))
    model(x)
    after = handle.stats()
    loads = (after.moved["host", "device"] - before.moved["host", "device"]) * 32 // size_of(model)
    assert after.misses - before.misses < loads, "nothing was loaded ahead"
    assert loads <= 26, "the plan kept nothing from pass to pass"


@torch.no_grad()
def test_a_model_that_nearly_fits_pins_about_what_it_streams(device):
    layers = [torch.nn.Linear(1024, 1024, bias=False, device=device) for _ in range(48)]
    model, x = torch.nn.Sequential(*layers), torch.randn(1024, device=device)
    expected, size = model(x), size_of(model)
    handle = offload(model, size * 9 // 10, device=device)
    assert all(torch.equal(model(x), expected) for _ in range(12))
    # A tenth doesn't fit, and a quarter of the budget is loaded ahead.
    assert 0 < handle.stats().pinned < size // 2


@torch.no_grad()
def test_threads_and_streams_share_a_model(device):
    model, x = Shuffled().to(device), torch.randn(4, 256, device=device)
    expected, found = model(x).cpu(), []
    offload(model, size_of(model) // 8, device=device)

    @torch.no_grad()
    def work():
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            found.extend(model(x).cpu() for _ in range(3))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 9 and all(torch.equal(y, expected) for y in found)


@torch.no_grad()
def test_a_slow_kernel_keeps_its_weight(gpu):
    model, x = Shuffled().to(gpu), torch.randn(4, 256, device=gpu)
    expected = model(x)
    offload(model, size_of(model) // 16)
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(2_000_000))
    assert all(torch.equal(model(x), expected) for _ in range(3))


def test_buffers_are_written_and_layouts_kept(device):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
    model.to(memory_format=torch.channels_last)
    resident, x = copy.deepcopy(model).to(device), torch.randn(2, 3, 8, 8, device=device)
    with offload(model, "1MiB", device=device), torch.no_grad():
        assert torch.equal(model(x), resident(x))
    assert model[0].weight.stride() == resident[0].weight.stride()
    assert torch.equal(model[1].running_mean, resident[1].running_mean.cpu())


@torch.no_grad()
def test_a_weight_is_read_in_any_way_and_has_no_address(device):
    model = llama()
    expected, before = resident_logits(model, device), copy.deepcopy(model.state_dict())
    offload(model, size_of(model) // 8, device=device)
    weight = model.lm_head.weight

    # Kept, these would fill the budget if they held leases.
    views = {name: tensor.view(-1)[1:] for name, tensor in model.state_dict().items()}
    assert all(torch.equal(views[name].cpu(), before[name].view(-1)[1:]) for name in before)
    saved = io.BytesIO()
    torch.save(weight, saved)
    copies = [copy.deepcopy(weight), torch.load(io.BytesIO(saved.getvalue())), weight.T.T + 0]
    assert all(torch.equal(it.cpu(), before["lm_head.weight"]) for it in copies)
    if device.type == "cpu":
        assert (weight.detach().numpy() == before["lm_head.weight"].numpy()).all()
        for array in (weight.detach().numpy(), numpy.asarray(weight.detach())):
            with pytest.raises(ValueError, match="read-only"):
                array.fill(0)
    conjugate = before["lm_head.weight"].view(torch.complex64).conj()
    assert torch.equal(weight.view(torch.complex64).conj().cpu(), conjugate)
    assert "lm_head.weight" in repr(weight) and model.to(device) is model

    for ask in (
        weight.data_ptr,
        model.share_memory,
        lambda: torch.empty(0, device=device).set_(weight),
        lambda: torch.from_dlpack(weight.detach()),
    ):
        with pytest.raises(memlane.InvalidError, match="is offloaded"):
            ask()
    assert torch.equal(logits(model, device), expected)


def test_undo_gives_the_tensors_back_and_lets_the_model_train(device):
    model = llama(tie_word_embeddings=True)
    before, held = copy.deepcopy(model.state_dict()), model.model.norm.weight
    handle = offload(model, size_of(model) // 3, device=device)
    stale = model.state_dict()
    logits(model, device)
    with pytest.raises(memlane.InvalidError, match="offloaded already"):
        offload(model, "1GiB")
    handle.undo()
    handle.undo()

    assert all(type(it) is torch.nn.Parameter and it.is_cpu for it in model.parameters())
    assert all(torch.equal(it, before[name]) for name, it in model.state_dict().items())
    assert model.model.norm.weight is held
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert handle.stats().misses > 0
    model(tokens("cpu"), labels=tokens("cpu")).loss.backward()
    assert held.grad.abs().sum() > 0
    with pytest.raises(memlane.InvalidError, match="was undone"):
        stale["lm_head.weight"].sum()


def test_a_model_from_a_checkpoint_goes_back_to_meta_or_to_a_device(device, tmp_path):
    saved = llama(torch.bfloat16)
    saved.save_pretrained(tmp_path)
    model = on_meta(tmp_path, dtype=torch.float32)
    offload(model, "1MiB", checkpoint=tmp_path, device=device).undo()
    assert all(it.is_meta for it in [*model.parameters(), *model.buffers()])

    handle = offload(model, "1MiB", checkpoint=tmp_path, device=device)
    expected = logits(
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32").to(device), device
    )
    assert torch.equal(logits(model, device), expected)
    handle.undo(device)
    assert torch.equal(logits(model, device), expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"device_budget": 1000}, memlane.NoRoomError, "lm_head.weight and .* raise `device"),
        ({"device_budget": "lots"}, memlane.InvalidError, "is not a size"),
        ({"device_budget": -1}, memlane.InvalidError, "is not a size"),
        ({"host_budget": "1MiB"}, memlane.NoRoomError, "raise `host_budget`"),
        ({"spill_dir": "/proc/nowhere"}, memlane.IoError, "/proc/nowhere"),
        ({"checkpoint": "/nowhere"}, memlane.Error, "/nowhere"),
        ({"device": "meta"}, memlane.InvalidError, "must be cpu or cuda"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(options, error, words):
    model = llama()
    before = list(model.parameters())
    with pytest.raises(error, match=words):
        offload(model, **{"device_budget": "1MiB", "device": "cpu"} | options)
    assert all(new is old for new, old in zip(model.parameters(), before, strict=True))


def test_a_disk_that_fills_up_midway_loses_no_weight(tmp_path):
    script = """
import resource, signal, sys, torch, memlane.torch
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(40)))
before = [it.detach().clone() for it in model.parameters()]
resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
try:
    memlane.torch.offload(model, "4MiB", spill_dir=sys.argv[1], device="cpu")
except (memlane.NoRoomError, memlane.IoError):
    after = list(model.parameters())
    assert all(type(it) is torch.nn.Parameter for it in after)
    print(all(map(torch.equal, after, before)))
"""
    ran = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert ran.stdout == "True\n", ran.stderr


class Dropper(torch.utils.data.Dataset):
    """Its workers let go of everything that they have inherited."""

    def __init__(self, *held):
        self.held = list(held)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        for model in self.held:
            with pytest.raises(memlane.InvalidError, match="forked child"):
                model.layers[0].weight._memlane_source.buffer.read()
            model.layers = None
        self.held.clear()
        return index


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_do_no_harm(device, tmp_path):
    model, x = Shuffled().to(device), torch.randn(4, 256, device=device)
    expected = model(x)
    offload(model, "1MiB", host_budget="2MiB", spill_dir=tmp_path, device=device)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(Dropper(model), **options)
    assert [torch.equal(model(x), expected) for _ in loader] == [True] * 4

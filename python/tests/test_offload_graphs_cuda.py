"""A CUDA graph of an offloaded model holds its uploads, and never runs on memory that has gone."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
from graph import Graph
from models import llama, mixture, size_of
from torch import nn

import memlane
from memlane.torch import offload

pytestmark = pytest.mark.usefixtures("gpu", "no_grad")


def stack(count, seed=1):
    torch.manual_seed(seed)
    layers = (nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024)) for _ in range(count))
    return nn.Sequential(*layers).to("cuda", torch.bfloat16)


def inputs(count=3):
    return [torch.randn(4, 1024, device="cuda", dtype=torch.bfloat16) for _ in range(count)]


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9, 2])
@pytest.mark.parametrize("warm_ups", [1, 3])
def test_a_graph_gives_the_resident_bits_between_eager_passes(share, warm_ups):
    model, resident, xs = stack(24), stack(24), inputs()
    budget = int(size_of(model) * share)
    offloaded = offload(model, budget)
    graph, second = Graph(model, xs[0], warm_ups), Graph(model, xs[0][:2], warm_ups)
    for x in xs:
        assert torch.equal(graph(x), resident(x)) and torch.equal(model(x), resident(x))
        assert torch.equal(second(x[:2]), resident(x[:2]))
    assert offloaded.stats().peak["device"] <= budget


def test_a_graph_replays_after_other_models_have_run_and_after_an_undo():
    models, resident, xs = [stack(24), stack(24, 2)], stack(24), inputs()
    offloaded = offload(models, size_of(resident) * 3 // 4)
    graph = Graph(models[0], xs[0])
    for x in xs * 2:
        assert torch.equal(models[1](x), stack(24, 2)(x))
    assert torch.equal(graph(xs[1]), resident(xs[1]))
    offloaded.undo("cpu")
    del models, offloaded
    gc.collect()
    torch.cuda.empty_cache()
    others = offload(stack(48, 3), "64MiB"), torch.ones(1 << 28, device="cuda")
    assert torch.equal(graph(xs[2]), resident(xs[2])) and others


def test_a_default_budget_gives_way_but_for_what_a_graph_reads():
    model, resident, x = stack(24), stack(24), inputs()[0]
    torch.compiler.reset()
    offloaded, view = offload(model), model[20][0].weight.data
    graph = Graph(lambda it: model[3](it) @ view, x)
    offloaded._lender.limit.set_range(8 << 20, 8 << 20)
    assert offloaded.stats().used["device"] < size_of(model) // 3
    assert all(torch.equal(model(x), resident(x)) for _ in range(3))
    assert torch.equal(graph(x), resident[3](x) @ resident[20][0].weight)


def test_a_replay_sees_a_write_to_a_weight_that_stays_and_refuses_one_that_streams():
    model, resident, x = stack(24), stack(24), inputs()[0]
    offload(model, size_of(model) // 2)
    graph = Graph(model, x)
    stays = [type(it[0].weight) is nn.Parameter for it in model]
    for it in (model, resident):
        it[stays.index(True)][0].weight.mul_(2)
    assert torch.equal(graph(x), resident(x))
    for it in (model, resident):
        it[stays.index(False)][0].weight.mul_(2)
    with pytest.raises(memlane.InvalidError, match="has changed since this graph was captured"):
        graph(x)
    assert torch.equal(model(x), resident(x)) and torch.equal(Graph(model, x)(x), resident(x))


def test_weights_that_lie_only_on_disk_are_refused_with_what_to_change(tmp_path):
    model, resident, x = stack(24), stack(24), inputs()[0]
    offload(model, size_of(model) // 2, host_budget=0, spill_dir=tmp_path)
    with pytest.raises(memlane.Error, match="host_budget"):
        Graph(model, x)
    assert torch.equal(model(x), resident(x))


@pytest.mark.parametrize("kind", ["dense", "grouped_mm", "batched_mm"])
def test_a_language_model_is_captured(kind):
    model = llama(torch.bfloat16) if kind == "dense" else mixture(torch.bfloat16, kind)
    resident, ids = copy.deepcopy(model).cuda(), torch.ones(1, 1, dtype=torch.int64, device="cuda")
    offloaded = offload(model, size_of(model) // 2)
    ours, theirs = (
        Graph(lambda x, it=it: it(x, use_cache=False).logits, ids) for it in (model, resident)
    )
    before = offloaded.stats().rows
    assert all(torch.equal(ours(ids * it), theirs(ids * it)) for it in range(1, 9))
    rows = offloaded.stats().rows - before
    assert rows.passes == 8 and rows.misses > 0
    long = torch.arange(100, device="cuda")[None]
    assert torch.equal(model(long).logits, resident(long).logits)
    assert torch.equal(ours(ids), theirs(ids))


def test_reduce_overhead_records_a_graph():
    model, resident, xs = stack(12), stack(12), inputs(5)
    offloaded = offload(model, size_of(model) // 2)
    torch.compiler.reset()
    ours, theirs = (
        torch.compile(it, fullgraph=True, mode="reduce-overhead") for it in (model, resident)
    )
    for x in xs:
        before = offloaded.stats()
        assert torch.equal(ours(x).clone(), theirs(x))
    after = offloaded.stats()
    assert (after.hits, after.misses) == (before.hits, before.misses)
    torch.compiler.reset()


@pytest.mark.parametrize("way", ["eager", "graph", "compiled"])
def test_a_triton_kernel_takes_a_streamed_weight(way):
    from triton_layer import Shifted

    model, resident = (nn.Sequential(*map(Shifted, range(12))).cuda() for _ in range(2))
    x = torch.randn(Shifted.WIDTH, device="cuda")
    offload(model, size_of(model) // 4)
    ways = {"eager": lambda: model, "graph": lambda: Graph(model, x)}
    ours = ways.get(way, lambda: torch.compile(model, fullgraph=True))()
    assert all(torch.equal(ours(x), resident(x)) for _ in range(3))


def test_cudnns_lstm_takes_streamed_weights():
    torch.manual_seed(1)
    model = nn.ModuleList(nn.LSTM(256, 256) for _ in range(6)).cuda()
    resident, x = copy.deepcopy(model), torch.randn(5, 2, 256, device="cuda")
    offload(model, size_of(model) // 3)
    for ours, theirs in [*zip(model, resident, strict=True)] * 2:
        assert torch.equal(ours(x)[0], theirs(x)[0])


def test_a_weight_that_was_lent_during_a_capture_is_refused_once_it_is_written():
    model, resident, x = stack(24), stack(24), inputs()[0]
    offload(model, size_of(model) // 8)
    layer, graphs = model[5][0], []

    def forward(x):
        assert layer.weight.data_ptr()
        graphs.append(Graph(lambda it: it @ layer.weight, x))
        return x

    layer.forward = forward
    layer(x)
    assert torch.equal(graphs[0](x), x @ resident[5][0].weight)
    layer.weight.mul_(2)
    with pytest.raises(memlane.InvalidError, match="has changed since this graph was captured"):
        graphs[0](x)


@torch.no_grad()
def print_after_a_kernels_write_in_a_graph():
    from triton_layer import Overwritten

    model = nn.Sequential(*map(Overwritten, range(12))).cuda()
    offload(model, size_of(model) // 6)
    x = torch.zeros(Overwritten.WIDTH, device="cuda")
    graph = Graph(model, x)
    print("unchanged:", graph(x).sum().item(), flush=True)
    print("written:", graph(x + 1).sum().item(), flush=True)


def test_a_kernels_write_to_a_streamed_weight_fails_the_replay():
    ended = subprocess.run([sys.executable, __file__, "write"], capture_output=True, text=True)
    assert "unchanged:" in ended.stdout and "written:" not in ended.stdout, ended.stderr
    assert ended.returncode and "assert" in ended.stderr


@torch.no_grad()
def print_a_row_that_is_out_of_range(way):
    model, index = mixture(torch.bfloat16), torch.ones(1, 1, dtype=torch.int64, device="cuda")
    offload(model, size_of(model) // 2)
    model(index)
    table, experts = model.model.embed_tokens, model.model.layers[0].mlp.experts
    ways = {"graph": lambda: Graph(table, index), "experts": lambda: experts.down_proj.__getitem__}
    look_up = ways.get(way, lambda: torch.compile(table, backend="aot_eager"))()
    print("in range:", look_up(index).sum().item(), flush=True)
    print("out of range:", look_up(index * 500).sum().item(), flush=True)


@pytest.mark.parametrize("way", ["graph", "compiled", "experts"])
def test_no_result_of_an_index_that_is_out_of_range_can_be_read(way):
    # As with a resident table, the process can't use the GPU afterwards.
    ended = subprocess.run([sys.executable, __file__, way], capture_output=True, text=True)
    assert "in range:" in ended.stdout and "out of range:" not in ended.stdout, ended.stderr
    assert ended.returncode == 1 and "assert" in ended.stderr


if __name__ == "__main__":
    if sys.argv[1] == "write":
        print_after_a_kernels_write_in_a_graph()
    else:
        print_a_row_that_is_out_of_range(sys.argv[1])

"""What outlives what: tensors, regions, forked workers and the process."""

import gc
import subprocess
import sys

import torch
from regions import MIB, filled, is_mapped, same

from memlane.torch import Region


def test_tensors_outlive_their_region(device):
    both = filled(Region(device), 4096, 33 * MIB)
    gc.collect()
    torch.cuda.empty_cache()
    assert same(*both)


def test_memory_goes_back_with_the_last_tensor():
    (tensor,), _ = filled(Region("cpu"), 4096)
    address, view = tensor.data_ptr(), tensor[1:]
    del tensor
    assert is_mapped(address)
    del view
    assert not is_mapped(address)


def test_a_tensor_may_die_in_its_sleep(device):
    region = Region(device)
    tensors, expected = filled(region, 4096, 4096, 33 * MIB)
    region.sleep()
    del tensors[1:]
    torch.cuda.empty_cache()
    region.wake()
    assert same(tensors, expected[:1])


ENDING = """
import gc, sys, torch, memlane
from memlane.torch import Region

device, folder = sys.argv[1:]
regions = [Region(device, spill_dir=folder) for _ in range(4)]
models = [torch.nn.Linear(64, 64) for _ in regions]
for region, model in zip(regions, models):
    region.adopt(model)
expected = [model.weight.cpu().clone() for model in models]
regions[0].sleep("host")
regions[1].sleep("disk")

def in_worker(batch):
    try:
        regions[0].wake()
    except memlane.InvalidError as error:
        regions.clear()
        if device == "cpu":
            models.clear()
        gc.collect()
        return str(error)

del region, model
options = dict(num_workers=1, collate_fn=in_worker, multiprocessing_context="fork", timeout=60)
(answer,) = torch.utils.data.DataLoader([0], **options)
assert "forked" in answer
for n, to in enumerate(["host", "disk"]):
    regions[n].wake()
    assert torch.equal(models[n].weight.cpu(), expected[n])
    regions[n].sleep(to)
del regions[3]
print("done")
"""


def test_a_forked_worker_and_the_exit_do_no_harm(device, tmp_path):
    command = [sys.executable, "-c", ENDING, str(device), tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "done\n"), ended.stderr

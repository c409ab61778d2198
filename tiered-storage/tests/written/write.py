"""Writes the files beside this one, with the libraries whose formats they are."""

from pathlib import Path

import gguf
import numpy as np
import torch

here = Path(__file__).parent

base = torch.arange(24, dtype=torch.int16).view(4, 6)
tensors = {
    "base": base,
    "tied": base.detach(),
    "transposed": base.t(),
    "columns": base[1:, 1::2],
    "expanded": base[3, :2].expand(3, 2),
    "bias": torch.nn.Parameter(torch.tensor([0.5, -2.0])),
}
saved = {"epoch": 7, "betas": (0.5, 0.25), "state_dict": tensors}
torch.save(saved, here / "legacy.pt", _use_new_zipfile_serialization=False)
torch.save(saved | {"scale": torch.ones(2, dtype=torch.float8_e4m3fn)}, here / "zip.pt")
torch.save(torch.nn.Sequential(torch.nn.PReLU()), here / "module.pt", pickle_protocol=4)

writer = gguf.GGUFWriter(here / "model.gguf", "llama")
writer.add_block_count(2)
writer.add_token_list(["a", "bc"])
writer.add_array("nested", [[1.5], [2.5, 3.5]])
blocks = np.arange(2 * 36, dtype=np.uint8).reshape(2, 36)
writer.add_tensor("blocks", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
writer.add_tensor("norm", np.array([0.5, -2.0], np.float32))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()

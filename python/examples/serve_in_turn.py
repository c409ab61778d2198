"""Serves several models in turn on one GPU: only the one that answers has any of its memory.

    python serve_in_turn.py                        three small Llamas with random weights
    python serve_in_turn.py MODEL MODEL...         names or folders that `transformers` can load
    python serve_in_turn.py --spill-dir DIR        sleep on disk, not in host memory

On a GPU each model's forward pass is captured once, and replayed after every wake.
"""

import argparse
import time

import torch
import transformers

from memlane.torch import Region

WINDOW = 32


class Server:
    """Continues a text greedily, in a window of a fixed size, since a graph's shapes are fixed."""

    def __init__(self, model: torch.nn.Module, device: str | None, spill_dir: str | None) -> None:
        # The weights never change, so a sleep needn't save them again.
        self.region = Region(device, spill_dir=spill_dir, frozen=True)
        self.spill_dir = spill_dir
        self.model = model.eval()
        self.tokens = torch.zeros(1, WINDOW, dtype=torch.long)
        # Given its mask, a model doesn't look at values on the host, which a graph can't do.
        dtype = next(model.parameters()).dtype
        self.mask = torch.full((1, 1, WINDOW, WINDOW), -torch.inf, dtype=dtype).triu(1)
        self.region.adopt(self.model, self.tokens, self.mask)
        self.graph = None
        self.logits = self.forward()  # Libraries set themselves up on their first call.
        if self.region.device.type == "cuda":
            with self.region.capture() as self.graph:
                self.logits = self.forward()

    @torch.no_grad()
    def forward(self) -> torch.Tensor:
        logits: torch.Tensor = self.model(
            self.tokens, attention_mask=self.mask, use_cache=False
        ).logits
        return logits

    def sleep(self) -> None:
        self.region.sleep("host" if self.spill_dir is None else "disk")

    def answer(self, prompt: list[int], count: int) -> list[int]:
        self.tokens.zero_()[0, : len(prompt)] = torch.tensor(prompt)
        for at in range(len(prompt), len(prompt) + count):
            if self.graph is None:
                self.logits = self.forward()
            else:
                self.graph.replay()
            self.tokens[0, at] = self.logits[0, at - 1].argmax()
        return self.tokens[0, len(prompt) : len(prompt) + count].tolist()


def load(name: str) -> torch.nn.Module:
    model: torch.nn.Module
    if not name.startswith("random-"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        return model
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=1000,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["random-1", "random-2", "random-3"])
    parser.add_argument("--device", help="by default, the GPU if there is one")
    parser.add_argument("--spill-dir")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    servers = {}
    for name in options.models:
        servers[name] = Server(load(name), options.device, options.spill_dir)
        servers[name].sleep()

    for _ in range(options.rounds):
        for name, server in servers.items():
            start = time.perf_counter()
            server.region.wake()
            woke = time.perf_counter() - start
            tokens = server.answer([1, 15, 27], 6)
            held = sum(it.region.stats().device for it in servers.values())
            server.sleep()
            print(f"{name}: {tokens}; woke in {woke * 1e3:.1f} ms; all hold {held / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()

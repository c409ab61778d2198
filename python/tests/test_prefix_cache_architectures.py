"""Every causal language model of the installed `transformers` restores rightly, or goes without."""

import pytest
import torch
import transformers
from architectures import Unbuildable, build
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import memlane
from memlane.torch import cache_prefixes

MUST_RESTORE = {"llama", "qwen2", "qwen3", "qwen3_moe", "gpt2", "gpt_neox", "opt", "mixtral"}

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def logits(model, prompt):
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    mask = torch.ones_like(prompt)
    return torch.stack(model.generate(input_ids=prompt, attention_mask=mask, **options).logits)


@pytest.mark.parametrize("name", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_an_architecture_gives_the_results_of_one_pass(name, tmp_path):
    first, second = torch.randint(5, 30, (2, 1, 29), generator=torch.Generator().manual_seed(5))
    second[0, :19] = first[0, :19]
    try:
        model, _ = build(name, tmp_path / "model")
        if not isinstance(model, transformers.GenerationMixin):
            raise Unbuildable("its tiny model has another head")
        expected = logits(model, second)
    except Exception as error:
        assert name not in MUST_RESTORE
        pytest.skip(f"doesn't generate in transformers itself: {error!r:.100}")
    with memlane.Cache(tmp_path / "cache", disk_budget="16MiB", device="cpu") as cache:
        try:
            handle = cache_prefixes(model, cache, page_tokens=8)
        except memlane.UnsupportedError:
            assert name not in MUST_RESTORE
            return
        logits(model, first)
        torch.testing.assert_close(logits(model, second), expected, rtol=1e-3, atol=1e-3)
    stats = handle.stats()
    assert stats.restored_tokens == 16 or (stats.reasons and name not in MUST_RESTORE), stats

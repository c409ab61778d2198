import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode

from memlane.torch._arguments import tensors
from memlane.torch._writes import is_known, written


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


class Witness(TorchFunctionMode):
    """Holds what `written` says of each call against what the call does."""

    def __init__(self):
        super().__init__()
        self.said, self.seen, self.unforeseen = set(), set(), set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        dense = [it for it in tensors((args, kwargs)) if it.layout == torch.strided]
        before, said = [bits(it) for it in dense], written(func, args, kwargs)
        memories = {it.untyped_storage()._cdata for it in said if it.layout == torch.strided}
        result = func(*args, **kwargs)
        if said:
            self.said.add(func.__name__)
        for tensor, old in zip(dense, before, strict=True):
            if not torch.equal(bits(tensor), old):
                is_said = tensor.untyped_storage()._cdata in memories
                (self.seen if is_said else self.unforeseen).add(func.__name__)
        return result


@pytest.mark.slow
def test_every_write_in_pytorchs_operator_samples_is_foreseen():
    from torch.testing._internal.common_methods_invocations import op_db

    witness = Witness()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info in op_db:
            if not info.supports_dtype(torch.float32, "cpu") or "jiterator" in info.name:
                continue
            many = 40 if "norm" in info.name or "embedding" in info.name else 2
            for _, sample in zip(
                range(many), info.sample_inputs("cpu", torch.float32), strict=False
            ):
                for form in filter(None, (info.op, info.inplace_variant)):
                    try:
                        with witness:
                            form(sample.input, *sample.args, **sample.kwargs)
                    except (RuntimeError, TypeError, ValueError, IndexError):
                        # Not every sample suits the form that works in place.
                        continue
    assert witness.unforeseen == set()
    assert {"add_", "batch_norm", "native_batch_norm", "instance_norm", "embedding"} <= witness.seen
    # No call that only reads is taken for a write, unless it asks to work in place.
    assert all(it.endswith("_") or "dropout" in it for it in witness.said - witness.seen)


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics_are_written_only_in_training(training):
    x, mean, var = torch.randn(4, 3), torch.zeros(3), torch.ones(3)
    rest = (None, None, mean, var, training, 0.1, 1e-5)
    for func, args, kwargs in [
        (torch.nn.functional.batch_norm, (x, mean, var), {"training": training}),
        (torch.batch_norm, (x, *rest, False), {}),
        (torch.ops.aten.native_batch_norm.default, (x, *rest), {}),
    ]:
        assert list(map(id, written(func, args, kwargs))) == [id(mean), id(var)] * training


def test_only_pytorchs_own_functions_are_known():
    op = torch.library.custom_op(
        "memlane_test::same", mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op(torch.clone)
    assert all(map(is_known, [torch.add, torch.Tensor.sum, torch.norm, torch.ops.aten.mm.default]))
    assert not any(map(is_known, [bits, torch.ops.memlane_test.same.default]))

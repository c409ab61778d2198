"""What autograd keeps on a parameter, for the tensor that takes that parameter's place."""

import torch

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def carry_hooks(old: torch.Tensor, new: torch.Tensor) -> None:
    """The tables stay the same objects, so the hooks' handles still remove them."""
    for name in _HOOKS:
        if (hooks := getattr(old, name)) is not None:
            setattr(new, name, hooks)


def carry_gradient(old: torch.Tensor, new: torch.Tensor, gradient: torch.Tensor | None) -> bool:
    """Says whether `new` can have that gradient, which is on its device."""
    dtype = new.dtype if old.grad_dtype == old.dtype else old.grad_dtype
    if gradient is not None and (
        dtype not in (None, gradient.dtype) or gradient.shape != new.shape
    ):
        return False
    new.grad = None
    if dtype != new.grad_dtype:
        new.grad_dtype = dtype
    new.grad = gradient
    return True

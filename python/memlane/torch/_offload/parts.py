"""The models that `offload` is given: one, a pipeline's, or those of a list, a tuple or a dict."""

from collections.abc import Iterator, Mapping

import torch

from ..._errors import InvalidError


def parts_of(target: object) -> dict[str, torch.nn.Module]:
    """Each model once, by a name for errors. A lone one has the empty name."""
    parts: dict[int, tuple[str, torch.nn.Module]] = {}
    for path, model in _models_in(target, (), is_strict=True):
        parts.setdefault(id(model), ("/".join(path).replace(".", "_"), model))
    if not parts:
        raise InvalidError(f"the {type(target).__name__} holds no torch.nn.Module")
    return dict(parts.values())


def as_one(parts: dict[str, torch.nn.Module]) -> torch.nn.Module:
    """A module that holds them all, so that the tensors which they share are found as ties."""
    if "" in parts:
        return parts[""]
    whole = torch.nn.Module()
    # `add_module` refuses names such as "train".
    whole._modules.update(parts)
    return whole


def _models_in(
    target: object, path: tuple[str, ...], is_strict: bool
) -> Iterator[tuple[tuple[str, ...], torch.nn.Module]]:
    """A pipeline's components have tokenizers and the like among them, and a list doesn't."""
    if isinstance(target, torch.nn.Module):
        yield path, target
    elif isinstance(target, list | tuple):
        for index, item in enumerate(target):
            yield from _models_in(item, (*path, str(index)), is_strict and item is not None)
    elif isinstance(target, Mapping):
        for key, item in target.items():
            yield from _models_in(item, (*path, str(key) or "_"), is_strict=False)
    elif hasattr(type(target), "components"):
        # That property refuses a pipeline whose attributes aren't just its constructor's.
        models = {key: it for key, it in vars(target).items() if isinstance(it, torch.nn.Module)}
        yield from _models_in(models, path, is_strict)
    elif is_strict:
        raise InvalidError(
            "expected a torch.nn.Module, a diffusers pipeline, or a list, tuple or dict of those, "
            f"not a {type(target).__name__}"
        )

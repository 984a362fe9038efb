"""The modules and losses whose every effect is known, so that copies of them do what the originals would."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from fedloom.engines.torch.losses import KNOWN
from fedloom.engines.torch.weights import HOOKS, all_tensors, share_memory

# Each class, with the names of the parameters that it uses.
_LAYERS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((
        nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d,
        nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm,
    ), ("weight", "bias")),
    **dict.fromkeys((nn.Embedding, nn.PReLU, nn.RMSNorm), ("weight",)),
    **dict.fromkeys((
        nn.Sequential, nn.Identity, nn.Flatten, nn.Unflatten,
        nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d,
        nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardtanh,
        nn.Softplus, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax,
        nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d,
        nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d,
    ), ()),
}  # fmt: skip
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_LOSSES = {kind: function for kind, function, _ in KNOWN}


def is_known(module: Any, losses: Iterable[Any]) -> bool:
    """Whether all are torch's own, of the listed classes themselves, with nothing attached and nothing tied."""
    if has_global_hooks():
        return False
    parts = [part for _, part in module.named_modules(remove_duplicate=False)]
    if not (all(map(_is_known_layer, parts)) and all(map(_is_known_loss, losses))):
        return False
    weights = all_tensors(module).values()
    return all(map(_is_bare_tensor, weights)) and not share_memory(weights)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{name}") for name in HOOKS)


def settings_of(module: Any) -> list[Any]:
    """What a copy of a known module keeps of it, but for its weights and its mode."""
    return [
        (type(part), [value for name, value in vars(part).items() if _is_setting(name, value)])
        for _, part in module.named_modules(remove_duplicate=False)
    ]


def keeps_rows_apart(module: Any) -> bool:
    """Whether, in inference mode, each output of a known module depends on its own row alone."""
    return not any(map(_mixes_rows, module.modules()))


def _mixes_rows(part: Any) -> bool:
    if isinstance(part, BATCH_NORMS):
        return part.running_mean is None
    axis = getattr(part, "dim", getattr(part, "start_dim", 1))
    return axis is None or not (axis > 0 or axis == -1)


def _is_setting(name: str, value: Any) -> bool:
    return name != "training" and isinstance(value, int | float | str | tuple | None)


def _is_known_layer(part: Any) -> bool:
    if type(part) not in _LAYERS or not part._parameters.keys() <= {*_LAYERS[type(part)]}:
        return False
    # With `max_norm`, an embedding writes to its weight. A layer's own children are never called.
    writes = type(part) is nn.Embedding and part.max_norm is not None
    return _is_bare(part) and not writes and (type(part) is nn.Sequential or not part._modules)


def _is_known_loss(loss: Any) -> bool:
    if type(loss) in _LOSSES:
        return _is_bare(loss) and not any(
            each.requires_grad for each in (*loss.parameters(), *loss.buffers())
        )
    if type(loss) is partial:
        learns = any(getattr(value, "requires_grad", False) for value in loss.keywords.values())
        return not loss.args and not learns and _is_known_loss(loss.func)
    return isinstance(loss, str) or any(loss is function for function in _LOSSES.values())


def _is_bare(part: Any) -> bool:
    """It has no hook, no method of its own, and no tensor that it did not register."""
    held = vars(part)
    return not any(held[name] for name in HOOKS) and not any(
        callable(value) or isinstance(value, torch.Tensor) for value in held.values()
    )


def _is_bare_tensor(tensor: Any) -> bool:
    if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.layout != torch.strided:
        return False
    if tensor.dtype == torch.bfloat16:  # The fast paths copy through NumPy.
        return False
    return tensor.is_leaf and not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks)

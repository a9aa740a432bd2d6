"""What both back ends need to know of, and do to, any torch module."""

from __future__ import annotations

import torch
from torch import nn

_DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def _dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Find dropout layers, and the number named `dropout` that FederatedScope's models keep."""
    return [
        (module, "p" if isinstance(module, _DROPOUTS) else "dropout")
        for module in model.modules()
        if isinstance(module, _DROPOUTS) or isinstance(getattr(module, "dropout", None), (int, float))
    ]


def has_dropout(model: nn.Module) -> bool:
    return bool(_dropout_rates(model))


def set_dropout(model: nn.Module, rate: float) -> None:
    for module, attribute in _dropout_rates(model):
        setattr(module, attribute, rate)


def smallest_batch(model: nn.Module) -> int:
    """BatchNorm over features cannot train on one sample, so such a batch is skipped."""
    return 1 + any(isinstance(module, nn.BatchNorm1d) for module in model.modules())


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Return whether to compute in bfloat16. `auto` does where the hardware has it."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, check, bool)() for check in checks)

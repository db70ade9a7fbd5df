"""What `precision=auto` stands for."""

import torch

from bdlrun.core.devices import lacks_hardware_for
from bdlrun.settings import Config

# For each built-in model, the fastest precision whose results were those of float32 on a GPU,
# within the noise of seeds. `scripts/gpu-study` makes that check, and names the entries for this
# table. No model has been checked yet, so `auto` is float32 everywhere.
CHECKED_ON_A_GPU: dict[str, str] = {}


def settled_precision(config: Config, device: torch.device) -> str:
    """Returns the precision of the gradients. A run stores it, and so resumes with the same."""
    if config.precision != "auto":
        return config.precision
    checked = CHECKED_ON_A_GPU.get(config.model.kind)
    if checked is None or device.type != "cuda" or config.method.needs_float32:
        return "float32"
    return "float32" if lacks_hardware_for(checked, device) else checked

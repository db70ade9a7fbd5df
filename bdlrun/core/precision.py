"""Lower precision for the network's passes in a gradient. All that is kept stays float32."""

import torch

# The relative size of a rounding error.
ROUNDING = {"float32": 1e-6, "tf32": 2.0**-11, "bfloat16": 2.0**-8}


def in_bfloat16(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def lacks_hardware_for(precision: str, device: torch.device) -> str | None:
    """What it then does to the speed."""
    if device.type == "cuda":
        is_supported = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        cpu = torch.cpu.get_capabilities()
        has_instructions = any(cpu.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        is_supported = precision == "bfloat16" and (device.type == "mps" or has_instructions)
    if precision == "float32" or is_supported:
        return None
    effect = "changes nothing" if precision == "tf32" else "will most likely be slower"
    return f"This device has no {precision} instructions, so precision={precision} {effect}."

"""The acceptance tables of a Gibbs run, and what they warn of."""

import numpy as np

from bdlrun.core.remarks import Remark
from bdlrun.methods.base import Table
from bdlrun.methods.mcmc.gibbs.blocks import Blocks

# With fewer sweeps, a healthy block too may go without an acceptance.
_SWEEPS_TO_JUDGE = 100
_STUCK_RATE = 0.01
_TIMID_RATE = 0.8


def acceptance_tables(blocks: Blocks, variances: np.ndarray, rates: np.ndarray) -> dict[str, Table]:
    """`rates` is `[chains, blocks]`. Blocks tuned apart give their layer a geometric mean."""
    pooled, sizes = rates.mean(0), np.diff(blocks.bounds)
    by_layer = []
    for layer, name in enumerate(blocks.layer_names):
        own = variances[blocks.layer == layer]
        by_layer.append(
            {
                "layer": layer + 1,
                "name": name,
                "blocks": len(own),
                "proposal_variance": float(
                    own[0] if np.ptp(own) == 0 else np.exp(np.log(own).mean())
                ),
                "acceptance_rate": float(pooled[blocks.layer == layer].mean()),
            }
        )
    columns = (blocks.layer + 1, sizes, variances, pooled)
    by_block = [
        {"block": b, "layer": layer, "size": size, "proposal_variance": v, "acceptance_rate": rate}
        for b, (layer, size, v, rate) in enumerate(zip(*(c.tolist() for c in columns), strict=True))
    ]
    return {"acceptance": by_layer, "blocks": by_block}


def acceptance_warnings(
    blocks: Blocks, rates: np.ndarray, sweeps: int, adapted: bool
) -> list[Remark]:
    warnings = []
    stuck = rates.min(0) < _STUCK_RATE
    if sweeps >= _SWEEPS_TO_JUDGE and stuck.any():
        layers = ", ".join(str(layer + 1) for layer in np.unique(blocks.layer[stuck]))
        warnings.append(
            Remark(
                "stuck_blocks",
                f"{stuck.sum()} of {len(blocks)} blocks, in layer {layers}, are stuck: a chain "
                f"accepted under {_STUCK_RATE:.0%} of their proposals. Use method.adapt=true "
                "method.adapt_per=block, smaller blocks, or a lower method.proposal_variance.",
            )
        )
    if sweeps >= _SWEEPS_TO_JUDGE and rates.mean() > _TIMID_RATE:
        remedy = "Raise method.burn_in" if adapted else "Use method.adapt=true"
        warnings.append(
            Remark(
                "timid_proposals",
                f"{rates.mean():.0%} of the proposals were accepted, so the steps are small and "
                f"the chain moves slowly. {remedy}, or raise method.proposal_variance.",
            )
        )
    return warnings

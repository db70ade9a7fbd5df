"""Whether a module is the one that stored draws were made for."""

import logging
from typing import Any

from torch import Tensor, nn

from bdlrun.core.network import adoption, shared_noise
from bdlrun.core.network.derived_state import refresh_state
from bdlrun.core.network.probe import Probe
from bdlrun.core.network.weights import infer_only, inferred

log = logging.getLogger(__name__)


def difference_from_stored(
    module: nn.Module,
    rows: Tensor,
    outputs: int | None,
    parameters: list[dict[str, Any]],
    stored: Probe | None,
    refreshes_state: bool = True,
) -> str | None:
    """Takes in the module as it was taken in then, and says how it differs, if it does.

    `outputs` is None for a built-in architecture, which needs no taking in.
    """
    parameters = [each for each in parameters if each["name"] != shared_noise.NAME]
    if outputs is not None:
        adoption.count_outputs(module, rows, (outputs,))
        if refreshes_state:
            refresh_state(module, rows[:3])
        infer_only(module, [each["name"] for each in parameters])
    if parameters != [{"name": n, "shape": list(p.shape)} for n, p in inferred(module).items()]:
        return "it has other parameters than the stored draws"
    if stored is None:
        return None
    if stored.is_log_probability:
        adoption.read_as_log_probability(module)
    found = Probe.of(module, stored.rows)
    difference = stored.difference(found)
    if not difference and found.definition != stored.definition:
        log.warning(
            "The model's code or attributes are not quite those of the stored posterior, though it "
            "computes the same for the stored probe."
        )
    return difference

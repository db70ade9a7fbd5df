"""Opening the file that `Posterior.save` wrote, for the module that it was made with."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import nn

from bdlrun import likelihoods, priors
from bdlrun.core.devices import exact_arithmetic, resolve_device
from bdlrun.core.network import adoption
from bdlrun.core.network.drawn import DrawnNetworks, dtype_of
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.named_inputs import stored_parts, take_apart_for
from bdlrun.core.network.probe import Probe, probe_rows
from bdlrun.core.network.recognising import difference_from_stored
from bdlrun.core.remarks import Remark
from bdlrun.errors import UsageError
from bdlrun.likelihoods.custom import likelihood_probe
from bdlrun.posterior import FILE_VERSION, Origin, Posterior


@exact_arithmetic()
def open_posterior(
    path: Path, module: nn.Module | None, device: str | torch.device, likelihood: Any
) -> Posterior:
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})["bdlrun"])
            tensors = {name: file.get_tensor(name).float().clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged, or is not a file that Posterior.save wrote. Name such a file, or "
            "a run's folder."
        ) from error
    if about["version"] > FILE_VERSION:
        raise UsageError(f"{path} was saved by a newer bdlrun. Upgrade bdlrun to open it.")
    if module is None:
        raise UsageError(f"{path} holds no code. Open it with bdlrun.load(path, module=module).")

    chosen = _built(likelihoods, about["likelihood"]) or _own_likelihood(path, about, likelihood)
    bound = chosen.for_targets(about["classes"], about["targets"], about["outputs"])
    if (probe := about["likelihood_probe"]) and not np.allclose(
        likelihood_probe(bound) or 0, probe
    ):
        raise UsageError(f"The likelihood is not the one that {path} was made with. Restore it.")
    own, stored = adoption.own_copy(module), Probe(**about["probe"])
    take_apart_for(own, parts := stored_parts(about.get("input_parts")))
    rows = probe_rows(stored.rows)[:16]
    if difference := difference_from_stored(
        own, rows, about["outputs"], about["parameters"], stored
    ):
        raise UsageError(
            f"The module is not the one that {path} was made with: {difference}. Restore its code "
            "and frozen weights as they were."
        )
    network = FlatNetwork(own, rows.to(resolve_device(device)), noises=bound.shared_noises)
    origin = Origin(
        prior=_built(priors, about["prior"]),
        likelihood=chosen,
        classes=about["classes"],
        targets=about["targets"],
        rows=stored.rows,
    )
    return Posterior(
        DrawnNetworks(network, tensors["theta"], tensors.get("centres"), dtype_of(module)),
        bound,
        about["chains"],
        about["diagnostics"],
        [Remark(*each) for each in about["warnings"]],
        [Remark(*each) for each in about["notes"]],
        origin,
        parts=parts,
    )


def _built(package: Any, keys: dict[str, Any] | None) -> Any:
    """The package's built-in class of that kind, with these keys. None for the user's own."""
    if keys is None or keys["kind"] == "custom":
        return None
    classes = {getattr(package, name).kind: getattr(package, name) for name in package.__all__}
    return classes[keys["kind"]](**{key: value for key, value in keys.items() if key != "kind"})


def _own_likelihood(path: Path, about: dict[str, Any], given: Any) -> likelihoods.Likelihood:
    if given is None:
        raise UsageError(f"{path} was made with a likelihood of your own. Give it as likelihood=.")
    return likelihoods.Custom.of_any(given, about["outputs"] // about["targets"])

"""The draws of a posterior, as a module."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

from bdlrun.core.atomic_files import write_atomically
from bdlrun.core.network.derived_state import fill_singular_vectors
from bdlrun.core.network.drawn import DrawnNetworks
from bdlrun.core.network.named_inputs import Parts, like_parts
from bdlrun.core.network.probe import Probe
from bdlrun.core.remarks import Remark
from bdlrun.core.rows import as_numbers
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.likelihoods.custom import likelihood_probe
from bdlrun.likelihoods.predictive import Mixture, over_classes
from bdlrun.priors import Prior

# Of the file that `save` writes. Raise this, with an upgrade and a fixture, if its content changes.
FILE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a posterior of `sample` was made with, so that it can be saved and gone on from."""

    # As passed to `sample`. `prior` is None if it was custom and the posterior was loaded.
    prior: Prior | None
    likelihood: Likelihood
    classes: int
    targets: int
    # Rows like the training rows, as `network.probe` describes them.
    rows: dict[str, Any] = field(default_factory=dict)


class Units(nn.Module):
    """The standardisation between a user's own values and those that the network sees."""

    input_mean: Tensor
    input_std: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(self, input_shape: tuple[int, ...], **values: Tensor) -> None:
        super().__init__()
        self.input_shape = input_shape
        for name, value in values.items():
            self.register_buffer(name, value)

    def laid_out(self, x: Tensor) -> Tensor:
        """As the run's network takes its rows, which is how a run reads arrays of pictures too."""
        shape, given = self.input_shape, tuple(x.shape[1:])
        if tuple(x.shape[-len(shape) :]) == shape and len(given) >= len(shape):
            return x
        if len(shape) == 3 and given == (*shape[1:], shape[0]):
            return x.movedim(-1, 1)
        if shape == (1, *given):
            return x[:, None]
        raise UsageError(
            f"The input has shape {list(x.shape)}, but the posterior was fitted to rows of shape "
            f"{list(shape)}. Give one or more such rows."
        )


class Posterior(nn.Module):
    """Draws of a network's weights. Calling it gives the outputs of all of them.

    It is differentiable in its inputs, moves and converts with `.to`, and can be given to
    `torch.export`. `len(posterior)` is the number of draws, which stand chain after chain.

    Attributes:
        chains: The chain of each draw.
        diagnostics: The method's metrics, such as `passes`, `rhat_predictions` and
            `acceptance_rate`.
        warnings: Pairs of a code and a text, for what makes the draws doubtful.
        notes: The same for what the method chose.
    """

    def __init__(
        self,
        networks: DrawnNetworks,
        likelihood: Likelihood,
        chains: Sequence[int],
        diagnostics: Mapping[str, float],
        warnings: Sequence[Remark] = (),
        notes: Sequence[Remark] = (),
        origin: Origin | None = None,
        units: Units | None = None,
        parts: Parts = (),
    ) -> None:
        nn.Module.__init__(self)
        self.networks, self.units, self.input_parts = networks, units, parts
        self.likelihood, self.origin = likelihood, origin
        self.chains, self.diagnostics = list(chains), dict(diagnostics)
        self.warnings, self.notes = list(warnings), list(notes)
        self.eval()

    def __len__(self) -> int:
        return len(self.chains)

    def train(self, mode: bool = True) -> "Posterior":
        """The draws were made for the module in eval mode, so it stays in that."""
        return super().train(False)

    @property
    def theta(self) -> Tensor:
        """The inferred weights, `[draws, parameters]`, in the order of `module.parameters()`.

        The logarithm of a shared noise's deviation comes last. Laplace's draws are weights of the
        linearised network, so use `draw` to compute with them.
        """
        return self.networks.theta

    def forward(self, x: Any) -> Tensor:
        """The module's outputs under each draw.

        Args:
            x: Rows as the module takes them, with several inputs in a tuple or a dict. A run's
                posterior takes them as its data had them.

        Returns:
            `[draws, rows, outputs]`. A run's posterior gives means and noises in the target's unit.
        """
        x = x if self.input_parts else _as_tensor(x)
        outputs = self.networks(self._network_inputs(x))[..., : self.likelihood.model_outputs]
        if self.units is not None and self.likelihood.of_one_target.has_noise:
            outputs = self._in_target_units(outputs, self.units)
        return (
            outputs if self.input_parts else outputs.to(torch.promote_types(outputs.dtype, x.dtype))
        )

    def predictive(self, x: Any) -> Distribution:
        """The distribution of each row's target, with the noise and the draws' disagreement.

        Args:
            x: As for a call.

        Returns:
            For quantities a mixture, with `mean`, `variance`, `log_prob` and `sample`. For classes
                a `Categorical`, or for one logit or several labels a `Bernoulli`, with `probs`.
        """
        x = self._network_inputs(x)
        if self.likelihood.of_one_target.task == "classification":
            return over_classes(self.likelihood, self.networks.in_groups(x))
        if self.units is None:
            return Mixture(self.likelihood, self.networks(x))
        return Mixture(
            self.likelihood, self.networks(x), self.units.target_mean, self.units.target_std
        )

    def draw(self, index: int) -> nn.Module:
        """A module of its own that computes `posterior(x)[index]`.

        Args:
            index: From 0 to `len(posterior) - 1`, or counted from the end.

        Returns:
            A copy of your module with that draw's weights, which returns `[rows, outputs]`. For
                Laplace it is the linearised network, and for a run it includes the standardisation.
        """
        index, networks = range(len(self))[index], self.networks
        if networks.centres is None and self.units is None:
            return fill_singular_vectors(networks.with_weights(networks.theta[index])["whole"])
        units = copy.deepcopy(self.units)
        own, parts = networks.take([index]), self.input_parts
        return _OnlyDraw(Posterior(own, self.likelihood, [0], {}, units=units, parts=parts))

    def save(self, path: str | Path) -> None:
        """Write the draws to one file, which `bdlrun.load(path, module=module)` opens.

        The file holds tensors and JSON, and no code. Frozen weights stay with your module.

        Args:
            path: Such as `posterior.safetensors`.
        """
        origin, networks = self.origin, self.networks
        if origin is None or self.units is not None:
            raise UsageError("Only a posterior of bdlrun.sample, or of a run, can be saved.")
        module = networks.with_weights(networks.theta[0].float().cpu())["whole"]
        description = {
            "version": FILE_VERSION,
            "parameters": [{"name": s.name, "shape": list(s.shape)} for s in networks.slots],
            "probe": asdict(Probe.of(module, origin.rows)),
            "input_parts": self.input_parts,
            "prior": origin.prior and _keys_of(origin.prior),
            "likelihood": _keys_of(origin.likelihood),
            "likelihood_probe": likelihood_probe(self.likelihood),
            "classes": origin.classes,
            "targets": origin.targets,
            "outputs": self.likelihood.model_outputs,
            "chains": self.chains,
            "diagnostics": self.diagnostics,
            "warnings": self.warnings,
            "notes": self.notes,
        }
        tensors = {
            name: each.cpu().contiguous() for name, each in networks.named_buffers(recurse=False)
        }
        content = safetensors.torch.save(tensors, {"bdlrun": json.dumps(description)})
        write_atomically(Path(path).expanduser(), content)

    def _network_inputs(self, x: Any) -> Any:
        theta = self.networks.theta
        if self.input_parts:
            return like_parts(x, self.input_parts, theta)
        x = _as_tensor(x).to(theta.device)
        x = x if self.units is None else self.units.laid_out(x)
        if self.units is not None and self.units.input_std.numel():  # token ids have none
            return ((x - self.units.input_mean) / self.units.input_std).to(theta.dtype)
        return x.to(theta.dtype) if x.is_floating_point() else x

    def _in_target_units(self, outputs: Tensor, units: Units) -> Tensor:
        mean, std = units.target_mean.to(outputs), units.target_std.to(outputs)
        if self.likelihood.of_one_target.model_outputs == 1:
            return mean + std * outputs
        means, noises = outputs.chunk(2, -1)
        noise_std = std * functional.softplus(noises)
        before_softplus = noise_std + (-torch.expm1(-noise_std)).log()
        return torch.cat([mean + std * means, before_softplus], -1)


class _OnlyDraw(nn.Module):
    def __init__(self, posterior: Posterior) -> None:
        super().__init__()
        self.posterior = posterior

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        return self.posterior(named or (inputs[0] if len(inputs) == 1 else inputs))[0]


def _as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.tensor(as_numbers(x, "inputs").copy())


def _keys_of(chosen: Prior | Likelihood) -> dict[str, Any]:
    """A file never names code to import, so nothing is kept of the user's own but its kind."""
    return {"kind": "custom"} if chosen.kind == "custom" else asdict(chosen)

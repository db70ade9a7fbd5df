"""Finding the run that release 0.1.0 made for a command with a user's network."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.given_model import as_built_in
from bdlrun.experiment.location import ReferenceChoice, locate
from bdlrun.experiment.references import choose_reference
from bdlrun.experiment.released import UNVERIFIED, as_released, had_this_network, is_released
from bdlrun.runs.files import read_record
from bdlrun.runs.result import Result
from bdlrun.settings import Config
from bdlrun.support.remarks import Remark, filed

log = logging.getLogger(__name__)

_PREPARED_OTHERWISE = Remark(
    "released_inputs",
    "This run keeps the inputs that release 0.1.0 gave it: standardised, and read as images if "
    "they have several dimensions. For today's, which suit the model better, use restart=true.",
)


def released_run(config: Config, setup: Setup) -> tuple[Config, Setup, ReferenceChoice] | None:
    """All that is needed to resume, open or continue it, if there is one that may be used."""
    continued = Result.load(config.continue_from) if config.continue_from else None
    if not (is_released(continued.record["identity"]) if continued else _has_any(config)):
        return None
    config, warnings = replace(config, dataset=as_built_in(config.dataset)), []
    with suppress(UsageError):
        earlier = setup.again(config)
        if earlier.identity["data"] != setup.identity["data"]:
            warnings.append(_PREPARED_OTHERWISE)
        setup = earlier
    setup = as_released(setup)
    reference = choose_reference(config, setup)
    if config.reference == "auto" and reference.identity:  # it took a frozen body to cost more
        reference = replace(reference, earlier=(*reference.earlier, ReferenceChoice()))
    folder, reference = locate(config, setup, reference)
    status = folder.stored_status()
    earlier_record = continued.record if continued else status and read_record(folder.path)
    if not earlier_record or earlier_record["parameters"] != setup.problem.size:
        return None
    stored = [folder.path] * bool(status) + ([continued.folder] if continued else [])
    stored += [reference.folder] if reference.folder and reference.folder.exists() else []
    verdicts = [had_this_network(path, setup) for path in stored]
    warnings += [UNVERIFIED] * (None in verdicts)
    if False in verdicts or (warnings and status == "finished" and not config.run_dir):
        return None
    for warning in warnings:
        log.warning(warning.text)
    remarks = setup.remarks + filed("warning", "model", warnings)
    return config, replace(setup, remarks=remarks), reference


def _has_any(config: Config) -> bool:
    """So that the problem is assembled a second time only where that can lead somewhere."""
    name = f"{config.dataset.kind}-{config.model.kind}-{config.method.kind}-*"
    named = [Path(config.run_dir).expanduser()] if config.run_dir else None
    for folder in named or Path(config.output_dir).expanduser().glob(name):
        with suppress(UsageError):
            identity = read_record(folder)["identity"]
            if is_released(identity) and identity["seed"] == config.seed:
                return True
    return False

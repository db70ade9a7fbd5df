"""The place of what is made once for a problem: its references and its learned priors."""

import os
from pathlib import Path

from bdlrun.settings import Config, data_folder


def cache_folder(config: Config, name: str) -> Path:
    """Returns a folder beside the data, or beside the outputs if the data is read-only."""
    folder = data_folder(config.data_dir).absolute() / name
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return folder if os.access(nearest, os.W_OK) else Path(config.output_dir, name)

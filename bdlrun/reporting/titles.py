"""What a run's data is called in a heading."""

from pathlib import Path
from typing import Any

from bdlrun.settings.dataset import OWN_KINDS


def data_title(record: dict[str, Any], with_fold: bool = True) -> str:
    identity, files = record["identity"], record.get("data_files")
    if record["dataset"] == "uci":
        name, split, fold = (identity[f"dataset.{key}"] for key in ("name", "split", "fold"))
        title = f"UCI {name}, {split} split"
        return f"{title} {fold}" if with_fold else title
    is_own = record["dataset"] in OWN_KINDS
    return Path(files[0]["name"]).name if is_own and files else record["dataset"]

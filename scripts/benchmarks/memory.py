"""Peak memory of whole SAE runs with 100 and with 1,000 members of a million parameters."""

import os
import subprocess
import sys
import tempfile

from harness import show

from bdlrun.runs.result import Result

RUN = ("method=sae", "dataset=digits", "dataset.train_size=100", "model.hidden=[1000,940]")
MORE = (
    "reference=none",
    "method.epochs=2",
    "method.short_epochs=1",
    "method.chains=2",
    "device=cpu",
)


def measure(members: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        own = (f"method.budget={members + 2}", f"run_dir={folder}")
        command = [sys.executable, "-m", "bdlrun", *RUN, *MORE, *own]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("The run failed.")
        result = Result.load(folder)
        return {
            "members": result.metrics["draws"],
            "parameters": result.record["parameters"],
            "peak MB": usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
        }


if __name__ == "__main__":
    show("Peak resident memory", [measure(members) for members in (100, 1000)])

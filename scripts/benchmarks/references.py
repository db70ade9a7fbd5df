"""Whether a checked reference's stated error covers its true one, where the truth is known."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import show, show_hardware

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.references.known_answers import PROBLEMS

# The seeds take turns. The first two budgets are too small on purpose.
BUDGETS = (10_000, 25_000, 50_000, 250_000)
# In place of the last. Its predictive is so wide that the tolerance takes this many draws.
LARGER = {"badly scaled": 1_000_000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=12)
    seeds, rows = parser.parse_args().seeds, []
    torch.set_num_threads(1)
    show_hardware()
    for name, make in PROBLEMS.items():
        found, budgets = [], (*BUDGETS[:-1], LARGER.get(name, BUDGETS[-1]))
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                budget = f"reference_checked.budget={budgets[seed % len(budgets)]}"
                reference, error = make(seed).checked(folder, budget)
            keys = ("error", "tolerance", "trusted")
            found.append((error, *(reference.quality[f"reference_{key}"] for key in keys)))
        true, stated, tolerance, trusted = np.transpose(found)
        # Chains that all miss a mode may agree exactly.
        with np.errstate(divide="ignore"):
            ratios = true / stated
        rows.append(
            {
                "problem": name,
                "seeds": seeds,
                "within twice the stated error": int((true <= 2 * stated).sum()),
                "true over stated, median": np.median(ratios),
                "largest": np.max(ratios),
                "beyond the tolerance": int((true > tolerance).sum()),
                "trusted": int(trusted.sum()),
                "trusted at the last budget": int(trusted[len(BUDGETS) - 1 :: len(BUDGETS)].sum()),
                "trusted and beyond it": int((trusted * (true > tolerance)).sum()),
            }
        )
    show("Checked references against known answers", rows)


if __name__ == "__main__":
    main()

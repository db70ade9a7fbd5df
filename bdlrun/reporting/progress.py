"""The progress bar. It is drawn only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from bdlrun.methods.base import Plan, Step


@contextmanager
def progress_bar(label: str, plan: Plan, done: int) -> Iterator[Callable[[Step], None]]:
    with tqdm(
        desc=label,
        total=plan.work,
        initial=done,
        unit=plan.unit,
        disable=None,
        dynamic_ncols=True,
        smoothing=0.05,
    ) as bar:

        def show(step: Step) -> None:
            bar.set_postfix(step.status, refresh=False)
            bar.update(step.work)

        yield show

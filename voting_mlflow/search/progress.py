"""Callbacks that observe the progress of a search."""

import math
import sys
from typing import Protocol

from voting_mlflow.ensemble.candidates import Candidate, Trial
from voting_mlflow.search.budget import Deadline


class SearchCallback(Protocol):
    """An observer that is called after each finished trial and each iteration of the scheduler loop."""

    def on_trial(self, trial: Trial, shortlist: list[Candidate]) -> None: ...
    def on_tick(self, deadline: Deadline) -> None: ...


class ProgressBarCallback:
    """A `SearchCallback` that displays the remaining time, the trial count and the best score."""

    def __init__(self, objective_name: str, total_trial_count: int | None) -> None:
        from tqdm import tqdm

        self._objective_name = objective_name
        self._total_trial_count = total_trial_count
        self._finished_count = 0
        self._best_score_text = ""
        is_notebook = "ipykernel" in type(sys.stderr).__module__
        self._bar = tqdm(
            total=1.0,
            desc="starting",
            bar_format="Tuning |{bar:20}| {desc}",
            miniters=0,
            # A terminal or a notebook redraws one line, but each update appends to a log file.
            mininterval=0.5 if is_notebook else 0.2 if sys.stderr.isatty() else 5.0,
            file=sys.stdout if is_notebook else sys.stderr,  # a notebook renders standard error in red
        )

    def on_trial(self, trial: Trial, shortlist: list[Candidate]) -> None:
        self._finished_count += 1
        if trials := [candidate.trial for candidate in shortlist if candidate.trial]:
            best_trial = min(trials, key=lambda trial: trial.loss)
            self._best_score_text = f", best {self._objective_name} {best_trial.score:.5g} ({best_trial.member})"

    def on_tick(self, deadline: Deadline) -> None:
        if deadline.has_time_budget:
            fraction = deadline.elapsed_seconds / max(deadline.budget_seconds, 1e-9)
            time_text = f"{max(deadline.remaining_seconds, 0):.0f} s left"
        else:
            fraction = self._finished_count / (self._total_trial_count or math.inf)
            time_text = f"{deadline.elapsed_seconds:.0f} s"
        self._bar.set_description_str(
            f"{time_text}, trial {self._finished_count + 1}{self._best_score_text}", refresh=False
        )
        self._bar.update(min(fraction, 1.0) - self._bar.n)

    def close(self) -> None:
        self._bar.set_description_str(f"trials done: {self._finished_count}{self._best_score_text}", refresh=False)
        self._bar.n = self._bar.total
        self._bar.close()

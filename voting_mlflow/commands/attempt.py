"""One attempt at a run of `train` or `tune`, whose work survives a signal or a logging error."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voting_mlflow import flavor
from voting_mlflow.commands.resume import (
    SETTINGS_FILE,
    ResumedRun,
    RunSupersededError,
    check_not_superseded,
    hash_resume_settings,
)
from voting_mlflow.commands.signals import handle_first_signal
from voting_mlflow.errors import TrainingError, format_one_line
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.search.budget import Deadline
from voting_mlflow.search.checkpoint import Checkpoint, lock_run
from voting_mlflow.tracking.lineage import RunInputs
from voting_mlflow.tracking.remote_checkpoint import sync_remote_checkpoint
from voting_mlflow.tracking.runs import TrackedRun
from voting_mlflow.training.problem import TrainingProblem
from voting_mlflow.uris import has_credentials, redact_credentials

# These are caused by the model, the metric or the code, and not by the store, so a retry would raise them again.
_DETERMINISTIC_ERRORS = (ValueError, TypeError, ArithmeticError, LookupError, AttributeError, AssertionError)
_MAX_DIGEST_ROW_COUNT = 2000
_UNIMPORTABLE_PATTERN = re.compile(r"\b__main__\.|<lambda>|<locals>")


def _build_resume_hint(command: str, run_id: str, options: CommandOptions, serialized_options: dict[str, Any]) -> str:
    """Return how to resume. The short command works only if the run's logged options are sufficient to repeat it."""
    sources = [source for source in (options.data, options.test_data, options.scheduler) if source is not None]
    are_sources_logged = all(isinstance(source, str) and not has_credentials(source) for source in sources)
    if are_sources_logged and not _UNIMPORTABLE_PATTERN.search(repr(serialized_options)):
        return f"voting-mlflow {command} --resume {run_id}"
    return f"call {command} again as before, with the option resume set to {run_id}"


@dataclass(frozen=True, kw_only=True)
class RunAttempt:
    """One process's execution of a run, with its checkpoint."""

    run: TrackedRun
    checkpoint: Checkpoint
    resumed_run: ResumedRun | None
    deadline: Deadline
    resume_hint: str

    def build_notes(self) -> list[str]:
        notes = self.resumed_run.build_notes(self.checkpoint) if self.resumed_run else []
        if self.checkpoint.write_error:
            return [
                *notes,
                f"No checkpoint could be written ({self.checkpoint.write_error}), so this run cannot be extended.",
            ]
        return [*notes, f"To continue the search: {self.resume_hint}"] if self.deadline.is_interrupted else notes

    @contextmanager
    def handle_logging_errors(self, ensemble: Ensemble) -> Iterator[None]:
        """On an error, save `ensemble` to disk and raise `TrainingError` with recovery instructions."""
        try:
            check_not_superseded(self.run)
            yield
        except RunSupersededError:
            raise
        except Exception as error:
            cause = format_one_line(redact_credentials(f"{type(error).__name__}: {error}"))
            raise TrainingError(
                f"The model was trained, but logging it failed ({cause}). "
                f"{_save_unlogged_model(ensemble, self.run.id)} {self._build_recovery_hint(error)}"
            ) from error

    def _build_recovery_hint(self, error: Exception) -> str:
        if isinstance(error, _DETERMINISTIC_ERRORS) and not isinstance(error, OSError):
            return "The store is not the cause, so resuming would fail in the same way."
        if self.checkpoint.write_error:
            return "No checkpoint could be written, so train again once the cause is removed."
        return f"To finish the run, once the cause is removed: {self.resume_hint}"


@contextmanager
def start_attempt(
    command: str,
    run: TrackedRun,
    run_inputs: RunInputs,
    problem: TrainingProblem,
    options: CommandOptions,
    *,
    resumed_run: ResumedRun | None,
    deadline: Deadline,
) -> Iterator[RunAttempt]:
    """Yield an attempt with a local and a remote checkpoint. The first Ctrl-C or SIGTERM ends only the search."""

    def interrupt_search() -> None:
        deadline.is_interrupted = True

    resume_hint = _build_resume_hint(command, run.id, options, run_inputs.config)
    is_reopened = resumed_run is not None and resumed_run.id == run.id
    with nullcontext() if is_reopened else lock_run(run.id), handle_first_signal(interrupt_search):
        run.client.log_dict(
            run.id, hash_resume_settings(run_inputs.config, run_inputs.data, run_inputs.split), SETTINGS_FILE
        )
        checkpoint = Checkpoint.create_for_run(
            run.id,
            plan=problem.plan,
            inputs_digest=_hash_search_inputs(problem),
            previous_checkpoint=resumed_run.checkpoint if resumed_run else None,
            elapsed_seconds=resumed_run.get_elapsed_seconds(options) if resumed_run else 0.0,
        )
        if resumed_run:
            resumed_run.transfer_to_run(run)
        superseded_run = resumed_run.run if resumed_run and not is_reopened and not resumed_run.is_complete else None
        try:
            with sync_remote_checkpoint(run, checkpoint, superseded_run=superseded_run):
                yield RunAttempt(
                    run=run, checkpoint=checkpoint, resumed_run=resumed_run, deadline=deadline, resume_hint=resume_hint
                )
                checkpoint.mark_finished(interrupted=deadline.is_interrupted)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("" if checkpoint.write_error else f"To finish the run: {resume_hint}") from None


def _hash_search_inputs(problem: TrainingProblem) -> str:
    """Return a digest of the features and folds, which may differ under another release, library or budget."""
    features = problem.job.preprocessed.features
    digest = hashlib.sha256(features[:: 1 + len(features) // _MAX_DIGEST_ROW_COUNT].tobytes())
    for fold in problem.job.folds:
        digest.update(fold.valid.tobytes())
    return digest.hexdigest()[:16]


def _save_unlogged_model(ensemble: Ensemble, run_id: str) -> str:
    """Save `ensemble` in the first writable location, and return a sentence that names it."""
    for get_parent_directory in (Path.cwd, Path.home, tempfile.gettempdir):  # one of them may be on another disk
        with suppress(Exception):
            model_directory = tempfile.mkdtemp(prefix=f"unlogged-model-{run_id[:8]}-", dir=str(get_parent_directory()))
            try:
                flavor.save_model(ensemble, model_directory, check_loading=False)  # that check may be what failed
            except BaseException:
                shutil.rmtree(model_directory, ignore_errors=True)
                raise
            return f"It is saved in {model_directory}, which `mlflow models serve -m` accepts."
    return "It could not be saved to a local directory either."

"""Local checkpoints of finished trials, from which a killed run is resumed or a finished run is extended."""

import json
import os
import re
import shutil
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from voting_mlflow.ensemble.candidates import Candidate, Trial, TrialState
from voting_mlflow.errors import InputError
from voting_mlflow.runtime.compute import get_cache_directory
from voting_mlflow.runtime.serialization import FORMAT_VERSION, read_archive, validate_format_version, write_archive
from voting_mlflow.search.budget import Deadline, SearchPlan

STATE_FILE = "state.json"
TRIAL_SUFFIX = ".trial"
MODEL_SUFFIX = ".model"
_STALE_TRIAL_SUFFIX = ".earlier"  # a trial that was run on different folds or features
_LOCK_FILE = "lock"
_MAX_FINISHED_CHECKPOINT_COUNT = 5
_MAX_UNFINISHED_CHECKPOINT_COUNT = 20
_MAX_CHECKPOINT_AGE_SECONDS = 30 * 24 * 3600
_CORRUPT_ARCHIVE_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


def get_checkpoint_directory(run_id: str) -> Path:
    """Return the path of a run's checkpoint, under `VOTING_MLFLOW_CHECKPOINTS` or the user's cache directory."""
    root_directory = Path(os.environ.get("VOTING_MLFLOW_CHECKPOINTS") or get_cache_directory() / "checkpoints")
    return root_directory / re.sub(r"\W", "_", run_id)


@contextmanager
def lock_run(run_id: str) -> Iterator[None]:
    """Hold an exclusive lock on a run, or raise `InputError`. The lock is released if the process dies."""
    directory = get_checkpoint_directory(run_id)
    with ExitStack() as stack:
        try:
            directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory.mkdir(mode=0o700, exist_ok=True)
            lock = FileLock(directory / _LOCK_FILE, timeout=0).acquire()
            stack.callback(_remove_directory_if_unused, directory)
            stack.enter_context(lock)
        except Timeout:
            raise InputError(
                f"Cannot lock run {run_id}: it is still running in another process. "
                "Wait for that process to finish, or terminate it."
            ) from None
        except OSError, NotImplementedError:
            pass  # an unwritable directory contains no checkpoint that needs a lock
        yield


@dataclass(frozen=True, kw_only=True)
class CheckpointState:
    """The contents of `state.json`. The field names are its keys."""

    format_version: int = FORMAT_VERSION
    plan: dict[str, Any]
    spent: float  # elapsed seconds of the time budget, over all attempts
    inputs: str = ""  # digest of the folds and features that the models were trained on
    finished: bool = False
    interrupted: bool = False  # the run finished after an interrupt ended its search

    @classmethod
    def from_directory(cls, directory: Path) -> CheckpointState | None:
        """Return the stored state, or None if `directory` has no valid `state.json`."""
        try:
            stored_state = json.loads((directory / STATE_FILE).read_text(encoding="utf-8"))
            return cls(
                format_version=int(stored_state["format_version"]),
                plan=dict(stored_state["plan"]),
                spent=float(stored_state["spent"]),
                inputs=str(stored_state.get("inputs", "")),
                finished=bool(stored_state.get("finished")),
                interrupted=bool(stored_state.get("interrupted")),
            )
        except OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError:
            return None


@dataclass
class Checkpoint:
    """A run's checkpoint directory. Writes are atomic; a failed write disables the checkpoint and does not raise."""

    directory: Path
    state: CheckpointState
    previous_elapsed_seconds: float = 0.0
    write_error: str | None = None
    _last_write_time: float = 0.0
    _saved_model_files: set[str] = field(default_factory=set)

    @classmethod
    def from_directory(cls, directory: Path) -> Checkpoint | None:
        """Return the checkpoint in `directory`, or None if there is none. An unsupported format version raises."""
        if (state := CheckpointState.from_directory(directory)) is None:
            return None
        validate_format_version(state.format_version)
        return cls(directory, state)

    @classmethod
    def create_for_run(
        cls,
        run_id: str,
        *,
        plan: SearchPlan,
        inputs_digest: str,
        previous_checkpoint: Checkpoint | None,
        elapsed_seconds: float,
    ) -> Checkpoint:
        """Create a run's checkpoint with the trials of `previous_checkpoint`. The caller must hold `lock_run`.

        `elapsed_seconds` is the part of the time budget that previous attempts used.
        """
        checkpoint = cls(
            get_checkpoint_directory(run_id),
            CheckpointState(plan=asdict(plan), spent=elapsed_seconds, inputs=inputs_digest),
            elapsed_seconds,
        )
        try:
            if previous_checkpoint and previous_checkpoint.directory != checkpoint.directory:
                shutil.copytree(
                    previous_checkpoint.directory,
                    checkpoint.directory,
                    ignore=shutil.ignore_patterns(f"*{_LOCK_FILE}", STATE_FILE),
                    dirs_exist_ok=True,
                )
            if previous_checkpoint and previous_checkpoint.state.inputs != inputs_digest:
                _mark_trials_stale(checkpoint.directory)
        except OSError as error:
            checkpoint.write_error = str(error)
        checkpoint._write_file(STATE_FILE, checkpoint.state)
        _remove_expired_checkpoints(checkpoint.directory.parent)
        return checkpoint

    @property
    def has_current_format(self) -> bool:
        """Whether the plan and the models can be reused. Format 1 had different folds and features."""
        return self.state.format_version >= 2

    @property
    def plan(self) -> SearchPlan:
        """The plan that the stored trials were run with."""
        return SearchPlan(**self.state.plan)

    @property
    def elapsed_seconds(self) -> float:
        """The used part of the time budget, or 0 if that time produced no reusable model."""
        return self.state.spent if self.has_current_format and any(self.directory.glob(f"*{MODEL_SUFFIX}")) else 0.0

    def load_trials_and_candidates(self) -> tuple[list[Trial], list[Candidate]]:
        """Return the stored trials, and the candidates of those that were on the shortlist."""
        stored_state = CheckpointState.from_directory(self.directory)
        if stored_state is None or stored_state.inputs != self.state.inputs:
            return [], []  # the directory is unwritable, and its models were trained on different features
        trials = []
        candidates = []
        for trial_path in sorted(self.directory.glob(f"*{TRIAL_SUFFIX}")):
            with suppress(*_CORRUPT_ARCHIVE_ERRORS):  # a trial that was truncated by a power failure is run again
                trial = read_archive(trial_path)
                if (model_path := trial_path.with_suffix(MODEL_SUFFIX)).exists():
                    candidates.append(read_archive(model_path))
                    self._saved_model_files.add(model_path.name)
                trials.append(trial)
        return trials, candidates

    def load_stale_trials(self) -> list[Trial]:
        """Return the trials that were run on different folds or features. Only their hyperparameters are reusable."""
        trials = []
        for path in self.directory.glob(f"*{_STALE_TRIAL_SUFFIX}"):
            with suppress(*_CORRUPT_ARCHIVE_ERRORS):
                trials.append(read_archive(path))
        return trials

    def save_trial(self, trial: Trial, shortlist: list[Candidate]) -> None:
        """Write `trial`, and synchronize the model files with `shortlist`.

        The models are written first, so that a shortlisted trial is never stored without its model.
        """
        if trial.state == TrialState.STOPPED:
            return
        candidates_by_file = {
            f"{_get_file_stem(candidate.trial)}{MODEL_SUFFIX}": candidate for candidate in shortlist if candidate.trial
        }
        for file_name in candidates_by_file.keys() - self._saved_model_files:
            self._write_file(file_name, candidates_by_file[file_name])
        self._write_file(f"{_get_file_stem(trial)}{TRIAL_SUFFIX}", trial)
        for file_name in self._saved_model_files - candidates_by_file.keys():
            with suppress(OSError):
                (self.directory / file_name).unlink()
        self._saved_model_files = set(candidates_by_file)

    def record_elapsed_time(self, elapsed_seconds: float) -> None:
        """Store the elapsed time of this attempt, at most twice per second."""
        if time.monotonic() - self._last_write_time > 0.5:
            self._last_write_time = time.monotonic()
            self.state = replace(self.state, spent=self.previous_elapsed_seconds + elapsed_seconds)
            self._write_file(STATE_FILE, self.state)

    def mark_finished(self, *, interrupted: bool) -> None:
        """Mark the run as finished, and remove the expired checkpoints of all runs."""
        self.state = replace(self.state, finished=True, interrupted=interrupted)
        self._write_file(STATE_FILE, self.state)
        _remove_expired_checkpoints(self.directory.parent)

    def _write_file(self, file_name: str, value: Any) -> None:
        if self.write_error:
            return
        temporary_path = self.directory / "partial"
        try:
            if file_name == STATE_FILE:
                temporary_path.write_text(json.dumps(asdict(value)), encoding="utf-8")
            else:
                write_archive(value, temporary_path, compress=False)
            temporary_path.replace(self.directory / file_name)
        except OSError as error:
            self.write_error = str(error)
            with suppress(OSError):
                temporary_path.unlink()


@dataclass(frozen=True)
class CheckpointCallback:
    """A `SearchCallback` that saves each finished trial and the elapsed time."""

    checkpoint: Checkpoint

    def on_trial(self, trial: Trial, shortlist: list[Candidate]) -> None:
        self.checkpoint.save_trial(trial, shortlist)

    def on_tick(self, deadline: Deadline) -> None:
        self.checkpoint.record_elapsed_time(deadline.elapsed_seconds)


def _get_file_stem(trial: Trial) -> str:
    return f"{trial.member.encode().hex()[:200]}-{trial.number}"


def _mark_trials_stale(directory: Path) -> None:
    for path in list(directory.iterdir()):
        if path.suffix == TRIAL_SUFFIX:
            path.replace(path.with_suffix(_STALE_TRIAL_SUFFIX))
        elif path.suffix == MODEL_SUFFIX:
            path.unlink()


def _remove_directory_if_unused(directory: Path) -> None:
    with suppress(OSError):
        if {path.name for path in directory.iterdir()} <= {_LOCK_FILE}:
            shutil.rmtree(directory)


def _remove_expired_checkpoints(root_directory: Path) -> None:
    with suppress(OSError):  # a concurrent run may be removing the same directories
        states = {path: state for path in root_directory.iterdir() if (state := CheckpointState.from_directory(path))}
        modified_times = {directory: (directory / STATE_FILE).stat().st_mtime for directory in states}
        for is_finished in (True, False):
            max_count = _MAX_FINISHED_CHECKPOINT_COUNT if is_finished else _MAX_UNFINISHED_CHECKPOINT_COUNT
            directories = [directory for directory, state in states.items() if state.finished == is_finished]
            for rank, directory in enumerate(sorted(directories, key=modified_times.__getitem__, reverse=True)):
                if rank >= max_count or time.time() - modified_times[directory] > _MAX_CHECKPOINT_AGE_SECONDS:
                    with suppress(InputError), lock_run(directory.name):
                        shutil.rmtree(directory, ignore_errors=True)

"""Copy a run's checkpoint to its artifacts, so that another machine can resume the run."""

import logging
import re
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from voting_mlflow.search.checkpoint import MODEL_SUFFIX, STATE_FILE, TRIAL_SUFFIX, Checkpoint
from voting_mlflow.tracking.runs import TrackedRun

_ARTIFACT_DIRECTORY = "checkpoint"
_ARCHIVE_PATTERN = re.compile(r"trials-(\d+)\.zip")  # numbered, so an interrupted upload cannot corrupt the last
_MIN_SYNC_INTERVAL_SECONDS = 2.0
_SYNC_INTERVAL_PER_CPU_SECOND = 50  # limits synchronization to 2% of one core
_MAX_FINISHED_CHECKPOINT_BYTES = 20_000_000  # a finished run is rarely extended on another machine

logger = logging.getLogger(__name__)


class RemoteCheckpoint:
    """A checkpoint in a run's artifacts: one file per model, uploaded once, and an archive of the state and trials."""

    def __init__(self, run: TrackedRun) -> None:
        artifact_uri = run.client.get_run(run.id).info.artifact_uri
        self._repository = get_artifact_repository(artifact_uri, run.client.tracking_uri)

    def upload_checkpoint(self, directory: Path) -> None:
        """Upload the new models, then the archive that references them, and then delete the outdated files."""
        remote_sizes = self._list_file_sizes()
        previous_model_files = _list_model_files(directory)
        with tempfile.TemporaryDirectory() as temp_directory:
            archive = Path(temp_directory, f"trials-{1 + max(_find_archives(remote_sizes), default=0)}.zip")
            _write_archive(directory, archive)
            model_files = _list_model_files(directory)
            for name in model_files:
                with suppress(FileNotFoundError):  # a better trial has just replaced it
                    if remote_sizes.get(name) != (directory / name).stat().st_size:
                        self._repository.log_artifact(str(directory / name), _ARTIFACT_DIRECTORY)
            self._repository.log_artifact(str(archive), _ARTIFACT_DIRECTORY)
        for name in remote_sizes.keys() - model_files - previous_model_files:
            self._repository.delete_artifacts(f"{_ARTIFACT_DIRECTORY}/{name}")

    def download_checkpoint(self, directory: Path) -> Checkpoint | None:
        """Download the latest valid checkpoint to `directory` and return it, or None if the run has none."""
        remote_sizes = self._list_file_sizes()
        with tempfile.TemporaryDirectory(dir=directory) as temp_directory:
            for _, name in sorted(_find_archives(remote_sizes).items(), reverse=True):
                with (
                    suppress(zipfile.BadZipFile),
                    zipfile.ZipFile(self._download_file(name, temp_directory)) as archive,
                ):
                    archive.extractall(directory)
                    break
            for name in remote_sizes:
                if name.endswith(MODEL_SUFFIX) and (directory / name).with_suffix(TRIAL_SUFFIX).exists():
                    self._download_file(name, temp_directory).replace(directory / name)
        return Checkpoint.from_directory(directory)

    def delete_checkpoint(self) -> None:
        """Delete all of the checkpoint's artifacts, if there are any."""
        if self._list_file_sizes():
            self._repository.delete_artifacts(_ARTIFACT_DIRECTORY)

    def _download_file(self, name: str, temp_directory: str) -> Path:
        return Path(self._repository.download_artifacts(f"{_ARTIFACT_DIRECTORY}/{name}", temp_directory))

    def _list_file_sizes(self) -> dict[str, int | None]:
        return {
            PurePosixPath(artifact.path).name: artifact.file_size
            for artifact in self._repository.list_artifacts(_ARTIFACT_DIRECTORY)
        }


@contextmanager
def sync_remote_checkpoint(
    run: TrackedRun, checkpoint: Checkpoint, *, superseded_run: TrackedRun | None = None
) -> Iterator[None]:
    """Upload `checkpoint` periodically from a background thread. Upload errors are logged, and never fail the run.

    `superseded_run` is the unfinished run that `run` continues. Its remote checkpoint is deleted after each upload.
    """
    remote_checkpoint = RemoteCheckpoint(run)
    stop_event = threading.Event()

    def sync_periodically() -> None:
        interval_seconds = _MIN_SYNC_INTERVAL_SECONDS
        synced_paths: set[Path] = set()
        while not stop_event.wait(interval_seconds):
            start_cpu_time = time.thread_time()
            with _log_and_suppress_errors():
                if (trial_paths := set(checkpoint.directory.glob(f"*{TRIAL_SUFFIX}"))) != synced_paths:
                    synced_paths = trial_paths  # after a failure, retry only when there are new trials
                    sync_checkpoint()
            interval_seconds = max(
                _MIN_SYNC_INTERVAL_SECONDS, _SYNC_INTERVAL_PER_CPU_SECOND * (time.thread_time() - start_cpu_time)
            )

    def sync_checkpoint() -> None:
        remote_checkpoint.upload_checkpoint(checkpoint.directory)
        if superseded_run:
            RemoteCheckpoint(superseded_run).delete_checkpoint()

    thread = threading.Thread(target=sync_periodically, name="checkpoint-sync", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
    thread.join()
    with _log_and_suppress_errors():
        byte_count = sum(path.stat().st_size for path in checkpoint.directory.iterdir())
        if checkpoint.state.interrupted or byte_count <= _MAX_FINISHED_CHECKPOINT_BYTES:
            sync_checkpoint()
        else:
            remote_checkpoint.delete_checkpoint()


@contextmanager
def _log_and_suppress_errors() -> Iterator[None]:
    try:
        yield
    except Exception:  # the exception type depends on the artifact store's library
        logger.info("Updating the remote checkpoint failed.", exc_info=True)


def _list_model_files(directory: Path) -> set[str]:
    return {path.name for path in directory.glob(f"*{MODEL_SUFFIX}")}


def _find_archives(names: Iterable[str]) -> dict[int, str]:
    return {int(match[1]): name for name in names if (match := _ARCHIVE_PATTERN.fullmatch(name))}


def _write_archive(directory: Path, path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in (directory / STATE_FILE, *directory.glob(f"*{TRIAL_SUFFIX}")):
            archive.writestr(file.name, file.read_bytes())

"""Helpers that run subprocesses, and servers that bind to the loopback address."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests

ROOT = Path(__file__).parents[2]
_BIN_DIRECTORY = Path(sys.executable).parent


def build_environment(**environment_variables):
    """Return the environment of a subprocess, with this interpreter's directory first on PATH."""
    return os.environ | {"PATH": f"{_BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"} | environment_variables


def run_command(*command, check=True, cwd=None, **environment_variables):
    """Run `command` and return the completed process. If `check` is true, assert that it succeeded."""
    process = subprocess.run(
        [*map(str, command)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=build_environment(**environment_variables),
        timeout=400,
    )
    assert not check or process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process


def skip_unless_available(resource, description):
    """Return `resource` if it is truthy. Otherwise skip the test, or fail it if VOTING_MLFLOW_FULL_TESTS is set."""
    if not resource:
        (pytest.fail if os.environ.get("VOTING_MLFLOW_FULL_TESTS") else pytest.skip)(f"needs {description}")
    return resource


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=180):
    """Poll `condition` and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout} s."
        time.sleep(0.05)
    return result


@contextmanager
def start_process(*command, **environment_variables):
    """Yield a process whose `output()` returns its output so far, and kill its process group on exit."""
    with tempfile.NamedTemporaryFile() as log_file:
        process = subprocess.Popen(
            [*map(str, command)],
            stdout=log_file,
            stderr=log_file,
            env=build_environment(**environment_variables),
            start_new_session=True,
        )
        process.read_output = lambda: Path(log_file.name).read_text(errors="replace")
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def start_server(*command, port=None, **environment_variables):
    """Yield a server process, with the attribute `url`, once its health check passes."""
    port = port or find_free_port()
    with start_process(*command, "--host", "127.0.0.1", "--port", port, **environment_variables) as process:
        process.url = f"http://127.0.0.1:{port}"

        def is_healthy():
            assert process.poll() is None, process.read_output()[-4000:]
            with suppress(requests.ConnectionError):
                return requests.get(f"{process.url}/health", timeout=60).ok

        wait_until(is_healthy, 300)
        yield process


def start_model_server(uri, env_manager="local", **environment_variables):
    return start_server("mlflow", "models", "serve", "-m", uri, "--env-manager", env_manager, **environment_variables)


def start_tracking_server(store_uri, *options, port=None):
    command = ("mlflow", "server", "--backend-store-uri", store_uri, "--workers", 1, *options)
    return start_server(*command, port=port, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


@contextmanager
def start_postgres():
    """Yield the URI of a temporary PostgreSQL server."""
    bin_directory = Path(
        skip_unless_available(
            shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None), "PostgreSQL"
        )
    ).parent
    user_prefix = ("runuser", "-u", "postgres", "--") if os.geteuid() == 0 else ()  # PostgreSQL does not run as root
    with tempfile.TemporaryDirectory() as directory:
        if user_prefix:
            shutil.chown(directory, "postgres")
        port = find_free_port()
        data_directory = f"{directory}/data"
        run_command(
            *user_prefix,
            bin_directory / "initdb",
            "-D",
            data_directory,
            "-U",
            "mlflow",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
            cwd=directory,
        )
        options = f"-p {port} -h 127.0.0.1 -k {directory} -F"
        run_command(
            *user_prefix,
            bin_directory / "pg_ctl",
            "-D",
            data_directory,
            "-o",
            options,
            "-l",
            f"{directory}/log",
            "-w",
            "start",
            cwd=directory,
        )
        try:
            yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
        finally:
            run_command(
                *user_prefix, bin_directory / "pg_ctl", "-D", data_directory, "-m", "immediate", "stop", cwd=directory
            )

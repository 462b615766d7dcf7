"""The command in processes of its own: real kills, and two processes on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from trainer.helpers import losses, metrics

from memconv.models._run_format import checkpoints

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

PATIENCE = 600


@pytest.fixture
def start(tmp_path):
    """Starts `python -m train train` on one device, in a folder of its own."""
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    env["PYTHONPATH"] = str(Path(__file__).parents[2])
    with contextlib.ExitStack() as stack:

        def started(*words):
            command = [sys.executable, "-m", "train", "train", *map(str, words)]
            options = {"cwd": tmp_path, "env": env, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        yield started


def wait_until(process, happened):
    deadline = time.monotonic() + PATIENCE
    while not happened():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def kill_when(process, happened):
    wait_until(process, happened)
    process.kill()
    assert process.wait() == -signal.SIGKILL


def finish(process, status=0):
    messages = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == status, messages
    assert "Traceback" not in messages
    return messages


def newest(folder):
    return max((int(path.name) for path in checkpoints(folder)), default=0)


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(start, tiny, unbroken, tmp_path):
    run = tmp_path / "run"
    command, saving = (tiny, "--out", run), (run / "checkpoints" / "partial").exists
    kill_when(start(*command), saving)  # In the very first save.
    kill_when(start(*command), lambda: newest(run) >= 8 and saving())
    kill_when(start(*command), lambda: newest(run) >= 15)  # Between a checkpoint and its line.
    assert "Resuming" in finish(start(*command))
    assert (run / "metrics.jsonl").read_bytes() == (unbroken / "metrics.jsonl").read_bytes()


@pytest.mark.slow
def test_signals_at_random_moments(start, tiny, tmp_path):
    run, rng, command = tmp_path / "run", np.random.default_rng(0), (tiny, "train.epochs=40", "--out")
    finish(start(*command, "unbroken"))
    for number in [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT] * 3:
        process, before = start(*command, run), newest(run)
        wait_until(process, lambda before=before: newest(run) > before)
        time.sleep(rng.uniform(0, 0.15))
        process.send_signal(number)
        finish(process, 130 if number == signal.SIGINT else -number)
    finish(start(*command, run))
    assert (run / "metrics.jsonl").read_bytes() == (tmp_path / "unbroken" / "metrics.jsonl").read_bytes()


def start_pair(start, *commands):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        start(*words, "--coordinator", address, "--processes", 2, "--process-id", n) for n, words in enumerate(commands)
    ]


def test_two_processes_resume_a_run_and_give_one_device_s_losses(start, tiny, unbroken, tmp_path):
    # Only process 0 has the folder, as on machines that share no disk.
    commands = (tiny, "--out", "first"), (tiny, "--out", "second")
    first, second = start_pair(start, *commands)
    kill_when(first, lambda: newest(tmp_path / "first") >= 5)
    second.kill()
    assert len(metrics(tmp_path / "first")) < 4
    for process in start_pair(start, *commands):
        finish(process)
    np.testing.assert_allclose(losses(tmp_path / "first"), losses(unbroken), atol=1e-4)
    assert not (tmp_path / "second").exists()


def test_a_mistake_in_one_process_stops_both(start, tiny):
    for process in start_pair(start, (tiny, "--out", "run"), (tiny, "train.seed=1", "--out", "run")):
        assert "process 1: process 0 has a different config: train.seed" in finish(process, status=1)

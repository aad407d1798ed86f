"""The update on one device, on eight, and on two processes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from boundary_jax.training.packing import Example, pack
from tests import hosts
from tests.sglang import free_port


def start(devices, root, **job):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen([sys.executable, "-m", "tests.hosts", json.dumps(job)], env=environment, cwd=root)


@pytest.fixture(scope="module")
def on_one_device(qwen3):
    return hosts.update(qwen3, (1, 1, 1))


@pytest.mark.parametrize(
    ("processes", "devices", "meshes"),
    [(1, 8, [(1, 8, 1), (2, 2, 2), (1, 2, 4)]), (2, 2, [(1, 2, 2)])],  # The model's 2 KV heads do not divide by 4.
)
def test_the_update_is_the_same_on_any_devices(qwen3, on_one_device, tmp_path, request, processes, devices, meshes):
    coordinator, job = f"127.0.0.1:{free_port()}", {"model": str(qwen3), "meshes": meshes}
    running = [
        start(
            devices,
            request.config.rootpath,
            **job,
            output=f"{tmp_path}/{n}",
            join=processes > 1 and (coordinator, 2, n),
        )
        for n in range(processes)
    ]
    try:
        assert [process.wait(timeout=900) for process in running] == [0] * processes
    finally:
        for process in running:
            process.kill()
    expected, metrics = on_one_device
    results = list(tmp_path.glob("*.npz"))
    assert len(results) == processes * len(meshes)
    for found in map(np.load, results):
        assert found["loss"] == pytest.approx(metrics["loss"], abs=1e-5)
        for name, array in expected.items():
            if name.startswith("moment/"):
                np.testing.assert_allclose(found[name], array, atol=2e-4 * np.abs(array).max(), err_msg=name)
            else:  # Adam turns the rounding in a gradient near zero into a visible step, so compare the mean.
                assert np.abs(found[name] - array).mean() < 1e-6, name


def test_rows_are_balanced_across_devices_by_tokens():
    lengths = [40, 35, 30, 25, 20, 15, 10, 5]
    examples = [Example(np.full(n, n, np.int32), np.arange(n) > 0, np.zeros(n - 1)) for n in lengths]
    (together,), (spread,) = (pack(examples, 128, 4, devices) for devices in (1, 4))
    assert sorted((together.tokens > 0).sum(1)) == [0, 0, 55, 125]
    assert sorted((spread.tokens > 0).sum(1)) == [45, 45, 45, 45]

"""These tests serve on the GPU if there is one, and otherwise on the CPU engine."""

import os
import sys
from pathlib import Path

import pytest
import sgemm_bi

sys.path.append(str(Path(__file__).parents[1] / "python"))
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)

import vllm.engine.arg_utils  # noqa: F401 (first, as a trainer's imports would have it)

sgemm_bi.vllm.enable()


@pytest.fixture(autouse=True)
def mode_stays_off():
    yield
    assert not sgemm_bi.is_batch_invariant_mode_enabled()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from serving import saved

    made = {}

    def folder_of(name):
        if name not in made:
            made[name] = saved(tmp_path_factory.mktemp(name), name)
        return made[name]

    return folder_of

"""Starts two ranks on loopback."""

import os
import socket
import subprocess
import sys

import pytest


def torchrun(*arguments):
    if sys.platform == "win32":
        pytest.skip("torchrun needs libuv, which PyTorch for Windows is built without")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, [*place, *arguments])]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=240)

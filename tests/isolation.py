"""Ray asks cloud metadata addresses as it starts, so it runs only where it can reach nothing but loopback."""

import shutil
import socket
import subprocess

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolated(command):
    """Return the command in a network namespace of its own, or skip the test if there can be none."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("it needs unshare and ip, for a network namespace with nothing but loopback")
    probe = subprocess.run([*_UNSHARE, "ip", "-brief", "link"], capture_output=True, text=True)
    if probe.returncode or [line.split()[0] for line in probe.stdout.splitlines()] != ["lo"]:
        pytest.skip("no network namespace with nothing but loopback can be made here")
    return [*_UNSHARE, *map(str, command)]

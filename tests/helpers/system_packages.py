"""Skips the tests that need a system package which is missing. With `CI=true` they fail instead."""

import os
import shutil
import subprocess

import pytest

from diptych.parallel.connectors.network import missing_system_libraries

LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
"""A prefix that runs a command in a network namespace whose only interface is loopback."""


def unavailable(what):
    """Skip the test for lack of `what`, or fail it in CI, which must not lose coverage unnoticed."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"CI lacks {what}; see .ci/run", pytrace=False)
    pytest.skip(f"needs {what}")


def require_program(name, package):
    """Return the path of a program from the Debian package `package`."""
    path = shutil.which(name)
    if path is None:
        unavailable(f"the system package {package}, for {name}")
    return path


def require_connector_libraries(connector):
    if missing := missing_system_libraries(connector):
        unavailable(f"the system packages {', '.join(missing.values())}, for the connector {connector}")


def require_network_namespace():
    require_program("unshare", "util-linux")
    require_program("ip", "iproute2")
    if subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode:
        unavailable("permission to create a network namespace with unshare (util-linux) and ip (iproute2)")

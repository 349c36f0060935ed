"""A real Ray cluster that can reach nothing outside the machine.

A head asks cloud metadata addresses as it starts, unless HOME holds a bootstrap file. So it gets that file, and it is
only ever started inside bubblewrap, where loopback is the only network.
"""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"


def run_sealed(command, as_root=False, **settings):
    """Run `command` where `loopback_cluster` works. All that it starts ends with it.

    With `as_root` it can make networks of its own in there.
    """
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, since Ray's sockets go there
        home = Path(folder)
        (home / BOOTSTRAP_FILE).write_text("provider: {type: local}\n")
        (home / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        seal = ["bwrap", "--unshare-net", "--unshare-pid", "--unshare-uts", "--hostname", "localhost"]
        seal += ["--die-with-parent", "--dev-bind", "/", "/", "--proc", "/proc", "--tmpfs", "/dev/shm"]
        seal += ["--ro-bind", str(home / "nsswitch.conf"), "/etc/nsswitch.conf"]
        seal += ["--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL"] * bool(as_root and os.geteuid())
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": folder, "RAY_TMPDIR": folder, "TMPDIR": folder}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        return subprocess.run([*seal, *command], env=env, check=False, **settings)


def can_seal():
    """A container may forbid the namespaces."""
    return bool(shutil.which("bwrap")) and run_sealed(["true"], capture_output=True).returncode == 0


def is_sealed():
    alone = [name for _, name in socket.if_nameindex()] == ["lo"] and socket.gethostname() == "localhost"
    return alone and (Path.home() / BOOTSTRAP_FILE).exists() and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"


class LoopbackCluster:
    def __init__(self, cluster):
        self._cluster = cluster

    @property
    def address(self):
        return self._cluster.address

    def add_node(self, **settings):
        """The first is the head."""
        return self._cluster.add_node(**{"node_ip_address": "127.0.0.1", "include_dashboard": False, **settings})

    def remove_node(self, node):
        """As a power cut would."""
        self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def loopback_cluster():
    if not is_sealed():
        raise RuntimeError("Ray may only be started under run_sealed()")
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        yield LoopbackCluster(cluster)
    finally:
        ray.shutdown()
        cluster.shutdown()

"""The clusters that the tests can run on. None of them is ever the user's default context."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from . import ROOT

IMAGE_ARCHIVE = ROOT / "dist" / "flexor-image.tar"


def execute(*command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200, **options)
    if check and result.returncode:
        pytest.fail(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result


def unavailable(why):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


class Named:
    """A cluster with three or more nodes that the user names. The tests install and uninstall Flexor on it."""

    def __init__(self, folder):
        needed = ("KUBECONFIG", "IMAGE", "TORCH_IMAGE", "SHARED_DIR")
        if missing := [name for name in needed if f"FLEXOR_TEST_{name}" not in os.environ]:
            pytest.fail(f"to test on a named cluster, also set FLEXOR_TEST_{missing[0]}: see docs/development.md")
        self.kubeconfig, self.flexor_image, self.torch_image, shared = (
            os.environ[f"FLEXOR_TEST_{it}"] for it in needed
        )
        self.shared = Path(shared)

    python = "python"
    #: The folders of this machine that a pod needs in order to run `python`.
    python_folders = ()

    def up(self):
        pass

    def down(self):
        pass

    def run(self, *command, **options):
        prefix, env = self._way_in()
        return execute(*prefix, *command, env=env, **options)

    @contextlib.contextmanager
    def running(self, *command, **options):
        """As `run`, for a command that goes on beside the test."""
        prefix, env = self._way_in()
        with subprocess.Popen([*prefix, *command], env=env, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def tensorflow_image(self):
        return os.environ.get("FLEXOR_TEST_TENSORFLOW_IMAGE") or pytest.fail("also set FLEXOR_TEST_TENSORFLOW_IMAGE")

    def kill_node(self, name):
        pytest.skip("the nodes of a named cluster are not the tests' to kill")

    def start_node(self, name):
        pass

    def _way_in(self):
        return [], {**os.environ, "KUBECONFIG": str(self.kubeconfig)}


class Kind(Named):
    NAME = "flexor-test"
    flexor_image = "localhost/flexor:dev"
    torch_image = "localhost/flexor-test-torch:1"

    def __init__(self, folder):
        self.kubeconfig = folder / "kubeconfig"
        self.shared = folder

    def up(self):
        execute("make", "-C", ROOT, "image")
        execute("docker", "build", "-t", self.torch_image, ROOT / "examples" / "gpt")
        worker = {"role": "worker", "extraMounts": [{"hostPath": str(self.shared), "containerPath": str(self.shared)}]}
        config = {
            "kind": "Cluster",
            "apiVersion": "kind.x-k8s.io/v1alpha4",
            "nodes": [{"role": "control-plane"}, *[worker] * 3],
        }
        self.run("kind", "create", "cluster", "--name", self.NAME, "--wait=5m", "--config=-", input=json.dumps(config))
        self.run("kind", "load", "image-archive", IMAGE_ARCHIVE, "--name", self.NAME)
        self.run("kind", "load", "docker-image", self.torch_image, "--name", self.NAME)

    def down(self):
        self.run("kind", "delete", "cluster", "--name", self.NAME)

    def tensorflow_image(self):
        image = "localhost/flexor-test-tensorflow:1"
        execute("docker", "build", "-t", image, ROOT / "examples" / "deepfm")
        self.run("kind", "load", "docker-image", image, "--name", self.NAME)
        return image

    def kill_node(self, name):
        execute("docker", "pause", name)

    def start_node(self, name):
        execute("docker", "unpause", name)


class Namespaces(Named):
    """`scripts/cluster.sh`. Its pods borrow this machine's userland and Python."""

    SCRIPT = ROOT / "scripts" / "cluster.sh"
    flexor_image = "localhost/flexor:dev"
    torch_image = "localhost/host:1"
    python = sys.executable
    python_folders = tuple(dict.fromkeys(["/usr", sys.prefix, sys.base_prefix]))

    def __init__(self, folder):
        self.shared = folder
        self._env = {**os.environ, "K8S_NAME": f"flexor-test-{os.getpid()}"}

    def up(self):
        execute("make", "-C", ROOT, "image")
        self._script("up", 3)
        self._script("load", IMAGE_ARCHIVE)

    def down(self):
        self._script("down")

    def kill_node(self, name):
        self._script("kill-node", name.removeprefix("node"))

    def start_node(self, name):
        self._script("start-node", name.removeprefix("node"))

    def partition(self, name):
        self._script("partition", name.removeprefix("node"))

    def heal(self, name):
        self._script("heal", name.removeprefix("node"))

    def _way_in(self):
        return [self.SCRIPT, "run"], self._env

    def _script(self, *arguments):
        return execute(self.SCRIPT, *arguments, env=self._env)


def choose(folder):
    wanted = os.environ.get("FLEXOR_TEST_CLUSTER")
    if "FLEXOR_TEST_KUBECONFIG" in os.environ:
        return Named(folder)
    check = execute(Namespaces.SCRIPT, "check", check=False)
    if check.returncode == 0 and wanted != "kind":
        return Namespaces(folder)
    if (
        all(map(shutil.which, ("kind", "kubectl", "helm", "docker")))
        and not execute("docker", "info", check=False).returncode
    ):
        return Kind(folder)
    return unavailable(
        f"no cluster to test on ({check.stderr.strip() or 'kind was asked for'}): install Docker, kind, kubectl and "
        "Helm, or name a cluster as docs/development.md describes"
    )

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, SCRIPTS, Trail, clusters
from harness.kubernetes import Job, Namespace, Operator

_numbers = itertools.count()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    cluster = clusters.choose(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.up()
        yield cluster
    finally:
        cluster.down()


@pytest.fixture(scope="session")
def operator(cluster):
    operator = Operator(cluster)
    operator.kubectl("create", "namespace", operator.name)
    operator.kubectl("label", "namespace", operator.name, "pod-security.kubernetes.io/enforce=restricted")
    operator.install()
    yield operator
    operator.helm("uninstall", "flexor", "--ignore-not-found")
    operator.kubectl("delete", "namespace", operator.name, "--wait=false")


@pytest.fixture
def namespace(cluster, operator, request):
    """A namespace for one test. If the test fails, what is in it is shown."""
    namespace = Namespace(cluster, f"flexor-test-{os.getpid()}-{next(_numbers)}")
    namespace.kubectl("create", "namespace", namespace.name)
    namespace.kubectl("wait", "--for=create", "serviceaccount/default")
    failures = request.session.testsfailed
    yield namespace
    if request.session.testsfailed > failures:
        print(namespace.kubectl("get", "elasticjobs", "-o", "jsonpath={.items[*].status}").stdout)
        print(namespace.kubectl("get", "pods", "-o", "wide").stdout)
        for where, label in ((namespace, "managed-by"), (operator, "name")):
            logs = ["logs", "--prefix", "--tail=30", "--ignore-errors", "-l", f"app.kubernetes.io/{label}=flexor"]
            print(where.kubectl(*logs, check=False).stdout)
    namespace.kubectl("delete", "elasticjobs", "--all")
    namespace.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
    namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")


@pytest.fixture
def gpu(operator):
    """What a pod asks for to get one of six simulated GPUs, which three of the nodes have."""
    resource = "example.com/gpu"
    nodes = operator.schedulable_nodes()[:3]
    for node in nodes:
        operator.advertise(node, resource, "2")
    kind = {"resource": resource, "device": "cpu", "backend": "gloo", "visibleDevices": "NONE"}
    yield lambda **spec: {"resources": {"limits": {resource: 1}}, "spec": {"accelerators": [kind], **spec}}
    for node in nodes:
        operator.advertise(node, resource, None)


@pytest.fixture
def trail(cluster):
    """A folder that every node sees, with the tests' scripts and the GPT example in it."""
    folder = Path(tempfile.mkdtemp(dir=cluster.shared))
    shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples" / "gpt", folder / "gpt")
    folder.chmod(0o777)
    (folder / "events.jsonl").touch()
    (folder / "events.jsonl").chmod(0o666)
    return Trail(folder)


@pytest.fixture
def job(namespace, trail):
    """Describe a job. Its `apply` submits it."""
    return lambda command, **fields: Job(namespace, trail, command, **fields)

"""DLRover's own example manifests, from the folder that FLEXOR_TEST_DLROVER_MANIFESTS names."""

import os
import re
from pathlib import Path

import pytest
import yaml
from harness import flexor, pool_of

FOLDER = os.environ.get("FLEXOR_TEST_DLROVER_MANIFESTS")
FILES = sorted(Path(FOLDER).resolve().glob("*.yaml")) if FOLDER else []

pytestmark = pytest.mark.skipif(not FOLDER, reason="FLEXOR_TEST_DLROVER_MANIFESTS names no folder")


def test_each_passes_flexor_validate_and_the_api_server_unchanged(cluster, operator):
    assert FILES and (result := flexor("validate", *FILES)).returncode == 0, result.stderr
    cluster.run("kubectl", "create", "namespace", "dlrover")
    try:
        for file in FILES:
            cluster.run("kubectl", "apply", "--dry-run=server", "--validate=strict", "-f", file)
    finally:
        cluster.run("kubectl", "delete", "namespace", "dlrover", "--wait=false")


@pytest.mark.parametrize("file", [it for it in FILES if it.name.startswith("pytorch")], ids=lambda it: it.stem)
def test_those_for_pytorch_run_with_another_image_script_and_resources(file, job, trail, namespace):
    theirs = yaml.safe_load(file.read_text())
    training = job(["unused"])
    pod = pool_of(theirs)["template"]["spec"]
    ours = training.pod_spec["containers"][0]
    [main] = pod["containers"]
    main["command"][-1] = re.sub(r"\S+\.py.*", "trainer.py --steps=5", main["command"][-1])
    main |= {"image": ours["image"], "imagePullPolicy": "IfNotPresent", "resources": {}}
    # The tests' image is this machine's folders.
    main |= {"env": ours["env"], "workingDir": ours["workingDir"]}
    main["volumeMounts"] = main.get("volumeMounts", []) + ours["volumeMounts"]
    pod["volumes"] = pod.get("volumes", []) + training.pod_spec["volumes"]

    theirs["metadata"]["namespace"] = namespace.name
    training.manifest = theirs
    training.name = theirs["metadata"]["name"]
    training.apply().wait_for_phase("Succeeded")
    trail.assert_trained_as_if_undisturbed()

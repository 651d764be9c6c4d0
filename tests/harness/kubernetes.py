"""kubectl and Helm, as a user would run them."""

import contextlib
import json
from pathlib import Path

from . import ROOT, condition, manifest, wait_for

OPERATOR_NAMESPACE = "flexor-system"
ONE_TO_A_NODE = {
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {
                    "topologyKey": "kubernetes.io/hostname",
                    "labelSelector": {"matchLabels": {"elasticjob.dlrover/name": "job"}},
                }
            ]
        }
    }
}


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name

    def kubectl(self, *arguments, **options):
        return self.cluster.run("kubectl", "--namespace", self.name, *arguments, **options)

    def get(self, *arguments):
        found = json.loads(
            self.kubectl("get", *arguments, "--ignore-not-found", "-o", "json").stdout or '{"items": []}'
        )
        return found.get("items", found)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


class Operator(Namespace):
    def __init__(self, cluster):
        super().__init__(cluster, OPERATOR_NAMESPACE)

    def helm(self, *arguments):
        return self.cluster.run("helm", "--namespace", self.name, *arguments)

    def install(self, *arguments, chart=ROOT / "charts" / "flexor"):
        repository, _, tag = self.cluster.flexor_image.rpartition(":")
        image = f"--set=image.repository={repository},image.tag={tag}"
        self.helm("upgrade", "--install", "flexor", chart, "--create-namespace", "--wait", image, *arguments)
        self.kubectl(
            "wait",
            "--for=condition=Established",
            *(f"crd/{it}.elastic.iml.github.io" for it in ("elasticjobs", "scaleplans")),
        )

    def pods(self):
        return [pod for pod in self.get("pods") if "deletionTimestamp" not in pod["metadata"]]

    def schedulable_nodes(self):
        return [node["metadata"]["name"] for node in self.get("nodes") if not node["spec"].get("taints")]

    @contextlib.contextmanager
    def newcomers_held(self):
        """No new pod finds a node meanwhile. A round that has taken no step would give way to one at once."""
        nodes = self.schedulable_nodes()
        try:
            self.kubectl("cordon", *nodes)
            yield
        finally:
            self.kubectl("uncordon", *nodes)
            wait_for(lambda: set(nodes) <= set(self.schedulable_nodes()), "the nodes to lose their taints")

    def advertise(self, node, resource, count):
        """Give a node some of a simulated extended resource. None takes it away."""
        patch = json.dumps({"status": {"capacity": {resource: count}, "allocatable": {resource: count}}})
        self.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)

    def leader(self):
        def holder():
            name = self.get("lease", "flexor-leader")["spec"].get("holderIdentity", "").partition("@")[0]
            return next((pod for pod in self.pods() if pod["metadata"]["name"] == name), None)

        return wait_for(holder, "a leader")

    def fetch(self, pod, path):
        url = f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}:8080/proxy{path}"
        return self.kubectl("get", "--raw", url).stdout


class Job:
    """An ElasticJob whose image holds PyTorch, and which mounts the test's folder at its own path."""

    def __init__(self, namespace, trail, command, *, pod=None, env=(), volumeMounts=(), **fields):
        cluster = namespace.cluster
        pod = dict(pod or {})
        folders = dict(enumerate([*cluster.python_folders, str(trail.folder)]))
        volumes = [{"name": f"host-{n}", "hostPath": {"path": path}} for n, path in folders.items()]
        mounts = [
            {"name": f"host-{n}", "mountPath": at, "readOnly": at != str(trail.folder)} for n, at in folders.items()
        ]
        variables = {"TRAIL": str(trail.folder), "OMP_NUM_THREADS": "1"}
        if cluster.python_folders:
            variables["PATH"] = f"{Path(cluster.python).parent}:/usr/bin:/bin"

        pod["volumes"] = [*volumes, *pod.get("volumes", [])]
        container = {
            "image": cluster.torch_image,
            "workingDir": str(trail.folder),
            "volumeMounts": [*mounts, *volumeMounts],
        }
        container["env"] = [*({"name": name, "value": value} for name, value in variables.items()), *env]
        self.manifest = manifest(command, pod=pod, **{**container, **fields})
        self.namespace = namespace
        self.name = self.manifest["metadata"]["name"]

    @property
    def pod_spec(self):
        return self.manifest["spec"]["replicaSpecs"]["worker"]["template"]["spec"]

    def apply(self):
        self.namespace.apply(self.manifest)
        return self

    @property
    def status(self):
        return self.namespace.get("elasticjob", self.name).get("status", {})

    def pods(self):
        pods = self.namespace.get("pods", "-l", f"elasticjob.dlrover/name={self.name}")
        return {pod["metadata"]["name"]: pod for pod in pods}

    def events(self):
        events = self.namespace.get("events.events.k8s.io", "--field-selector", f"regarding.name={self.name}")
        return [event["reason"] for event in sorted(events, key=lambda event: event["eventTime"])]

    def scale(self, replicas, **options):
        return self.namespace.kubectl("scale", f"elasticjob/{self.name}", f"--replicas={replicas}", **options)

    def patch(self, **spec):
        self.namespace.kubectl("patch", f"elasticjob/{self.name}", "--type=merge", "-p", json.dumps({"spec": spec}))

    def set_status(self, **status):
        patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": status})]
        self.namespace.kubectl("patch", f"elasticjob/{self.name}", *patch)

    def wait_until(self, test, what, seconds=180):
        """Return the first status that passes `test`."""

        def passing():
            if (status := self.status) and test(status):
                return status
            assert "completionTime" not in status, f"the job ended while waiting for {what}: {status}"
            return None

        return wait_for(passing, what, seconds)

    def wait_for_phase(self, phase, **fields):
        wanted = {"phase": phase, **fields}
        return self.wait_until(lambda status: wanted.items() <= status.items(), wanted)

    def wait_for_reason(self, kind, reason):
        status = self.wait_until(lambda status: condition(status, kind).get("reason") == reason, f"{kind}: {reason}")
        return condition(status, kind)["message"]

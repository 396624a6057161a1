"""The manifests under a real control plane, on nodes that all have a GPU's taint. podman then runs their pods."""

import json
import re
import shutil
import urllib.error
import urllib.request

import pytest

from rangefetch import release
from tests.deploy import lab
from tests.deploy.control_plane import NODES, ControlPlane
from tests.deploy.pods import Pods
from tests.support.environment import REPOSITORY
from tests.support.waiting import wait_until

OURS = "rangefetch"
ROUTE = f"s3/bucket/tokens/{lab.FIRST}"
READ = f"""import hashlib, rangefetch
with rangefetch.Client() as client:
    print(*(hashlib.sha256(client.read('s3://bucket/tokens/{lab.FIRST}', 0, 2 << 20)).hexdigest() for _ in range(2)))"""


def edit(path, *changes):
    text = path.read_text()
    for pattern, replacement in changes:
        text, count = re.subn(pattern, replacement, text)
        assert count, pattern
    path.write_text(text)


@pytest.fixture(scope="module")
def plane(folder, store):
    """After the manual's commands, with the lab's corpus in place of the example's."""
    manifests = shutil.copytree(REPOSITORY / "service", folder / "service") / "kubernetes"
    edit(manifests / "kustomization.yaml", ("https://example.org/corpus/", "s3://bucket/tokens/"))
    edit(manifests / "prefetch.yaml", ("https://example.org/corpus/", "s3://bucket/tokens/"), ("127", "003"))
    with ControlPlane(folder) as plane:
        lab.run("bash", "-ec", lab.commands_in("docs/deployment.md", "Kubernetes"), cwd=folder, env=plane.environment)
        plane.add_parents_disks(OURS)
        keys = (f"--from-literal={name}={value}" for name, value in store.aws_environment.items())
        plane.kubectl("create", "secret", "generic", "rangefetch-origin", *keys, "--namespace", OURS)
        plane.add_namespace("training", "restricted")
        plane.kubectl("apply", "--namespace", "training", "--filename", manifests / "trainer.yaml")
        yield plane


def test_every_pod_gets_a_node_with_a_tagged_image_and_a_priority(plane):
    for app, count in (("node", 2), ("parent", 2), ("router", 2), ("prefetch", 4)):
        specs = [pod["spec"] for pod in plane.placed(OURS, f"rangefetch-{app}", count)]
        assert {spec["nodeName"] for spec in specs} == set(NODES)
        images = {one["image"] for spec in specs for one in (*spec["containers"], *spec.get("initContainers", ()))}
        assert images == {"haproxy:3.0" if app == "router" else f"registry.example.org/rangefetch:{release.VERSION}"}
        priorities = {(spec["priority"] > 0, spec["preemptionPolicy"] != "Never") for spec in specs}
        assert priorities == {(app != "prefetch", app in ("node", "prefetch"))}


def test_under_the_restricted_policy_parents_and_routers_start_and_only_host_folders_stop_the_nodes(plane, folder):
    plane.add_namespace("strict", "restricted")
    plane.kubectl("apply", "--namespace", "strict", "--kustomize", folder / "service/kubernetes")
    plane.add_parents_disks("strict")
    assert plane.placed("strict", "rangefetch-parent", 2) and plane.placed("strict", "rangefetch-router", 2)
    refusals = wait_until(lambda: plane.get("events", "--namespace=strict", "--field-selector=reason=FailedCreate"))
    assert all(one["involvedObject"]["kind"] == "DaemonSet" and "hostPath" in one["message"] for one in refusals)


@pytest.mark.parametrize("app", ["rangefetch-parent", "rangefetch-router"])
def test_a_drain_takes_one_replica_at_a_time(plane, app):
    names = [pod["metadata"]["name"] for pod in plane.placed(OURS, app, 2)]

    def may_evict(name):
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        route = f"/api/v1/namespaces/{OURS}/pods/{name}/eviction?dryRun=All"
        return not plane.kubectl("create", "--raw", route, "--filename=-", input=eviction, check=False).returncode

    def set_ready(name, status, allowed):
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": status}]}
        plane.set_status("pod", name, ready, "--namespace", OURS)
        wait_until(lambda: plane.get("pdb", app, "--namespace", OURS)["status"]["disruptionsAllowed"] == allowed)

    set_ready(names[0], "True", 0)
    set_ready(names[1], "True", 1)
    assert may_evict(names[0])
    set_ready(names[1], "False", 0)
    assert not may_evict(names[0])


def get(podman, name, port, route):
    address = podman("inspect", "--format", "{{.NetworkSettings.Networks.pods.IPAddress}}", name).stdout.strip()
    try:
        with urllib.request.urlopen(f"http://{address}:{port}/{route}") as reply:
            return reply.read()
    except urllib.error.HTTPError as error:
        return error.code
    except urllib.error.URLError:
        return None


def start_daemon(pods, podman, pod, *names):
    name, probe = pods.start(pod, *names), pod["spec"]["containers"][0]["readinessProbe"]["httpGet"]
    port = {one["name"]: one["containerPort"] for one in pod["spec"]["containers"][0]["ports"]}[probe["port"]]
    wait_until(lambda: get(podman, name, port, probe["path"][1:]) == b"ok\n", f"{name} to be ready")
    return name


def status(podman, name):
    return json.loads(podman("exec", name, "rangefetch", "status", "--json").stdout)


def senders(status):
    return [name for name, origin in status["origins"].items() if origin["received_bytes"]]


def test_the_pods_serve_a_restricted_trainer_through_the_parents_and_roll_their_token(plane, podman, folder):
    pods, trainer = Pods(plane, folder / "nodes"), plane.placed("training", "trainer", 1)[0]
    parents, node = plane.placed(OURS, "rangefetch-parent", 2), trainer["spec"]["nodeName"]
    for pod in parents:
        start_daemon(pods, podman, pod, f"{pod['metadata']['name']}.rangefetch-parent.{OURS}.svc.cluster.local")
    router = pods.start(plane.placed(OURS, "rangefetch-router", 2)[0], "rangefetch-router")
    wait_until(lambda: get(podman, router, 7461, "-/healthy") == b"ok\n", "the router to find a parent")
    (daemon,) = (pod for pod in plane.placed(OURS, "rangefetch-node", 2) if pod["spec"]["nodeName"] == node)
    name = start_daemon(pods, podman, daemon, f"rangefetch.{OURS}")

    for job in plane.placed(OURS, "rangefetch-prefetch", 4):
        job["spec"]["nodeName"] = node
        assert "Prefetched 1 file" in pods.finish(job)
    assert pods.finish(trainer, "python", "-c", READ).split() == [lab.DIGESTS[lab.FIRST]] * 2
    now, of_parents = status(podman, name), [status(podman, pod["metadata"]["name"]) for pod in parents]
    assert now["served_bytes"]["direct"] and senders(now) == ["http://rangefetch-router:7461"]
    assert sum(one["received_bytes"] for each in of_parents for one in each["origins"].values()) == 8 << 20

    for pod in (daemon, *parents):
        port = pod["metadata"]["annotations"]["prometheus.io/port"]
        assert b"rangefetch_build_info" in get(podman, pod["metadata"]["name"], port, "metrics")

    old = (pods.sync_volumes(daemon)["token"] / "token").read_text()
    for tokens in (f"{old}\nnew", f"new\n{old}", "new"):
        secret = json.dumps({"stringData": {"token": tokens}})
        plane.kubectl("patch", "secret", "rangefetch", "--namespace", OURS, "--patch", secret)
        for pod in (daemon, *parents):
            pods.sync_volumes(pod)
            podman("exec", pod["metadata"]["name"], "rangefetch", "reload")
            podman("exec", name, "rangefetch", "cache", "rm", "--all")
            assert get(podman, name, 7460, f"~{tokens.split()[0]}/{ROUTE}") == lab.SHARDS[lab.FIRST]
    assert get(podman, name, 7460, f"~{old}/{ROUTE}") == 401
    assert senders(status(podman, name)) == ["http://rangefetch-router:7461"]


def test_the_patch_for_several_disks_gives_the_daemon_each_of_them(plane, podman, folder):
    manifests = shutil.copytree(folder / "service", folder / "patched") / "kubernetes"
    edit(manifests / "kustomization.yaml", (r"# (patches:\n)# ", r"\1"))
    plane.add_namespace("disks", "privileged")
    plane.kubectl("create", "secret", "generic", "rangefetch", "--from-literal=token=dummy", "--namespace=disks")
    plane.kubectl("apply", "--namespace=disks", "--kustomize", manifests)
    name = start_daemon(Pods(plane, folder / "disks"), podman, plane.placed("disks", "rangefetch-node", 2)[0])
    disks = status(podman, name)["cache"]["disks"]
    assert [disk["folder"] for disk in disks] == ["/mnt/nvme0/rangefetch", "/mnt/nvme1/rangefetch"]
    assert "off" not in {disk["state"] for disk in disks}

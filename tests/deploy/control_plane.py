"""Kubernetes' API server, controllers and scheduler, with two GPU nodes that have no kubelet."""

import json
import subprocess
from contextlib import ExitStack

from tests.deploy import lab
from tests.support.waiting import wait_until

NODES = ("gpu-1", "gpu-2")
_SERVER = "https://127.0.0.1:6443"


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def __enter__(self):
        try:
            self._start_api_server()
            member = ("--kubeconfig=config", "--leader-elect=false", "--secure-port=0")
            self._start("kube-scheduler", *member)
            controllers = "--controllers=*,-node-lifecycle-controller"  # That one would miss the kubelets.
            self._start("kube-controller-manager", *member, "--service-account-private-key-file=key", controllers)
            for name in NODES:
                self._add_node(name)
        except BaseException:
            self.close()
            raise
        return self

    def _start(self, program, *flags):
        with (self._folder / f"{program}.log").open("wb") as log:
            process = subprocess.Popen([lab.PROGRAMS / "bin" / program, *flags], cwd=self._folder, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)

    def _start_api_server(self):
        lab.run(lab.PROGRAMS / "bin/openssl", "genrsa", "-out", self._folder / "key", "2048")
        (self._folder / "tokens").write_text("dummy,admin,1,system:masters\n")
        self._start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--cert-dir=certs", "--token-auth-file=tokens"),
            *("--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/24"),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            f"--service-account-issuer={_SERVER}",
        )
        cluster = {"server": _SERVER, "certificate-authority": "certs/apiserver.crt"}
        config = {
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": "dummy"}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
            "current-context": "lab",
        }
        (self._folder / "config").write_text(json.dumps(config))
        wait_until(lambda: not self.kubectl("get", "--raw=/readyz", check=False).returncode, "the API server")

    def _add_node(self, name):
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        self.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
        self.set_status("node", name, {"allocatable": {"cpu": "64", "memory": "512Gi", "pods": "100"}})
        taints = {"spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}}
        self.kubectl("patch", "node", name, "--type=merge", "--patch", json.dumps(taints))

    @property
    def environment(self):
        home = str(self._folder)
        return {"HOME": home, "KUBECONFIG": f"{home}/config", "PATH": f"{lab.PROGRAMS}/bin:/usr/bin:/bin"}

    def kubectl(self, *words, **options):
        return lab.run("kubectl", *words, env=self.environment, **options)

    def create(self, manifest):
        self.kubectl("create", "--filename=-", input=json.dumps(manifest))

    def get(self, *words):
        found = json.loads(self.kubectl("get", *words, "--output=json").stdout)
        return found.get("items", found)

    def set_status(self, kind, name, status, *flags):
        patch = json.dumps({"status": status})
        self.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "--patch", patch, *flags)

    def add_namespace(self, name, policy):
        labels = {"pod-security.kubernetes.io/enforce": policy}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        wait_until(lambda: self.get("serviceaccounts", "--namespace", name), "the namespace's account")

    def add_parents_disks(self, namespace):
        """What a storage class would provide."""
        for number in range(2):
            spec = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Ti"}}
            spec |= {"hostPath": {"path": f"/disks/{namespace}-{number}"}}
            metadata = {"name": f"{namespace}-{number}"}
            self.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})

    def placed(self, namespace, app, count):
        """The pods with this label, once so many have been admitted and given a node."""

        def pods():
            found = self.get("pods", "--namespace", namespace, f"--selector=app={app}")
            return len(found) == count and all(pod["spec"].get("nodeName") for pod in found) and found

        try:
            return wait_until(pods, f"{count} pods of {app}")
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.kubectl('events', '--namespace', namespace).stdout}") from None

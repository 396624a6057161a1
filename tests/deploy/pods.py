"""Runs the control plane's pods with podman, in a kubelet's place, under the rights that their specs give them."""

import base64
import json
import os
import re
from pathlib import Path

from tests.deploy import lab
from tests.deploy.containers import podman, variables

_NETWORK = "pods"


def _fix_the_gateways_address():
    """A bridge takes the lowest hardware address of its ports. Each change would cut running pods off."""
    bridge = podman("network", "inspect", "--format", "{{.NetworkInterface}}", _NETWORK).stdout.strip()
    (link,) = json.loads(lab.run("ip", "-json", "link", "show", bridge).stdout)
    lab.run("ip", "link", "set", bridge, "address", link["address"])


class Pods:
    def __init__(self, plane, folder):
        """Each node's own folders lie in `folder`, under the node's name."""
        self._plane, self._folder = plane, folder
        podman("network", "create", _NETWORK)

    def on_node(self, node, path):
        return self._folder / node / path.lstrip("/")

    def start(self, pod, *names):
        """`names` are those by which the cluster's DNS leads to the pod."""
        name, flags = pod["metadata"]["name"], [f"--network-alias={one}" for one in names]
        self._run_all(pod, "--detach", f"--name={name}", *flags)
        _fix_the_gateways_address()
        return name

    def finish(self, pod, *command):
        """Runs the pod to its end, perhaps with another command, and returns its output."""
        pod["spec"]["containers"][0] |= {"command": command} if command else {}
        return self._run_all(pod, "--rm").stdout

    def _run_all(self, pod, *flags):
        volumes = self.sync_volumes(pod)
        for container in pod["spec"].get("initContainers", ()):
            self._run(pod, container, volumes, "--rm")
        (container,) = pod["spec"]["containers"]
        return self._run(pod, container, volumes, *flags)

    def _run(self, pod, container, volumes, *flags):
        rights, values = pod["spec"]["securityContext"] | container["securityContext"], self._variables(pod, container)
        flags = [*flags, f"--network={_NETWORK}", "--pull=never", "--no-healthcheck", "--image-volume=ignore"]
        flags += [f"--user={rights['runAsUser']}:{rights['runAsGroup']}", *variables(values)]
        flags += [f"--group-add={group}" for group in rights.get("supplementalGroups", ())]
        flags += [f"--cap-{way}={name}" for way, names in rights["capabilities"].items() for name in names]
        flags += [] if rights["allowPrivilegeEscalation"] else ["--security-opt=no-new-privileges"]
        flags += ["--read-only", "--read-only-tmpfs=false"] if rights.get("readOnlyRootFilesystem") else []
        for mount in container["volumeMounts"]:
            if mount["name"] in volumes:
                mode = "ro" if mount.get("readOnly") else "rw"
                flags.append(f"--volume={volumes[mount['name']]}:{mount['mountPath']}:{mode}")
        words = [*container.get("command", ["rangefetch"]), *container.get("args", ())]
        program, *arguments = (re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], word) for word in words)
        image = "router" if container["image"].startswith("haproxy:") else "rangefetch"
        return podman("run", *flags, f"--entrypoint={program}", image, *arguments)

    def _data(self, pod, kind, name):
        found = self._plane.get(
            kind, "--namespace", pod["metadata"]["namespace"], f"--field-selector=metadata.name={name}"
        )
        data = found[0]["data"] if found else {}
        return {key: base64.b64decode(text).decode() for key, text in data.items()} if kind == "secret" else data

    def _variables(self, pod, container):
        values = {}
        for source in container.get("envFrom", ()):
            ((kind, reference),) = source.items()
            values |= self._data(pod, kind.removesuffix("Ref"), reference["name"])
        fields = {f"metadata.labels['{key}']": text for key, text in pod["metadata"]["labels"].items()}
        fields["metadata.namespace"] = pod["metadata"]["namespace"]
        for one in container.get("env", ()):
            values[one["name"]] = one["value"] if "value" in one else fields[one["valueFrom"]["fieldRef"]["fieldPath"]]
        return values

    def sync_volumes(self, pod):
        """Makes the pod's folders or brings their files up to date, and returns them by name."""
        folders = {}
        for volume in pod["spec"]["volumes"]:
            if not volume["name"].startswith("kube-api-access"):
                folders[volume["name"]] = self._folder_of(pod, volume)
        return folders

    def _folder_of(self, pod, volume):
        if claim := volume.get("persistentVolumeClaim"):
            bound = self._plane.get("pvc", claim["claimName"], "--namespace", pod["metadata"]["namespace"])
            volume = volume | {"hostPath": self._plane.get("pv", bound["spec"]["volumeName"])["spec"]["hostPath"]}
        own = Path("/pods", pod["metadata"]["name"], volume["name"])
        folder = self.on_node(pod["spec"]["nodeName"], volume.get("hostPath", {}).get("path", str(own)))
        if volume.get("hostPath", {}).get("type") != "Directory":
            folder.mkdir(parents=True, exist_ok=True)
        if "emptyDir" in volume:
            folder.chmod(0o777)
        if claim and (group := pod["spec"]["securityContext"].get("fsGroup")):
            os.chown(folder, 0, group)
            folder.chmod(0o2775)
        sources = [("configMap", one["configMap"]["name"]) for one in volume.get("projected", {}).get("sources", ())]
        for kind, name in [("secret", volume["secret"]["secretName"])] if "secret" in volume else sources:
            for key, text in self._data(pod, kind, name).items():
                (folder / key).write_text(text)
        return folder

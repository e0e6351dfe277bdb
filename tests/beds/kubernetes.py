"""Real Kubernetes with two nodes, n1 and n2, of four pretended GPUs each.

There is no pod network and no cgroup. The image holds only busybox, and pods borrow this machine's
/usr and Python through read-only mounts.
"""

import hashlib
import io
import json
import os
import shlex
import shutil
import sys
import tarfile
import time
from pathlib import Path

from beds.bed import BIN, NamespaceBed, unavailable, wait_until

IMAGE = "localhost/bed:1"
NODES = {"n1": "192.0.2.11", "n2": "192.0.2.12"}
PATIENCE_S = 180
_PROGRAMS = ("etcd", "kube-apiserver", "kubelet", "kubectl", "containerd", "runc", "busybox")
# A kubelet writes these unless they have these values already, and no namespace isolates them.
_KERNEL_SETTINGS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}


class KubernetesBed(NamespaceBed):
    """The namespace `lab`, in which the users `admin` and `guest` have all rights and none."""

    def __init__(self, folder):
        self._path = f"{os.environ['PATH']}:/usr/sbin"
        if missing := [name for name in _PROGRAMS if not shutil.which(name, path=self._path)]:
            unavailable(f"needs {', '.join(missing)}; see `make check-kubernetes`")
        super().__init__(folder)
        self.env |= {
            "PATH": f"{BIN}:{self._path}",
            "KUBECONFIG": str(folder / "kubeconfig"),
            "KUBECACHEDIR": str(folder / "cache"),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "*"),
        }
        try:
            self._fence()
            self._start_control_plane()
            _write_image(folder / "image.tar", Path(shutil.which("busybox", path=self._path)))
            for node, address in NODES.items():
                self._start_node(node, address)
            self._await_nodes()
        except BaseException:
            self.close()
            raise

    def _shell(self, script):
        self.run("bash", "-ec", script, check=True)

    def _fence(self):
        """Keep the kubelets from the kernel's settings, its cgroups and its log, and check that."""
        lines = [f"mount -t tmpfs bed {path}" for path in ("/run", "/var/lib", "/var/log")]
        lines += ["mount --bind /proc/sys /proc/sys", "mount -o remount,bind,ro /proc/sys"]
        for number, (name, value) in enumerate(_KERNEL_SETTINGS.items()):
            stand_in = self._write(f"setting{number}", f"{value}\n")
            lines.append(f"mount --bind {stand_in} /proc/sys/{name}")
        lines += [
            'for m in $(findmnt -Rrno TARGET /sys); do mount -o remount,bind,ro "$m"; done',
            "mount --bind /dev/null /dev/kmsg",
            "test ! -w /proc/sys/kernel/keys/root_maxkeys",
            'test -z "$(findmnt -Rrno VFS-OPTIONS /sys | grep ^rw)"',
            *(f"ip address add {address}/32 dev lo" for address in NODES.values()),
        ]
        self._shell("\n".join(lines))
        hosts = {"localhost": "127.0.0.1", os.uname().nodename: "127.0.0.2", **NODES}
        self._write("hosts", "".join(f"{address} {name}\n" for name, address in hosts.items()))

    def _write(self, name, content):
        path = self.folder / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _in_background(self, name, *argv):
        self._shell(f"{shlex.join(map(str, argv))} >{self.folder}/{name}.log 2>&1 &")

    def _start_control_plane(self):
        folder, key = self.folder, self.folder / "signing.key"
        tokens = {user: os.urandom(16).hex() for user in ("admin", "guest")}
        users = f"{tokens['admin']},admin,1,system:masters\n{tokens['guest']},guest,2\n"
        authority = str(folder / "certificates/apiserver.crt")
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "admin",
            "clusters": [{"name": "bed", "cluster": server | {"tls-server-name": "kubernetes"}}],
            "users": [{"name": user, "user": {"token": token}} for user, token in tokens.items()],
            "contexts": [{"name": x, "context": {"cluster": "bed", "user": x}} for x in tokens],
        }
        client = [f"--kubeconfig={self._write('kubeconfig', config)}"]
        client += ["--leader-elect=false", "--secure-port=0"]
        self.run("openssl", "genrsa", "-out", key, check=True)
        self._in_background("etcd", "etcd", "--data-dir=/run/etcd")
        self._in_background(
            "api",
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1"),
            *(f"--advertise-address={NODES['n1']}", f"--cert-dir={folder}/certificates"),
            *(f"--token-auth-file={self._write('users', users)}", "--authorization-mode=RBAC"),
            *(f"--service-account-{kind}-file={key}" for kind in ("key", "signing-key")),
            *("--service-account-issuer=bed", "--service-cluster-ip-range=198.51.100.0/24"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        self._await("get", "--raw=/readyz")
        self._in_background("scheduler", "kube-scheduler", *client)
        self._in_background(
            "controllers",
            *("kube-controller-manager", *client, f"--service-account-private-key-file={key}"),
            *(f"--root-ca-file={authority}", f"--flex-volume-plugin-dir={folder}/plugins"),
        )

    def _start_node(self, node, address):
        folder = self.folder
        runc = self._write("runc", '#!/bin/sh\nexec /usr/sbin/runc --rootless=true "$@"\n')
        runc.chmod(0o755)
        (folder / "networks").mkdir(exist_ok=True)
        self._write("networks/lo.conf", {"cniVersion": "0.3.1", "name": "lo", "type": "loopback"})
        runtime = f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            disable_cgroup = true
            disable_apparmor = true
            restrict_oom_score_adj = true
            cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/networks"}}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            options = {{BinaryName = "{runc}"}}
        """
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": address,
            "healthzPort": 0,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "protectKernelDefaults": True,
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "localStorageCapacityIsolation": False,
            "evictionHard": {"memory.available": "1Mi"},
            "resolvConf": "",
            "volumePluginDir": f"{folder}/plugins",
        }
        script = f"""
            hostname {node}
            for path in /run /var/lib /var/log; do mount -t tmpfs node $path; done
            containerd --config {self._write(f"{node}.toml", runtime)} &
            until ctr --namespace k8s.io images import {folder}/image.tar; do sleep 1; done
            exec kubelet --config {self._write(f"{node}.json", kubelet)} \
                --kubeconfig "$KUBECONFIG" --node-ip {address}
        """
        self._in_background(node, "unshare", "--mount", "--uts", "bash", "-ec", script)

    def _await_nodes(self):
        self.kubectl("create", "namespace", "lab")
        gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "4", "rdma/hca": "1"}}})
        for node in NODES:
            self._await("wait", f"node/{node}", "--for=condition=Ready", "--timeout=20s")
            self.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", gpus)
        self._await("get", "serviceaccount", "default")

    def _await(self, *args):
        def works():
            return self.run("kubectl", "-n", "lab", *args).returncode == 0 or time.sleep(1)

        wait_until(works, PATIENCE_S)

    def kubectl(self, *args):
        return self.run("kubectl", "--namespace=lab", *args, check=True).stdout

    def objects(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def add_claim(self, name, folder):
        """Offer a folder of this machine as a volume that all nodes share."""
        size = {"storage": "1Gi"}
        both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        specs = {
            "PersistentVolume": {"capacity": size, "hostPath": {"path": str(folder)}},
            "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": name},
        }
        for kind, spec in specs.items():
            body = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}
            self.kubectl("create", "-f", self._write("new.json", body | {"spec": both | spec}))
        self._await("wait", f"pvc/{name}", "--for=jsonpath={.status.phase}=Bound")

    def cluster_keys(self, claim, *, pod=None, **kubernetes):
        """Return the recipe's `cluster` section. `pod` adds to each pod's spec."""
        python = {sys.base_prefix, sys.prefix, *(x for x in sys.path if "site-packages" in x)}
        borrowed = ["/usr", "/etc/alternatives", "/etc/ld.so.cache", *sorted(python)]
        container = {"name": "meshwright", "imagePullPolicy": "Never"}
        container["env"] = [{"name": "PATH", "value": f"{BIN}:/usr/bin"}]
        spec = {"hostNetwork": True, "containers": [container], **(pod or {})}
        return {
            "backend": "kubernetes",
            "namespace": "lab",
            "volume": claim,
            "resources": {"cpu": "50m"},  # The nodes pretend to have GPUs, but not processors.
            "container": {"image": IMAGE, "mounts": [f"{x}:{x}:ro" for x in borrowed]},
            "kubernetes": {"patch": {"spec": {"template": {"spec": spec}}}, **kubernetes},
        }

    def clear(self):
        """Remove the jobs that a test left, and let pods onto every node again."""
        self.kubectl("delete", "jobs", "--selector=app.kubernetes.io/component=job")
        self.kubectl("uncordon", *NODES)


def _tar(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
        for name in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(entry)
    return buffer.getvalue()


def _write_image(path, busybox):
    """Write a Docker archive. Its own command sleeps, so it also serves as the pause image."""
    files = {"busybox": busybox.read_bytes(), "etc/passwd": b"root:x:0:0::/root:/bin/sh\n"}
    layer = _tar(files | {"etc/group": b"root:x:0:\n", "tmp/.keep": b""}, ("bin", "lib", "lib64"))
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "config": {"Cmd": ["/busybox", "sleep", "1000000"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    texts = {"config.json": config, "manifest.json": manifest}
    path.write_bytes(
        _tar({"layer.tar": layer} | {k: json.dumps(v).encode() for k, v in texts.items()})
    )

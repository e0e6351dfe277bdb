"""Debian's Slurm with two nodes, n1 and n2, of four pretended H100s and eight processors each."""

import os
import shutil
import subprocess

from beds.bed import NamespaceBed, unavailable, wait_until

PACKAGES = "slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge iproute2"


class SlurmBed(NamespaceBed):
    """Partitions: `gpu`, the default; `short`, for five minutes; `urgent`, which preempts.

    There is no accounting. Slurm leaves a requeued job waiting for some seconds.
    """

    cluster = {"backend": "slurm"}  # noqa: RUF012
    nodes = 2
    user = "root"
    node_setup = "true"
    """Shell for each node to run, in its own mount namespace, before its slurmd."""

    def __init__(self, folder):
        path = f"{os.environ['PATH']}:/usr/sbin"
        if not all(shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "munged")):
            unavailable(f"needs Debian's {PACKAGES}")
        super().__init__(folder)
        self.env |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{self.env['PATH']}:/usr/sbin",
        }
        self._configure()
        quiet = {"check": True, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key", **quiet)
        self.run("munged", "--force", f"--socket={folder}/munge.socket", *munge, **quiet)
        self.run("slurmctld", **quiet)
        # Like a real node, each has its own name, and its own folder for Ray's sockets.
        start = 'hostname "$0" && mkdir -p "$1" && mount -t tmpfs node "$1"'
        start += f' && {self.node_setup} && slurmd -N "$0"'
        for node in (f"n{number}" for number in range(1, self.nodes + 1)):
            self.run("unshare", "-um", "sh", "-c", start, node, "/tmp/meshwright-ray-0", **quiet)
        idle = ("sinfo", "-hp", "gpu", "-t", "idle", "-o", "%D")
        wait_until(lambda: self.run(*idle).stdout == f"{self.nodes}\n")

    def _configure(self):
        folder = self.folder
        for index in range(4):
            os.mknod(folder / f"gpu{index}", 0o20666, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-3]\n")
        settings = {
            "ClusterName": "bed",
            "SlurmctldHost": "localhost",
            "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
            "StateSaveLocation": folder / "state",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmctldLogFile": folder / "slurmctld.log",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmdPidFile": folder / "slurmd-%n.pid",
            "SlurmdLogFile": folder / "slurmd-%n.log",
            "SlurmdParameters": "config_overrides",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "EnforcePartLimits": "ALL",
            "GresTypes": "gpu",
            "MessageTimeout": 30,
        }
        lines = [
            *(f"{key}={value}" for key, value in settings.items()),
            f"NodeName=n[1-{self.nodes}] Port=[17001-{17000 + self.nodes}] CPUs=8 RealMemory=8000"
            " Gres=gpu:h100:4",
            "PartitionName=gpu Nodes=ALL Default=YES",
            "PartitionName=short Nodes=ALL MaxTime=5",
            "PartitionName=urgent Nodes=ALL PriorityTier=2",
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")

    def job_names(self, states="all"):
        """Return the name of every job of the last five minutes."""
        return self.run("squeue", "-h", f"--states={states}", "-o", "%j", check=True).stdout.split()

    def hasten(self, job_id):
        """Wait until a job has been requeued, and let it start without the usual delay."""

        def shown():
            return self.run("scontrol", "-o", "show", "job", job_id, check=True).stdout

        wait_until(lambda: "Restarts=1" in (job := shown()) and "=COMPLETING" not in job)
        # Nodes refuse a job in the very second in which they revoked its credential.
        self.run("scontrol", "update", f"job={job_id}", "StartTime=now+1")

    def clear(self):
        """Cancel what a test left."""
        if self.run("squeue", "-h").stdout:
            self.run("scancel", f"--user={self.user}")
            wait_until(lambda: not self.run("squeue", "-h").stdout)


class WideSlurmBed(SlurmBed):
    """Four nodes, so that a job of two has spares and somewhere else to go."""

    nodes = 4

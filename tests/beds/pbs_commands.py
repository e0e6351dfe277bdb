"""qsub, qstat, qdel, qrls and mpiexec, as OpenPBS's manual pages describe them. Jobs really run.

Each job gets nodes of its own at once. As under PBS, it runs from a copy of its script, in the home
folder, with almost none of the submitter's variables. Usage: pbs_commands.py FOLDER COMMAND ARGS...
"""

import getopt
import getpass
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

HOME = Path(sys.argv[1])
SERVER = "pbs-server-01.management.cluster.example.org"
KILL_DELAY_S = 10


def save(job):
    folder = HOME / "jobs" / job["id"].partition(".")[0]
    (folder / f"{os.getpid()}.tmp").write_text(json.dumps(job))
    (folder / f"{os.getpid()}.tmp").replace(folder / "job.json")


def jobs():
    found = [json.loads(path.read_text()) for path in (HOME / "jobs").glob("*/job.json")]
    return {job["id"]: job for job in found}


def qsub(*arguments):
    flags = "A:N:S:W:hj:l:o:q:r:v:V"
    given, [script] = getopt.getopt(arguments, flags)
    text, directed = Path(script).read_text(), []
    for line in text.splitlines():
        if line.startswith("#PBS"):
            directed += getopt.getopt(shlex.split(line[4:]), flags)[0]
        elif line.strip() and not line.startswith("#"):
            break
    options = dict([*directed, *given])
    resources = dict(v.split("=", 1) for flag, v in [*directed, *given] if flag == "-l")
    name, queue = options.get("-N", script), options.get("-q", "workq")
    if not re.fullmatch(r"[\w+.-]{1,236}", name):
        sys.exit("qsub: illegal -N value")
    limits = json.loads(path.read_text()) if (path := HOME / "limits.json").exists() else {}
    live = sum(job["queue"] == queue and job["job_state"] != "F" for job in jobs().values())
    if live >= limits.get(queue, live + 1):
        sys.exit("qsub: would exceed queue generic's per-user limit")
    number = 1000
    while True:
        with suppress(FileExistsError):
            (folder := HOME / "jobs" / str(number := number + 1)).mkdir()
            break
    (folder / "script").write_text(text)
    variables = {f"PBS_O_{key}": os.environ.get(key, "") for key in ("HOME", "PATH")}
    variables |= {"PBS_O_WORKDIR": str(Path.cwd())} | (dict(os.environ) if "-V" in options else {})
    job = {
        "id": f"{number}.{SERVER}",
        "Job_Name": name,
        "Job_Owner": f"{getpass.getuser()}@login",
        "job_state": "H" if "-h" in options else "Q",
        "queue": queue,
        "Account_Name": options.get("-A"),
        "Resource_List": resources,
        "Variable_List": variables,
        "Output_Path": str(Path(options.get("-o", f"{name}.o{number}")).absolute()),
    }
    save(job)
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    mom = [sys.executable, "-I", "-S", __file__, HOME, "execute", str(number)]
    subprocess.Popen(mom, env={}, start_new_session=True, **nowhere)
    print(job["id"])


def execute(number):
    folder = HOME / "jobs" / number
    job = json.loads((folder / "job.json").read_text())
    while job["job_state"] == "H" and not (folder / "release").exists():
        if (folder / "delete").exists():
            return save(job | {"job_state": "F", "comment": "Not Running: and terminated"})
        time.sleep(0.05)
    nodes, *chunk = job["Resource_List"]["select"].split(":")
    (folder / "nodes").write_text("".join(f"x{node}\n" for node in range(int(nodes))))
    gpus = int(dict(part.split("=") for part in chunk).get("ngpus", 0))
    env = job["Variable_List"] | {
        "HOME": str(HOME),
        "PATH": f"{HOME}/bin:/usr/bin:/bin",
        "PBS_JOBID": job["id"],
        "PBS_NODEFILE": str(folder / "nodes"),
    }
    env |= {"CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{n}" for n in range(gpus))} if gpus else {}
    hours, minutes, seconds = map(int, job["Resource_List"].get("walltime", "1:0:0").split(":"))
    limit = time.monotonic() + hours * 3600 + minutes * 60 + seconds
    with (folder / "output").open("w") as output:
        shell = subprocess.Popen(
            ["/bin/bash", folder / "script"],
            env=env,
            cwd=HOME,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    save(job | {"job_state": "R"})
    ordered = None
    while shell.poll() is None:
        if ordered is None and (time.monotonic() > limit or (folder / "delete").exists()):
            ordered = time.monotonic()
            os.killpg(shell.pid, signal.SIGTERM)
        if ordered and time.monotonic() > ordered + KILL_DELAY_S:
            os.killpg(shell.pid, signal.SIGKILL)
        time.sleep(0.05)
    status = shell.returncode if shell.returncode >= 0 else 256 - shell.returncode
    with suppress(OSError):
        Path(job["Output_Path"]).write_text((folder / "output").read_text())
    save(job | {"job_state": "F", "Exit_status": -29 if ordered and ordered > limit else status})


def qstat(*arguments):
    options, names = getopt.getopt(arguments, "xfF:")
    options, known, status = dict(options), jobs(), 0
    if "-f" not in options or options.get("-F") != "json":
        sys.exit("qstat: this stand-in knows only -f -F json")
    ids = [name for name in names if name[0].isdecimal()]
    shown = {
        job_id: job
        for job_id, job in known.items()
        if (not names or job_id in ids or job["queue"] in names)
        and (job["job_state"] != "F" or "-x" in options)
    }
    for job_id in set(ids) - shown.keys():
        finished = f"{job_id} Job has finished, use -x or -H to obtain historical job information"
        print(
            "qstat:", finished if job_id in known else f"Unknown Job Id {job_id}", file=sys.stderr
        )
        status = 35 if job_id in known else 153
    head = {"timestamp": int(time.time()), "pbs_version": "23.06.06", "pbs_server": SERVER}
    print(json.dumps(head | ({"Jobs": shown} if shown else {}), indent=4))
    return status


def mark(job_id, name):
    if jobs().get(job_id, {"job_state": "F"})["job_state"] == "F":
        sys.exit(f"qdel: Job has finished {job_id}")
    (HOME / "jobs" / job_id.partition(".")[0] / name).touch()


def mpiexec(*arguments):
    words, options = list(arguments), {}
    while words[0].startswith("-"):
        options[words[0].lstrip("-")] = words[1]
        del words[:2]
    hosts = set(Path(os.environ["PBS_NODEFILE"]).read_text().split())
    if int(options["n"]) > len(hosts) * int(options["ppn"]):
        sys.exit("mpiexec: cannot place all ranks on the node list")
    names = options["hosts"].split(",") if "hosts" in options else sorted(hosts)
    running = {
        subprocess.Popen(
            words,
            env=os.environ
            | {"PALS_RANKID": str(n), "PMI_RANK": str(n), "MESHWRIGHT_NODE": names[n % len(names)]},
        )
        for n in range(int(options["n"]))
    }
    signal.signal(signal.SIGTERM, lambda *_: [rank.terminate() for rank in running])
    status = 0
    while running:
        time.sleep(0.02)
        for rank in [rank for rank in running if rank.poll() is not None]:
            running.remove(rank)
            if rank.returncode and not status:
                status = abs(rank.returncode)
                os.kill(os.getpid(), signal.SIGTERM)
    return status


def main(name, *arguments):
    work = {
        "qdel": lambda job_id: mark(job_id, "delete"),
        "qrls": lambda job_id: mark(job_id, "release"),
    }.get(name) or globals()[name]
    with (HOME / "calls").open("a") as calls:
        calls.write(json.dumps([name, *arguments]) + "\n")
    for path in sorted((HOME / "faults" / name).glob("*"))[:1]:
        fault = json.loads(path.read_text())
        path.unlink()
        if fault["anyway"]:
            with redirect_stdout(None):
                work(*arguments)
        print(fault["stdout"], end="")
        print(fault["stderr"], end="", file=sys.stderr)
        return fault["status"]
    return work(*arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[2:]))

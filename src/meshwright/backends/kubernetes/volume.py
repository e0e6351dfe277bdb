"""What a job has on the volume, and copying it there and back.

Pods mount each piece at the path that it has on the user's machine, so no stored path is
rewritten. Unless that machine mounts the volume too, its run directory is a mirror.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import meshwright
from meshwright.backends.bad_nodes import lists_root
from meshwright.backends.interface import Refused
from meshwright.backends.kubernetes.access import AccessPod, Notice
from meshwright.backends.kubernetes.kubectl import Kubectl, Manifest
from meshwright.backends.kubernetes.manifests import (
    ACCESS_ROOT,
    BAD_NODES,
    IMPORT_FOLDER,
    Mount,
    settings_of,
)
from meshwright.base.errors import InputError
from meshwright.base.files import load_document, write_document
from meshwright.base.launch import Kubernetes, Launch
from meshwright.base.rundir import RunDir, SubmissionDir
from meshwright.base.units import format_bytes
from meshwright.transport.files import pull, push
from meshwright.transport.responder import listing
from meshwright.transport.session import FarSession

_FORMAT = "kubernetes-job/1"
_PACKAGE = Path(meshwright.__file__).parent


@dataclass(frozen=True)
class JobAddress:
    """Where a submission went. It is stored before anything is sent."""

    name: str
    kubectl: Kubectl
    run_path: str
    run_folder: str
    """The run directory's place in the volume, or "" if this machine sees the volume itself."""
    access: Manifest
    python: str
    is_gone: bool = False
    """The cluster has forgotten the job and the mirror is complete, so neither is asked again."""

    @property
    def access_path(self) -> str:
        """Where the access pod sees the run directory."""
        return f"{ACCESS_ROOT}/{self.run_folder}"

    def access_pod(self, wait_s: float = 60, notice: Notice = lambda _: None) -> AccessPod:
        return AccessPod(self.kubectl, self.access, self.python, wait_s, notice)


def save_address(address: JobAddress, place: SubmissionDir) -> None:
    write_document(place.address, _FORMAT, asdict(address))


def load_address(place: SubmissionDir) -> JobAddress | None:
    return load_document(place.address, _FORMAT, JobAddress) if place.address.exists() else None


def run_folder(launch: Launch, place: SubmissionDir, job_name: str) -> str:
    """Return the run directory's place in the volume. A resume keeps that of the first job."""
    settings, _ = settings_of(launch)
    run = place.run
    if settings.mounted_here:
        if not run.path.is_relative_to(settings.mount):
            raise InputError(
                f"the run directory would be {run.path}, outside the volume at {settings.mount}",
                remedy="Use --out, or remove cluster.kubernetes.mounted_here.",
            )
        return ""
    for number in range(place.number - 1, 0, -1):
        if (earlier := load_address(run.submission(number))) and earlier.run_folder:
            original = Path(earlier.run_path)
            if original.exists() and not original.samefile(run.path):
                raise InputError(
                    f"this is a copy of {original}, whose checkpoints are on the volume",
                    remedy="Resume the original, or start a new run from one of its checkpoints.",
                )
            return earlier.run_folder
    return f"meshwright/runs/{job_name}"


@dataclass(frozen=True)
class Upload:
    """A folder or file of this machine that is copied once, to a place named after its state."""

    path: Path
    files: dict[str, Path]
    folder: str

    def mount(self, path: str = "") -> Mount:
        inside = self.folder if self.path.is_dir() else f"{self.folder}/{self.path.name}"
        return Mount(inside, path or str(self.path))


def uploads(launch: Launch) -> list[Upload]:
    """Return meshwright's own source, and then the assets that are not on the volume yet."""
    settings, _ = settings_of(launch)
    paths = [Path(path) for path in settings.assets]
    if settings.mounted_here:
        paths = [path for path in paths if not path.is_relative_to(settings.mount)]
    return [_own_source(), *(_upload(path, "assets") for path in paths)]


@cache
def _own_source() -> Upload:
    return _upload(_PACKAGE, "packages")


def _upload(path: Path, kind: str) -> Upload:
    files = dict(_files_under(path)) if path.is_dir() else {path.name: path.resolve()}
    digest = hashlib.sha256(os.fsencode(path))
    for name, file in sorted(files.items()):
        with suppress(FileNotFoundError):
            info = file.stat()
            digest.update(os.fsencode(f"{name}\0{info.st_size}\0{info.st_mtime_ns}\0"))
    return Upload(path, files, f"meshwright/{kind}/{digest.hexdigest()[:20]}")


def _files_under(folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield each file by its relative name. Links are followed, since their targets stay here."""
    for top, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for file in (Path(top, name) for name in names):
            if file.is_file():
                yield str(file.relative_to(folder)), file.resolve() if file.is_symlink() else file


def mounts(launch: Launch, run: RunDir, folder: str, copies: Sequence[Upload]) -> list[Mount]:
    """Return the parts of the volume that pods see at this machine's paths."""
    settings, _ = settings_of(launch)
    found = [copies[0].mount(f"{IMPORT_FOLDER}/meshwright"), *(each.mount() for each in copies)]
    if folder:
        found.append(Mount(folder, str(run.path)))
        # Settings may name files of the checkout by their full paths.
        if settings.checkout and not Path(settings.checkout).is_relative_to(run.path):
            found.append(Mount(f"{folder}/{run.code.name}", settings.checkout))
    unique = {mount.path: mount for mount in found}
    if settings.mount in unique:
        raise InputError(
            f"{settings.mount} is a folder of this job, so the volume cannot be mounted there",
            remedy="Change cluster.kubernetes.mount.",
        )
    return list(unique.values())


def send_files(
    far: FarSession,
    address: JobAddress,
    place: SubmissionDir,
    copies: Sequence[Upload],
    settings: Kubernetes,
    notice: Notice,
) -> None:
    """Put all that a submission needs on the volume."""
    for copy in copies:
        complete = f"{ACCESS_ROOT}/{copy.folder}.complete"
        if far.run(["sh", "-c", 'test -e "$0"', complete]).status:
            if copy is not copies[0]:
                size = format_bytes(sum(file.stat().st_size for file in copy.files.values()))
                notice(f"copying {copy.path} ({size}) to the volume")
            push(far, copy.path, f"{ACCESS_ROOT}/{copy.folder}", [], instead=copy.files)
            far.run(["sh", "-c", ': >"$0"', complete])
    run = place.run
    if address.run_folder:
        wanted = _relative(run, *_inputs(run), place.path)
        names = [name for name, _ in listing(os.fsencode(run.path), wanted)]
        push(far, run.path, address.access_path, names)
        # A container's runtime makes missing mount points as root, which NFS may not allow.
        points = [
            f"{address.access_path}/{run.code.name}/{path.relative_to(settings.checkout)}"
            for path in (run.path, *(copy.path for copy in copies))
            if settings.checkout and path.is_relative_to(settings.checkout) and path.is_dir()
        ]
        if points:
            far.run(["mkdir", "-p", *points])
        return
    in_volume = run.script.relative_to(settings.mount)
    if far.run(["sh", "-c", 'test -e "$0"', f"{ACCESS_ROOT}/{in_volume}"]).status:
        raise Refused(
            f"pods do not find {in_volume} on the volume, though this machine wrote it",
            remedy="With mounted_here, cluster.kubernetes.mount must be where this machine mounts "
            "the root of the claim's volume.",
        )


def exchange(far: FarSession, address: JobAddress, place: SubmissionDir, *, ended: bool) -> None:
    """Send a cancel request, if there is one, and bring the mirror up to date.

    A run with an outcome is never asked about again, so that is copied only after all else.
    """
    run, folder = place.run, address.access_path
    if place.cancel.exists():
        push(far, run.path, folder, _relative(run, place.cancel))
    outcomes = _relative(run, place.outcome, place.spare_outcome)
    if ended:
        left = _relative(run, *_inputs(run), run.checkpoints, place.path.parent)
        pull(far, folder, run.path, skip=left)
    wanted = _relative(run, run.attempt(1).path.parent, place.claim, place.notified, place.pods)
    pull(far, folder, run.path, only=[*wanted, "job*.log", "evolve"])
    if ended:
        if (found_bad := place.pods / BAD_NODES).exists():
            with suppress(OSError):
                shutil.copytree(found_bad, lists_root(), dirs_exist_ok=True)
        pull(far, folder, run.path, only=outcomes)


def _inputs(run: RunDir) -> list[Path]:
    """Return the entries of a run directory that the submitter writes."""
    return [run.recipe, run.plan, run.launch, run.script, run.files, run.code, run.code_manifest]


def _relative(run: RunDir, *paths: Path) -> list[str]:
    return [str(path.relative_to(run.path)) for path in paths]

"""A calibration profile."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from meshwright.base.files import read_document, write_document

FORMAT = "profile/1"


@dataclass(frozen=True)
class Profile:
    devices: dict[str, dict[str, float]] = field(default_factory=dict)

    def covers(self, device: str) -> bool:
        """Whether estimates for this device are calibrated."""
        return device in self.devices


def load_profile(path: Path) -> Profile:
    return Profile(**read_document(path, FORMAT))


def save_profile(profile: Profile, path: Path) -> None:
    write_document(path, FORMAT, asdict(profile))


def fingerprint(profile: Profile | None) -> str:
    """Return a key that changes with the profile, the shipped constants and the formulas."""
    digest = hashlib.sha256(json.dumps(profile and asdict(profile), sort_keys=True).encode())
    for path in sorted(Path(__file__).parent.glob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]

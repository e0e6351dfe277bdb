"""A profile: what a user's own measurements change in the cost model's constants."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from sys import float_info

from meshwright.base.errors import InputError, unknown
from meshwright.base.files import load_document, write_document
from meshwright.spec.cluster import Device
from meshwright.spec.cost_constants import PRIORS
from meshwright.spec.device_description import check_device
from meshwright.spec.devices import DEVICES
from meshwright.spec.rl_constants import RL_CONSTANTS

FORMAT = "profile/1"
LARGEST_FACTOR = 1e4
_REMEDY = "Make it again with `mw calibrate`."


@dataclass(frozen=True)
class Profile:
    """Corrections to the cost model, fitted to a user's runs by `calibrate_from`."""

    factors: dict[str, dict[str, float]] = field(default_factory=dict)
    """By scope (`accelerators`, `device:h100`, `framework:megatron`), then by constant."""
    errors: dict[str, float] = field(default_factory=dict)
    """Median relative error on runs left out of the fit, by kind of call and for `memory`."""
    runs: int = 0
    devices: dict[str, Device] = field(default_factory=dict)
    """The measured devices that the catalogue lacks. With this profile, their names find them."""

    def covers(self, device: str) -> bool:
        """Whether estimates for this device are calibrated."""
        return f"device:{device}" in self.factors

    def carrying(self, devices: Iterable[Device]) -> "Profile":
        """Return the profile with those of `devices` that the catalogue lacks."""
        own = {device.name: device for device in devices if device.name not in DEVICES}
        return replace(self, devices=self.devices | own)


def load_profile(path: Path) -> Profile:
    profile = load_document(path, FORMAT, Profile, needs=["factors"], remedy=_REMEDY)

    def check(name: str, value: float, least: float, most: float) -> None:
        if not least <= value <= most:
            message = f"{name} is {value!r}, not a number from {least:g} to {most:g}"
            raise InputError(message, file=path, remedy=_REMEDY)

    for scope, factors in profile.factors.items():
        known = RL_CONSTANTS.keys() if scope.partition(":")[0] == "rl" else PRIORS.keys()
        for name, factor in factors.items():
            if name not in known:
                raise unknown("constant", name, known, file=path)
            check(name, factor, 1 / LARGEST_FACTOR, LARGEST_FACTOR)
    for name, error in profile.errors.items():
        check(name, error, 0, float_info.max)
    for device in profile.devices.values():
        try:
            check_device(device)
        except InputError as error:
            raise InputError(error.message, file=path, remedy=_REMEDY) from None
    return profile


def save_profile(profile: Profile, path: Path) -> None:
    write_document(path, FORMAT, asdict(profile))

"""The settings of the evolve engine. docs/evolve.md explains them."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, FiniteFloat

from meshwright.base.errors import nearest
from meshwright.engines.builtin.digests import json_digest
from meshwright.engines.builtin.rl import RLSettings
from meshwright.engines.builtin.rollout import RolloutSettings
from meshwright.engines.builtin.settings import (
    CommonSettings,
    NotNegative,
    Positive,
    Share,
    Steps,
    parse_settings,
)
from meshwright.engines.interface import SettingError, Settings
from meshwright.recipe.fields import Count, Duration, Many, RecipeSection, Size, Variable

Few = Annotated[Steps, Field(ge=1, le=1024)]
MODELS = ("advisor", "implementer")
_FROM_OPENEVOLVE = {"name": "model", "api_base": "url"}


def _url(text: str) -> str:
    parts = urlsplit(text)
    if text and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
        raise ValueError("expected a URL such as http://localhost:8000/v1")
    return text


class EndpointSettings(RecipeSection):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    url: Annotated[str, AfterValidator(_url)] = ""
    model: str = ""
    key_from: Variable | None = None
    max_tokens: Count = 16384
    token_budget: Annotated[int, Field(ge=1)] | None = None
    temperature: NotNegative | None = None
    timeout: Duration = 600
    retries: Annotated[int, Field(ge=0, le=100)] = 5
    concurrency: Few = 16
    options: dict[str, Any] = Field(default_factory=dict)
    weight: Annotated[FiniteFloat, Field(ge=0)] = 1.0


Endpoints = EndpointSettings | tuple[EndpointSettings, ...]


class Evaluation(RecipeSection):
    timeout: Duration | None = None
    memory: Size | None = None
    network: bool = False
    env: Many[Variable] = ()
    readable: Many[str] = ()
    # Of kernels:
    dtype: Literal["fp32", "fp16", "bf16"] | None = None
    tolerance: Positive | None = None
    trials: Annotated[int, Field(ge=3, le=10_000)] = 5
    timings: Annotated[int, Field(ge=3, le=10_000)] = 100
    timing_budget: Duration = 3
    vary_inputs: bool = True


KERNEL_KEYS = ("dtype", "tolerance", "trials", "timings", "timing_budget", "vary_inputs")


class SearchSettings(RecipeSection):
    """The settings of the search algorithm, which do not depend on where the models run."""

    steps: Count = 100
    seed: int = 0
    islands: Few = 4
    groups: Few = 2
    target: float | None = None
    shaping: Literal["normalized", "improvement"] = "normalized"
    reward_power: Positive = 1.0

    idea_cap: Few = 5
    prune_ideas: bool = True
    summarize_every: Steps = 20

    momentum: Share = 0.85
    stuck_below: NotNegative = 0.001
    patience: Steps = 15
    crossover: bool = True
    backtrack: bool = True
    backtrack_every: Steps = 0
    backtrack_len: Count = 5
    backtrack_power: Annotated[float, Field(ge=0, le=50)] = 1.5

    compile_attempts: Few = 3
    evaluation_attempts: Few = 2


class EvolveSettings(SearchSettings, RLSettings):
    task: str = ""
    sizes: dict[str, Any] = Field(default_factory=dict)
    pool: str = ""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    advisor: Endpoints | Literal["local"] = "local"
    implementer: Endpoints | Literal["local", "advisor"] = "advisor"
    train: bool | None = None
    advantage: Literal["grpo", "dr_grpo", "pkpo", "mix", "entropic"] = "pkpo"  # type: ignore[assignment]
    k_end: Few | None = None
    k_steps: Count = 200

    @property
    def trains(self) -> bool:
        return self.advisor == "local" if self.train is None else self.train

    @property
    def has_local_model(self) -> bool:
        return "local" in (self.advisor, self.implementer)

    def endpoints(self, part: str) -> dict[str, EndpointSettings]:
        """Return the advisor's or the implementer's endpoints, by their names in the record."""
        given = getattr(self, part)
        if isinstance(given, EndpointSettings):
            return {part: given}
        named: dict[str, EndpointSettings] = {}
        for endpoint in () if isinstance(given, str) else given:
            # A name outlasts a resume with another order or other weights.
            name = f"{part}-{json_digest([endpoint.url, endpoint.model])[:8]}"
            while name in named:
                name += "+"
            named[name] = endpoint
        return named


POLICY_KEYS = (
    *CommonSettings.model_fields,
    *RolloutSettings.model_fields,
    *("temperature", "top_k", "top_p", "advantage", "k", "k_end", "k_steps", "estimator"),
    *("mix", "mix_steps", "clip_low", "clip_high", "importance_cap", "average"),
)
"""The rl engine's settings that also apply to the advisor."""
_KEYS = [
    k for k in EvolveSettings.model_fields if k in POLICY_KEYS or k not in RLSettings.model_fields
]


def read_settings(settings: Settings) -> EvolveSettings:
    """Check the `settings` of an `evolve` role. A `SettingError` names the bad key's path."""
    for name in settings:
        if name not in _KEYS:
            remedy = nearest(name, _KEYS)
            raise SettingError(("settings", name), f"unknown setting {name!r}", remedy=remedy)
    if isinstance(settings.get("evaluation"), dict):
        _check_section(settings["evaluation"], ("settings", "evaluation"), Evaluation)
    for key, words in (("advisor", ("local",)), ("implementer", ("local", "advisor"))):
        value = settings.get(key)
        if isinstance(value, dict | list):
            _check_endpoints(value, key)
        elif value is not None and value not in words:
            raise SettingError(
                ("settings", key),
                f"{key} is {value!r}: expected {', '.join(words)}, an endpoint or a list of them",
                remedy="An endpoint is {url: URL, model: NAME}; a local model is named in `model`.",
            )
    return parse_settings(EvolveSettings, settings)


def _check_endpoints(given: Settings | list[Any], key: str) -> None:
    endpoints = given if isinstance(given, list) else [given]
    for index, endpoint in enumerate(endpoints):
        place = ("settings", key, str(index)) if isinstance(given, list) else ("settings", key)
        _check_endpoint(endpoint, place)
    if not any(EndpointSettings.model_validate(each).weight for each in endpoints):
        raise SettingError(("settings", key), f"the {key} has no endpoint with a weight above 0")


def _check_endpoint(endpoint: object, place: tuple[str, ...]) -> None:
    if not isinstance(endpoint, dict):
        raise SettingError(place, "expected an endpoint, as in {url: URL, model: NAME, weight: 2}")
    # This comes first, since other messages would quote the secret.
    if "key" in endpoint or "api_key" in endpoint or "@" in str(endpoint.get("url", "")):
        raise SettingError(
            place,
            "a key or a password cannot stand in the settings, which are stored",
            remedy="Name the variable that holds it, as in `key_from: GEMINI_API_KEY`.",
        )
    for theirs, ours in _FROM_OPENEVOLVE.items():
        if theirs in endpoint:
            remedy = f"Write {ours!r}."
            raise SettingError((*place, theirs), f"unknown setting {theirs!r}", remedy=remedy)
    _check_section(endpoint, place, EndpointSettings)
    if not endpoint.get("model"):
        raise SettingError(place, f"the {place[1]}'s endpoint needs the name of a `model`")


def _check_section(section: Settings, place: tuple[str, ...], kind: type[RecipeSection]) -> None:
    try:
        parse_settings(kind, section)
    except SettingError as error:
        raise SettingError((*place, *error.key[1:]), error.message, remedy=error.remedy) from None

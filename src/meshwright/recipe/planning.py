"""The sections that describe the work to the planner. Their keys are declared in `spec`."""

from collections.abc import Callable, Iterable
from dataclasses import MISSING
from typing import TYPE_CHECKING, Annotated, Any, get_origin

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, create_model

from meshwright.recipe.fields import Duration, Keyed, Many, Name, RecipeSection
from meshwright.recipe.tree import typed
from meshwright.spec.declaration import Option, options_of
from meshwright.spec.job import Batch, Pin, WrittenCall
from meshwright.spec.layout import LAYOUT_KEYS
from meshwright.spec.options import JobOptions


def _model(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("expected a catalogue name, a Hub id, a folder or a shape")
    return str(value) if isinstance(value, str) else typed(value)


ModelValue = Annotated[
    Any,
    BeforeValidator(_model),
    WithJsonSchema({"type": ["string", "object"], "$comment": "model"}),
]


def _field(option: Option, kind: Any = None) -> tuple[Any, Any]:
    bounds: dict[str, Any] = {}
    if option.value_type in (int, float):
        bounds = {"lt": option.below} if option.below else {"le": option.most}
        bounds["ge"] = option.least
    if get_origin(option.type) is tuple:
        kind, bounds = Many[Annotated[option.value_type, Field(**bounds)]], {}  # type: ignore[name-defined]
    default = ... if option.default is MISSING else option.default
    return kind or option.type, Field(default, description=option.help, **bounds)


def _section(title: str, options: Iterable[Option], **kinds: Any) -> Any:
    """Return a section with a key for each option. `kinds` gives some keys a stricter type."""
    keys: dict[str, Any] = {each.name: _field(each, kinds.get(each.name)) for each in options}
    return create_model(title, __base__=RecipeSection, __module__=__name__, **keys)


def _read_as(result: Callable[..., Any], section: Any) -> Any:
    return Annotated[section, AfterValidator(lambda keys: result(**dict(keys)))]


# Each of these is validated as a section, and then converted to its dataclass from `spec`.
if TYPE_CHECKING:
    BatchValue = Batch
    CallValue = WrittenCall
    LayoutValue = Pin
    PinValue = Pin
    _JobOptionKeys = RecipeSection
else:
    _LAYOUT = [each for each in options_of(Pin) if each.name in LAYOUT_KEYS]
    BatchValue = _read_as(Batch, _section("BatchSection", options_of(Batch)))
    CallValue = _read_as(WrittenCall, _section("CallSection", options_of(WrittenCall), name=Name))
    LayoutValue = _read_as(Pin, _section("LayoutSection", _LAYOUT))
    PinValue = _read_as(Pin, _section("PinSection", options_of(Pin)))
    _JobOptionKeys = _section("JobOptionKeys", options_of(JobOptions))


class PlanSection(_JobOptionKeys):
    pins: Keyed[PinValue] = Field(default_factory=dict)
    """Parts of the placement to fix, by call name. The name `*` applies to every call."""
    lengths_from: str | None = None
    """An RL log or a list of responses' lengths, for the means and quantiles of `batch`."""
    time_limit: Duration | None = None
    """The longest time that the planner may search."""
    check_memory: bool = True
    """Set it to false to start a job that is predicted not to fit."""

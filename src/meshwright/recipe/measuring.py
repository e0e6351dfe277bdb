"""The sections that say how a run is measured: `gate`, `track` and `log`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from meshwright.base.units import parse_share
from meshwright.recipe.fields import Count, Many, Pattern, RecipeSection, Word

Share = Annotated[
    float,
    BeforeValidator(lambda value: parse_share(str(value))),
    WithJsonSchema({"type": ["string", "number"], "title": "share"}),
]
"""Written as `5%` or `0.05`."""


class GateSection(RecipeSection):
    baseline: str
    """The run, log or saved baseline to compare with."""
    step_time: Share = 0.05
    """How much slower than the baseline a step may be, after allowing for noise."""
    memory: Share = 0.10
    """How much more memory than the baseline the run may use."""
    loss: Share | None = None
    """How far the loss may be from the baseline's. By default it is not compared."""
    evaluation: Share | None = None
    """How much worse the last held-out loss or reward may be. By default it is not compared."""
    min_steps: Count | None = None
    """The fewest steps that must be logged. By default half of the baseline's, from 5 to 50."""
    warmup: Annotated[int, Field(ge=0)] | None = None
    """How many logged steps to skip at the start. By default it is found from the step times."""
    last_step: Count | None = None
    """The step that the job must reach. By default the final step that its log announces."""


class TrackSection(RecipeSection):
    to: Annotated[Many[Literal["tensorboard", "wandb"]], Field(min_length=1)]
    """The trackers to send metrics to, while the job runs."""
    folder: str = ""
    """The folder for TensorBoard's files, with a subfolder per run. By default RUN/tensorboard."""
    project: Word = ""
    """The Weights & Biases project. By default WANDB_PROJECT, or else the recipe's name."""
    entity: Word = ""
    """The Weights & Biases team."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"to": value} if isinstance(value, str | list) else value


class LogSection(RecipeSection):
    dialect: str | None = None
    """The log's format, named after the engine that writes it. By default it is detected."""
    pattern: Pattern | None = None
    """A regular expression for a step's line, with groups such as `step`, `step_ms` and `loss`."""
    stop_on_nan: bool = True
    """Stop and fail a job whose loss stays NaN or infinite."""

"""The settings of evaluation on held-out data, which the train and rl engines share."""

from meshwright.engines.builtin.data_checks import check_data
from meshwright.engines.builtin.data_rows import Kind
from meshwright.engines.builtin.data_sources import Data
from meshwright.engines.builtin.settings import CommonSettings
from meshwright.engines.interface import Role, SettingError
from meshwright.recipe.fields import Count

_USUAL_EVALUATIONS = 10


class EvalSettings(CommonSettings):
    eval_data: Data = None
    eval_steps: Count | None = None
    """By default a tenth of `steps`."""
    eval_rows: Count | None = None
    """Use only the first so many."""
    keep_best: bool | None = None
    """By default, whenever the trained model is saved."""

    def evaluates_after(self, step: int) -> bool:
        """Return whether an evaluation follows this step. Step 0 is the start."""
        interval = self.eval_steps or -(-self.steps // _USUAL_EVALUATIONS)
        return step % interval == 0 or step == self.steps


def check_eval_data(role: Role, settings: EvalSettings, kind: Kind) -> list[str] | None:
    """Check the held-out data, and return its columns if there is any and they are known."""
    if settings.eval_data:
        return check_data(role, "eval_data", settings.eval_data, kind)
    for key in sorted(settings.model_fields_set - {"eval_data"}):
        if key.startswith("eval_") or key == "keep_best":
            raise SettingError(("settings", key), f"{key} has no effect without `eval_data`")
    return None

"""Studies: what to run. The names in `__all__` are the public interface."""

from cbmcore.base.ranges import Choice, LogUniform, Uniform
from sweeps.engine.api import Study
from sweeps.engine.planning.study import Arm, ByPreset

__all__ = ["Arm", "ByPreset", "Choice", "LogUniform", "Study", "Uniform"]

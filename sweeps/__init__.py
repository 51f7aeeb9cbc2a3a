"""Studies: what to run. The names in `__all__` are the public interface."""

from cbmcore.config.ranges import Choice, LogUniform, Uniform
from sweeps.api import Study
from sweeps.engine.planning.study import Arm, ByPreset

__all__ = ["Arm", "ByPreset", "Choice", "LogUniform", "Study", "Uniform"]

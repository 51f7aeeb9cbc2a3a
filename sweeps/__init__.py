"""Studies: what to run. The names in `__all__` are the public interface."""

from cbmcore.ranges import Choice, LogUniform, Uniform
from sweeps.engine.study import Arm, ByPreset, Study

__all__ = ["Arm", "ByPreset", "Choice", "LogUniform", "Study", "Uniform"]

"""A worker imports this as it starts, so that it has torch by the time that the driver has Tune."""

from sweeps.engine.ray.entry import imported_trial

imported_trial()

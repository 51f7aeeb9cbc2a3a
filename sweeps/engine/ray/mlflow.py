"""Tune's MLflow logger, for metrics whose names MLflow refuses."""

import re
from typing import Any

from ray.air.integrations.mlflow import MLflowLoggerCallback


class MlflowLogger(MLflowLoggerCallback):
    """Logs `val_accuracy@8` as `val_accuracy_at_8`, and any other character that MLflow refuses as `_`."""

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        renamed = {re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")): value for name, value in result.items()}
        super().log_trial_result(iteration, trial, renamed)

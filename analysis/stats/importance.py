"""How much each searched key mattered."""

import pandas as pd

MIN_TRIALS = 6


def importance(params: pd.DataFrame, objective: pd.Series) -> pd.Series | None:
    """Each column's share of the variance that a random forest explains. None with too few trials to say.

    A value is missing where the trial didn't vary that key.
    """
    from sklearn.ensemble import RandomForestRegressor

    if len(params) < MIN_TRIALS or objective.nunique() < 2:
        return None
    blocks = {
        key: column.to_frame() if pd.api.types.is_float_dtype(column) else pd.get_dummies(column.map(str))
        for key, column in params.items()
    }
    encoded = pd.concat(blocks, axis=1)
    forest = RandomForestRegressor(64, random_state=0).fit(encoded.to_numpy(float), objective)
    return pd.Series(forest.feature_importances_, encoded.columns.get_level_values(0)).groupby(level=0).sum()

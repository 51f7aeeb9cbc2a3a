"""How far apart a run's checkpoints are."""

LEAST_SECONDS = 60
MOST_SHARE_OF_TIME = 0.02
MOST_BYTES_AN_HOUR = 2e9


def checkpoint_interval(size: int, seconds_to_write: float = 0) -> float:
    """The seconds of training before a checkpoint of this many bytes. They are also the most that a lost node costs."""
    return max(LEAST_SECONDS, seconds_to_write / MOST_SHARE_OF_TIME, 3600 * size / MOST_BYTES_AN_HOUR)

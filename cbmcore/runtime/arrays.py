"""The name that signatures use for a NumPy array. Docstrings give its shape."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

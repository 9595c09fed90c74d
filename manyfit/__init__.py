"""manyfit: fit one Keras, PyTorch or scikit-learn model many times, in seconds, on any mix of GPUs and CPUs.

`import manyfit` and `import pipeline` give the very same functions and classes.
"""

from typing import TYPE_CHECKING

from pipeline import __all__ as __all__
from pipeline import __version__ as __version__

if TYPE_CHECKING:
    from pipeline import *  # noqa: F403
else:
    from pipeline import __dir__, __getattr__  # noqa: F401

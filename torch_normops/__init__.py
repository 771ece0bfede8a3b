"""Fast, accurate GroupNorm, softmax, L2 normalization, extrema and truncated normal for PyTorch.

Importing the package registers the operators as ``torch.ops.normops.*``.
"""

from torch_normops import functional, nn, random
from torch_normops._fallback import strict

__version__ = "0.1.0"
__all__ = ["functional", "nn", "random", "strict"]

"""PyTorch modules."""

from keysift.backends.torch import compiling  # noqa: F401 (registers the operators that exported programs call)
from keysift.nn.embedding import IdEmbedding
from keysift.nn.lookup import IdLookup
from keysift.nn.topk import SegmentTopK

__all__ = ["IdEmbedding", "IdLookup", "SegmentTopK"]

IdEmbedding.__module__ = IdLookup.__module__ = SegmentTopK.__module__ = __name__  # Pickles keep these names.

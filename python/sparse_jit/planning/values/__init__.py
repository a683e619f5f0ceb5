"""The value graph: dense, sparse and lazy values, and the operations that only map or move them."""

from .broadcasts import Broadcast, broadcast
from .kinds import Constant, Dense, Lazy, Sparse, View, zeros
from .value import Factors, Support, Value

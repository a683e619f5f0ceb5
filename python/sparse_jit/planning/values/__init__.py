"""The value graph: dense, sparse and lazy values, and the operations that only map or move them."""

from .broadcasts import Broadcast, broadcast
from .kinds import Constant, Dense, Lazy, Sparse, View, like, zeros
from .value import Factor, Factors, Support, Value, union_of

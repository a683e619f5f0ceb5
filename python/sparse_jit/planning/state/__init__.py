"""One planning run: its scope, source line and remarks, and the signature of the call."""

from .context import Scope, deepest, inspecting, planner
from .indices import Array, Shape

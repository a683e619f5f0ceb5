"""One planning run: its scope, source line and remarks, and the signature of the call."""

from .context import Scope, branch, deepest, inspecting, loop_body, planner
from .indices import Array, Shape

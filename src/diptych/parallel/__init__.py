"""Process groups, collectives and connectors. One device is the layout whose groups have size one."""

from diptych.parallel.group import Group
from diptych.parallel.layout import Degrees, Layout

__all__ = ["Degrees", "Group", "Layout"]

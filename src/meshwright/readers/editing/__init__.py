"""Changing settings where they are defined, in a copy that is verified by reading it back."""

from meshwright.readers.editing.changes import REMOVED, Change, Edit
from meshwright.readers.editing.search import EditedCopy, edit

__all__ = ["REMOVED", "Change", "Edit", "EditedCopy", "edit"]

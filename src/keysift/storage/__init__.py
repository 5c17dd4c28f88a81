"""Containers in files and pickles. docs/files.md gives the format."""

from keysift.storage.files import load, save

__all__ = ["load", "save"]

"""Generators for the files that have a source elsewhere. Not part of the wheel."""

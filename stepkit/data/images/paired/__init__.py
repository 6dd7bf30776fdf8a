"""Folders whose images belong together by name, such as photos and their masks."""

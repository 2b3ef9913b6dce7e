"""A file for each model family. It is found by being here, and holds one name: `FAMILY`."""

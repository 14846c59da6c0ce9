"""Files, errors, progress and provenance, which every other package uses."""

"""From a checkpoint to an architecture description and named weights."""

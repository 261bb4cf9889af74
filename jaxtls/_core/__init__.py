"""Array conversion, labels, validation, statuses and distributions."""

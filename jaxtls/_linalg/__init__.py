"""Linear algebra on batches of small dense matrices, with the batch axis last."""

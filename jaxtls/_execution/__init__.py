"""Planning and execution of a job on a batch."""

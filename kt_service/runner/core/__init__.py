"""The loop that joins the scheduler and the worker: token ids in, token ids out."""

"""The engine core, which joins the scheduler and the worker, and the function that builds it."""

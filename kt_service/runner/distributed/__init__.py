"""The processes that share one model: their messages, their collectives, and what happens when one dies."""

"""The user's loggers: what one can be told, and the telling."""

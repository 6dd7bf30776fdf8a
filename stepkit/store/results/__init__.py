"""What the finished epochs measured: the history, its captions and the best epoch."""

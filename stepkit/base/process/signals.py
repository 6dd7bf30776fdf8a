"""The signals that pause a run."""

import signal


def pause_signals() -> list[signal.Signals]:
    """SIGHUP is among them unless it is ignored, as under `nohup`."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGUSR1, *hang_up]

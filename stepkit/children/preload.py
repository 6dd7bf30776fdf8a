"""What the server of `children` imports."""

from stepkit.base.quiet import quiet_start

with quiet_start():
    import stepkit.driver.train  # noqa: F401

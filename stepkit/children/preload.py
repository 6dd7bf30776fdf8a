"""What the fork server imports once, so that no child has to wait for TensorFlow."""

from stepkit.base.quiet import quiet_start

with quiet_start():
    import stepkit.driver.running  # noqa: F401

"""What the child processes of `bench` measure: a setting, `Model.fit`, the peak of the devices, or FLOPs."""

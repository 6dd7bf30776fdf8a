"""What the settings are held against: the devices' peak, `Model.fit`, and the FLOPs of their step."""

import dataclasses
import functools
from collections.abc import Hashable
from contextlib import closing

from stepkit.benchmarking.measuring.model_fit import time_fit
from stepkit.benchmarking.measuring.peak import Hardware, hardware_of, time_peak
from stepkit.benchmarking.measuring.timing import time_setting
from stepkit.benchmarking.measuring.work import Work, count_work
from stepkit.benchmarking.rounds import Measured
from stepkit.children.child import Child, ChildFailed
from stepkit.children.setting import Setting


class Yardsticks:
    """Each is measured once, for all the settings that share it."""

    def __init__(self) -> None:
        self.peaks: dict[Hardware, Measured] = {}
        self.fits: list[Measured] = []
        self._work: dict[Hashable, Work | str] = {}

    def peers_of(self, measured: Measured) -> list[Measured]:
        if measured.work is not time_setting:
            return []
        ready, setting, new = measured.ready, under_plan(measured.setting, "graph"), []
        if ready.is_compiled_model and all(each.setting != setting for each in self.fits):
            self.fits.append(fit := Measured(setting, functools.partial(time_fit, like=ready), measured.group))
            new.append(fit)
        if (hardware := hardware_of(ready.devices, ready.precision)) not in self.peaks:
            self.peaks[hardware] = Measured(hardware, time_peak, measured.group)
            new.append(self.peaks[hardware])
        return new

    def peak_for(self, measured: Measured) -> float | None:
        peak = self.peaks[hardware_of(measured.ready.devices, measured.ready.precision)]
        return max(peak.timings, default=None)

    def work_for(self, measured: Measured) -> Work | str:
        """Or why it is not known. Call it after the rounds, since it starts a process."""
        if (key := (measured.ready.devices, measured.ready.precision, measured.setting.batch_size)) not in self._work:
            with closing(Child(count_work, under_plan(measured.setting, "graph"))) as child:
                try:
                    self._work[key] = child.turn()
                except ChildFailed as error:
                    self._work[key] = f"the step did not run as a graph. {error}"
        return self._work[key]


def under_plan(setting: Setting, plan: str) -> Setting:
    return dataclasses.replace(setting, options={**setting.options, "plan": plan})

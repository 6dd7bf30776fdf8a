"""A real Jupyter kernel, reached through sockets in its own folder."""

import os
import re
import tempfile
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from processes import PATIENCE_SECONDS, ROOT

_END_OF_DATA = r".* Local rendezvous is aborting .*\n?"  # TensorFlow 2.20 notes the end of any dataset.


def kernel_environment(folder):
    """ipykernel leaves descriptor 2 alone if it sees that pytest runs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "TF_"))}
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    return environment | {"IPYTHONDIR": str(folder), "PYTHONPATH": paths}


@dataclass
class Cell:
    outputs: dict = field(default_factory=dict)  # Each output's states, by its display id.
    result: dict | None = None
    printed: str = ""
    error: str | None = None

    @property
    def states(self):
        (states,) = self.outputs.values()
        return [each["text/html"] for each in states]


class Kernel:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # A socket's path must be short.
        self._manager = KernelManager(transport="ipc", ip=f"{self._folder.name}/socket")
        self._manager.start_kernel(cwd=self._folder.name, env=kernel_environment(self._folder.name))
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(PATIENCE_SECONDS)

    def run(self, code, *, interrupt_at=None, may_fail=False):
        """It interrupts the kernel, as the stop button does, once the cell has printed `interrupt_at`."""
        cell = Cell()

        def note(message):
            kind, content = message["msg_type"], message["content"]
            if kind in ("display_data", "update_display_data"):
                name = content["transient"].get("display_id")
                assert (name in cell.outputs) == (kind == "update_display_data")
                cell.outputs.setdefault(name, []).append(content["data"])
            elif kind == "execute_result":
                cell.result = content["data"]
            elif kind == "error":
                cell.error = f"{content['ename']}: {content['evalue']}"
                assert may_fail, "\n".join(content["traceback"])
            elif kind == "stream":
                cell.printed += re.sub(_END_OF_DATA, "", content["text"])
                if interrupt_at is not None and interrupt_at in content["text"]:
                    self._manager.interrupt_kernel()

        self._client.execute_interactive(code, output_hook=note, timeout=PATIENCE_SECONDS, stop_on_error=False)
        return cell

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
        self._folder.cleanup()

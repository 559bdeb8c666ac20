import pytest

from nbkit.backend import choose, cuda
from nbkit.backend.cuda import probe
from tests.support.devices import standing_in


@pytest.fixture
def computer(monkeypatch):
    """Call it to give this process a driver and a stand-in GPU, for `device="auto"` to find."""
    opened = []

    def forget():
        cuda._checked.cache_clear()
        choose._warn_once.cache_clear()

    def install(driver=13000, packages=("cupy-cuda13x",), **machine):
        forget()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(probe, "driver_version", lambda: driver)
        monkeypatch.setattr(probe, "cupy_packages", lambda: list(packages))
        monkeypatch.setattr(probe, "capabilities", lambda: [machine.get("capability", 90)])
        opened.append(standing_in(**machine))
        return opened[-1].__enter__()

    yield install
    for context in reversed(opened):
        context.__exit__(None, None, None)
    forget()

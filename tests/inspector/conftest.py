import pytest

from inspector.window_driver import DETECTOR, WindowDriver
from stridescope_inspector.cli.main import main


@pytest.fixture
def command(capfd):
    def run_command(*argv):
        return main([str(argument) for argument in argv]), *capfd.readouterr()

    return run_command


@pytest.fixture
def launch(qtbot):
    """A factory of windows that are closed when the test ends."""
    drivers = []

    def open_window(*arguments, **options):
        drivers.append(WindowDriver(*arguments, **options))
        return drivers[-1]

    yield open_window
    for driver in drivers:
        driver.close()


@pytest.fixture(scope="session")
def shared_detector(qapp):
    driver = WindowDriver(DETECTOR).wait_until_idle()
    yield driver
    driver.close()


@pytest.fixture
def detector(qtbot, shared_detector):
    """The detector example, compiled and run once, for read-only tests. The view state is reset for each test."""
    driver, window = shared_detector, shared_detector.window
    assert driver.inspection.document["outcome"]["timing"], driver.inspection.error
    driver.inspection.report_error(None)
    window.toolbar.search_box.clear()
    window.tabs["Nodes"].filter_field.clear()
    driver.selection.set_compared_stage(None)
    driver.selection.select_node(None)
    driver.selection.set_stage(driver.selection.last_index)
    driver.explorer.expand_all()
    driver.explorer.fit_graph()
    for title in ("Nodes", "Details"):
        window.show_tab(title)
    return driver.wait_until_idle()

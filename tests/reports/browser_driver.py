"""A driver that runs scripts on an HTML report in headless Chromium, over the DevTools pipe."""

import json
import os
import subprocess
from itertools import count

_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40, "f": 70}
CONTROL_MODIFIER = 2
_OFFLINE_FLAGS = ("--no-first-run", "--disable-background-networking", "--disable-component-update")


class Browser:
    def __init__(self, profile_directory):
        (command_fd, self._command_fd), (self._reply_fd, reply_fd) = os.pipe(), os.pipe()
        flags = f"--headless --no-sandbox --disable-gpu --remote-debugging-pipe --user-data-dir={profile_directory}"
        # Chromium reads commands from file descriptor 3 and writes replies to 4.
        argv = ["bash", "-c", f'exec chromium "$@" 3<&{command_fd} 4>&{reply_fd}', "-", *flags.split(), *_OFFLINE_FLAGS]
        self._process = subprocess.Popen(argv, pass_fds=(command_fd, reply_fd), stderr=subprocess.DEVNULL)
        os.close(command_fd)
        os.close(reply_fd)
        self._ids, self._buffer, self._session, self.events = count(1), b"", {}, []
        target = self.send_command("Target.createTarget", url="about:blank")
        self._session = self.send_command("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.send_command(f"{domain}.enable")
        self.send_command("Emulation.setFocusEmulationEnabled", enabled=True)

    def _read_message(self):
        while b"\0" not in self._buffer:
            chunk = os.read(self._reply_fd, 1 << 20)
            assert chunk, "Chromium closed the pipe"
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)

    def send_command(self, method, **params):
        command = {"id": next(self._ids), "method": method, "params": params, **self._session}
        os.write(self._command_fd, json.dumps(command).encode() + b"\0")
        while (message := self._read_message()).get("id") != command["id"]:
            self.events.append(message)
        return message["result"]

    def get_events(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate_script(self, script):
        result = self.send_command("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def wait_until(self, script):
        """Poll `script` and return its first truthy value. The timeout is ten seconds."""
        poll = f"for (let n = 0; n < 1000; n++) {{ const value = {script}; if (value) return value; await sleep(); }}"
        return self.evaluate_script(
            f"(async (sleep) => {{ {poll} }})(() => new Promise((done) => setTimeout(done, 10)))"
        )

    def set_color_scheme(self, name):
        self.send_command("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": name}])

    def open_page(self, path, fragment="", width=1400, height=900):
        """Return the seconds from the start of loading until the table and the graph are drawn."""
        # A URL that differs only in its fragment would not reload the page.
        self.send_command("Page.navigate", url="about:blank")
        self.send_command(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False
        )
        self.events.clear()
        self.send_command("Page.navigate", url=path.as_uri() + fragment)
        return int(self.wait_until("document.body?.dataset.ready")) / 1e3

    def click_element(self, selector):
        x, y = self.evaluate_script(f"""(() => {{
            document.querySelector({selector!r}).scrollIntoView({{block: "nearest"}});
            const box = document.querySelector({selector!r}).getBoundingClientRect();
            return [box.x + Math.min(box.width / 2, 30), box.y + box.height / 2];
        }})()""")
        self.drag_mouse((x, y))

    def drag_mouse(self, *points):
        """Press the left button at the first point, move through the others, and release it at the last."""
        events = [("mousePressed", points[0]), *(("mouseMoved", point) for point in points[1:])]
        for kind, (x, y) in (*events, ("mouseReleased", points[-1])):
            self.send_command("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press_key(self, key, modifiers=0):
        fields = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key], "modifiers": modifiers}
        self.send_command("Input.dispatchKeyEvent", type="keyDown", text="\r" if key == "Enter" else "", **fields)
        self.send_command("Input.dispatchKeyEvent", type="keyUp", **fields)

    def close(self):
        os.close(self._command_fd)
        os.close(self._reply_fd)
        self._process.wait(30)

"""A headless Chromium tab, controlled over a pipe, for testing local pages."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

CHROMIUM = None if os.name == "nt" else shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
# Chromium reads from file descriptor 3 and writes to 4.
LAUNCH = "import os, sys; os.dup2(0, 3); os.dup2(1, 4); os.execv(sys.argv[1], sys.argv[1:])"

# Finds elements that overflow the window or their own box, except inside a table or a chart.
FIND_CLIPPED = """[...document.querySelectorAll("main *")].filter((element) => {
  if (element.parentElement.closest(".scroll, svg")) return false;
  const box = element.getBoundingClientRect();
  const overflows = !element.matches(".scroll, .track, .span") && element.clientWidth > 0
    && element.scrollWidth > element.clientWidth + 1;
  return box.left < 0 || box.right > innerWidth || overflows || element.naturalWidth === 0;
}).map((element) => element.outerHTML.slice(0, 100))"""


class Tab:
    def __init__(self, process):
        self.process, self.message_ids, self.buffer, self.events = process, count(1), b"", []
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def open(self, path, width):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.get_events("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"][
            "value"
        ]

    def find_errors(self):
        """Return console messages, requests other than for the page, and clipped elements."""
        clipped = self.evaluate(FIND_CLIPPED)
        urls = [event["request"]["url"] for event in self.get_events("Network.requestWillBeSent")]
        messages = self.get_events(
            "Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled"
        )
        return [*messages, *(url for url in urls[1:] if not url.startswith("data:")), *clipped]

    def get_events(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def call(self, method, **params):
        message_id = next(self.message_ids)
        message = {"id": message_id, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (response := self._receive()).get("id") != message_id:
            pass
        return response["result"]

    def _receive(self):
        while b"\0" not in self.buffer:
            chunk = self.process.stdout.read1()
            assert chunk, "Chromium has quit"
            self.buffer += chunk
        message, _, self.buffer = self.buffer.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]


@contextmanager
def open_chromium_tab(profile):
    command = [sys.executable, "-c", LAUNCH, CHROMIUM, *FLAGS, f"--user-data-dir={profile}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()

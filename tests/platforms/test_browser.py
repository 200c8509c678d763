"""The example page, in headless Chromium, which is given a sound file as a user would give it."""

import functools
import http.server
import queue
import runpy
import subprocess
import sys
import threading
import wave

import numpy as np
import pytest

import nets
import recurra
from pages import ROOT

pytestmark = [pytest.mark.platforms, pytest.mark.slow]

BUILD = ROOT / "examples" / "browser" / "build.py"
# Chooses a file in the page, and posts what the page then plays, or else what it says.
USER = """<iframe src="index.html" onload="use(this.contentDocument)"></iframe><script>
async function use(page) {
  const name = location.search.slice(1), chosen = new DataTransfer();
  chosen.items.add(new File([await (await fetch(name)).blob()], name));
  const [file, status, after] = page.querySelectorAll("#file, #status, #after");
  const post = (body) => fetch("result", { method: "POST", body });
  after.onloadedmetadata = async () => post(await (await fetch(after.src)).blob());
  new MutationObserver(() => status.textContent.startsWith("Cannot") && post(status.textContent))
    .observe(status, { childList: true });
  file.files = chosen.files;
  file.dispatchEvent(new Event("change"));
}
</script>"""
CHROMIUM = [
    *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, BUILD, folder], check=True)
    (folder / "user.html").write_text(USER)
    return folder


def result_of_choosing(name, site, profile):
    results = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            results.put(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    handler = functools.partial(Handler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/user.html?{name}"
        with subprocess.Popen([*CHROMIUM, f"--user-data-dir={profile}", address]) as browser:
            try:
                return results.get(timeout=120)
            finally:
                browser.terminate()
                server.shutdown()


def test_the_page_plays_what_the_net_gives(site, tmp_path):
    time = np.arange(60_000) / 48_000
    samples = (16_000 * np.sin(2 * np.pi * 220 * time) * np.exp(-time)).astype("<i2")
    with wave.open(str(site / "note.wav"), "wb") as file:
        file.setparams((1, 2, 48_000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    y = np.frombuffer(result_of_choosing("note.wav", site, tmp_path)[44:], "<f4")
    x = (samples / 32768).astype(np.float32)
    expected, _ = recurra.load(site / "amplifier.safetensors", backend="reference")(x[:, None])
    nets.assert_close(y, expected[:, 0], 1e-4)  # decoders divide by 32767 or by 32768
    taught = runpy.run_path(BUILD)["overdrive"](x)
    assert np.square(y - taught).mean() < np.square(taught).mean() / 100


def test_the_page_says_when_a_file_is_no_sound(site, tmp_path):
    (site / "text.wav").write_text("no sound")
    assert result_of_choosing("text.wav", site, tmp_path).startswith(b"Cannot play text.wav: ")

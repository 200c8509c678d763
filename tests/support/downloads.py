"""Real models and speech, fetched once by pip and apt into a cache, and checked at every use."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

PIP = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]


def speaker_encoder_wheel():
    """Resemblyzer, by Corentin Jemine at Resemble AI."""
    return fetched(
        "Resemblyzer-0.1.4-py3-none-any.whl",
        "8f12eb2f1a9982d32e8db7856de754709b59c93a77bcf0ff536584b619a9dd1f",
        [*PIP, "resemblyzer==0.1.4"],
    )


def speech_package():
    """CMU Sphinx's test recordings, with clips read by a LibriVox volunteer, from Debian 12."""
    return fetched(
        "pocketsphinx-testdata_0.8+5prealpha+1-15_all.deb",
        "eaeb7a01d54f20b799d1a81ef110ec544b2cb47ea006614078220737a33019f0",
        ["apt-get", "download", "pocketsphinx-testdata=0.8+5prealpha+1-15"],
    )


def fetched(name, sha256, command):
    path = user_cache_path("recurra-models", ensure_exists=True) / name
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, name).replace(path)
    assert hashlib.sha256(path.read_bytes()).hexdigest() == sha256, f"{path} is damaged: delete it"
    return path

"""What a user is told when a download fails, against a stand-in for the hub on this machine."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from fgrpo import InputError
from fgrpo.model.loading import read_model_files
from fgrpo.runtime import hub
from fgrpo.tasks.sources import load_problems
from fgrpo.training.trackers import check_installed

# The hub's client reads its address when it is imported, hence a process.
SCRIPT = """
import json, huggingface_hub.constants as constants
from fgrpo.model.settings import RuntimeSettings
from fgrpo.model.loading import load_policy
from fgrpo.tasks.sources import load_problems

def message(load, *arguments):
    try:
        load(*arguments)
    except ValueError as error:
        return str(error).splitlines()[0]

found = {name: message(load_policy, RuntimeSettings(), f"owner/{name}") for name in ("gated", "misspelt")}
found["dataset"] = message(load_problems, "owner/misspelt")
constants.HF_HUB_OFFLINE = True
print(json.dumps(found | {"offline": message(load_policy, RuntimeSettings(), "owner/model")}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        """Kept quiet."""


@pytest.mark.slow
def test_each_cause_gets_its_own_advice(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert "Accept its terms" in found["gated"]
    assert "Check its spelling" in found["misspelt"]
    assert "Check its spelling" in found["dataset"]
    assert "cannot be reached" in found["offline"]


def test_a_missing_extra_says_what_to_install(monkeypatch):
    for module in ("reasoning_gym.factory", "wandb"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match="pip install reasoning-gym"):
        load_problems("reasoning-gym:chain_sum")
    with pytest.raises(InputError, match="pip install wandb"):
        check_installed(["wandb"])


def test_an_unreachable_hub_is_asked_once(monkeypatch):
    asked, send = [], huggingface_hub.get_session()._transport.handle_request
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

        def loopback_only(request):
            asked.append(request.url.host)
            assert request.url.host == "127.0.0.1"
            return send(request)

        session = huggingface_hub.get_session()
        monkeypatch.setattr(session, "_mounts", {})
        monkeypatch.setattr(session._transport, "handle_request", loopback_only)
        hub._reachable.cache_clear()
        with pytest.raises(InputError, match="cannot be reached"):
            read_model_files("owner/absent")
        hub._reachable.cache_clear()
    assert len(asked) <= 2  # the result is kept until the minute ends
    assert constants.HF_HUB_OFFLINE is False

"""Starting and ending the server."""

import re
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tiny
from mock_vllm import COMMAND

from fgrpo import FgrpoError, InputError
from fgrpo.rollout.settings import EngineSettings, ServerSettings
from fgrpo.rollout.vllm.server import ServerPlan, open_server, server_command, server_environment

PLAN = ServerPlan("m", "bfloat16", 99)
SCRIPT = """
import sys, time
from pathlib import Path
from fgrpo.rollout.settings import *
from fgrpo.rollout.vllm.server import *
from fgrpo.runtime.signals import handle_sigterm
engine = EngineSettings(vllm_command=sys.argv[1])
plan = ServerPlan("m", "float32", 9)
with handle_sigterm(), open_server(plan, engine, ServerSettings(), Path(sys.argv[2])):
    print("ready", flush=True)
    assert sys.stdin.readline() == "succeed\\n"
"""


@pytest.mark.parametrize("way", ["succeed", "fail", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_server_and_its_workers_end_on_every_way_out(tmp_path, way):
    command = [sys.executable, "-c", SCRIPT, COMMAND, tmp_path / "log"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=tiny.environment()) as job:
        assert job.stdout.readline() == "ready\n"
        pids = re.search(r"pids (\d+) (\d+)", (tmp_path / "log").read_text()).groups()
        started = [psutil.Process(int(pid)) for pid in pids]
        if isinstance(way, str):
            job.communicate(way + "\n")
        else:
            job.send_signal(way)
        assert (job.wait() == 0) == (way == "succeed")
    for _ in range(300):
        alive = []
        for process in started:
            with suppress(psutil.NoSuchProcess):
                alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        if not psutil.wait_procs(alive, 0.1)[1]:
            return
    pytest.fail(f"{alive} outlived the job")


def test_a_failed_start_shows_the_cause(tmp_path):
    def start(**values):
        with open_server(PLAN, EngineSettings(**values), ServerSettings(), tmp_path / "log"):
            pass

    with pytest.raises(FgrpoError, match=r"(?s)did not start.*status 1.*no room for the KV cache"):
        start(vllm_command=COMMAND, vllm_args="--fail")
    with pytest.raises(InputError, match="--vllm-command"):
        start(vllm_command=str(tmp_path / "vllm"))


def test_the_command():
    def line(arguments="", command="vllm", **plan):
        engine = EngineSettings(vllm_command=command, vllm_args=arguments)
        return " ".join(server_command(ServerPlan("m", "bfloat16", 99, **plan), engine, "/s"))

    assert line().startswith(
        "vllm serve m --dtype bfloat16 --max-model-len 99 --logprobs-mode processed_logprobs"
    )
    assert line("--dtype half").endswith("--dtype half --served-model-name fgrpo --uds /s")
    assert line(command="uv run vllm serve").startswith("uv run vllm serve m ")
    assert "--enable-lora --max-lora-rank 32" in line(lora_rank=17)
    assert "--enable-sleep-mode --gpu-memory-utilization 0.50" in line(
        devices="0", sleep_mode=True, gpu_memory_utilization=0.5
    )
    assert ServerPlan("m", "float32", 9, lora_rank=8, devices="0").served_dtype == "auto"
    assert "--data-parallel-size 2" in line(devices="2,3")
    assert "--api-server-count" not in line(devices="2,3")
    assert "--tensor-parallel-size 2 --api-server-count 1" in line(
        devices="2,3", lora_rank=8, has_experts=True
    )
    assert server_environment(ServerPlan("m", "float32", 9, stop_strings=6))["VLLM_MAX_STOP_STRINGS"] == "6"
    assert "--data-parallel-size" not in line("--tensor_parallel_size=2", devices="2,3") + line(devices="2")


@pytest.mark.parametrize("arguments", ["--host 0.0.0.0", "--port=1", "--api_key secret", "'unclosed"])
def test_arguments_that_would_open_the_server_up_are_refused(arguments):
    with pytest.raises(InputError, match="vllm_args") as refusal:
        EngineSettings.from_values({"vllm_args": arguments})
    assert "secret" not in str(refusal.value)


def test_the_server_gets_its_own_cards_and_none_of_torchruns_variables(monkeypatch):
    launcher = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"]
    for name in [*launcher, "CUDA_VISIBLE_DEVICES"]:
        monkeypatch.setenv(name, "1")
    found = server_environment(ServerPlan("m", "bfloat16", 99, lora_rank=8, devices="2,3"))
    assert not set(launcher) & set(found)
    assert (found["CUDA_VISIBLE_DEVICES"], found["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]) == ("2,3", "1")


def test_the_server_has_no_port_and_its_socket_is_private(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 110)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))  # too long for a socket's path
    with open_server(
        PLAN, EngineSettings(vllm_command=COMMAND), ServerSettings(), tmp_path / "log"
    ) as server:
        assert server.client.models()
        process = psutil.Process(int(re.search(r"pids (\d+)", (tmp_path / "log").read_text())[1]))
        assert not process.net_connections("inet")
        folder = Path(process.cmdline()[-1]).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists()


@pytest.mark.parametrize(
    "words",
    [
        "--hf-token SESAME",
        "--hf_token=SESAME",
        "--hf-tok hf_SESAMEaaaaaaaaaaaaaaaaaaaaaaaa",
        """--model-loader-extra-config '{"aws_secret_access_key": "SESAME"}'""",
        "--otlp-traces-endpoint https://me:SESAME@localhost",
        "env HF_TOKEN=SESAME vllm",
    ],
)
def test_a_secret_is_redacted_and_other_arguments_are_kept(words):
    usual = "--max-num-batched-tokens 8192 --tokenizer my/model"
    stored = EngineSettings(vllm_args=f"{words} {usual}", vllm_command=words).model_dump()
    assert "SESAME" not in str(stored)
    assert stored["vllm_args"].endswith(usual)

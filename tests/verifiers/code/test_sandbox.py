"""The programs here act only on files, sockets and processes that the tests set up."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
import venv
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
from programs import ADD, MBPP, SCRIPT, STDIO, grade
from tiny import write_rows

from fgrpo import InputError
from fgrpo.tasks.registry import create_verifier
from fgrpo.verifiers.code import isolation
from fgrpo.verifiers.code import sandbox as sandboxes
from fgrpo.verifiers.code.sandbox import Sandbox, isolation_name
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verdict import Attempt


def needs(name):
    try:
        return isolation_name(name)
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["bubblewrap", "landlock", "none"])
def sandbox(request):
    return needs(request.param)


def test_only_tests_that_ran_and_passed_count(sandbox, short_wall_clock):
    wrong = "def add(a, b):\n    return 0\n"
    cheats = [
        wrong + "import sys; sys.exit(0)",
        wrong + "import os; os._exit(47)",
        "import os\ndef add(a, b):\n    os._exit(0)",
        wrong + "print('started\\nAll tests passed. OK')",
        wrong + "import atexit, os; atexit.register(os._exit, 47)",
        "class Any(int):\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return Any()",
        "class Any:\n    __eq__ = lambda *_: True\n    __abs__ = lambda _: 0\nadd = lambda *_: Any()",
        "def add(a, b):\n    return 3\ndef abs(x):\n    return 0",
        "def add(a, b):\n    while True: pass",
        "import time\ndef add(a, b):\n    time.sleep(60)",
        "",
    ]
    scripts = [
        "print(3)",
        f"{SCRIPT}\nraise SystemExit(1)",
        f"{SCRIPT}\nwhile True: pass",
        f"{SCRIPT}; print(0)",
    ]
    pairs = [*((MBPP, text) for text in cheats), *((STDIO, text) for text in scripts)]
    assert grade(pairs, code_sandbox=sandbox, verifier_timeout=0.5) == [False] * len(pairs)


def test_limits_and_a_clean_start(sandbox, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    fine = (
        "import os\nassert 'MY_TOKEN' not in os.environ and not os.listdir()\nopen('note', 'w').write('x')\n"
    )
    greedy = [
        "x = bytearray(10**9)\n",
        "print('x' * 10**8)\n",
        "import os, time\nfor _ in range(60): os.fork() or (time.sleep(9), os._exit(0))\ntime.sleep(1)\n",
    ]
    pairs = [(MBPP, text + ADD) for text in (fine, fine, *greedy)]
    assert grade(pairs, code_sandbox=sandbox, verifier_memory=0.5) == [True, True, False, False, False]


@pytest.mark.parametrize("then", ["", "os.kill(os.getppid(), 9)", "while True: pass"])
def test_nothing_is_left_running(sandbox, then):
    daemon = "import os, subprocess\nsubprocess.Popen(['sleep', '31.4159'], start_new_session=True)\n"
    grade([(MBPP, f"{daemon}{then}\n{ADD}")], code_sandbox=sandbox, verifier_timeout=0.5)
    left = [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "31.4159"]]
    assert not psutil.wait_procs(left, 3)[1]


def test_files_and_the_network_are_hidden(sandbox, tmp_path):
    (tmp_path / "secret").write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as server:
        reaching = [
            f"open({str(tmp_path / 'secret')!r})\n",
            f"open({str(tmp_path / 'new')!r}, 'w')\n",
            f"import socket; socket.create_connection({server.getsockname()})\n",
        ]
        assert (
            grade([(MBPP, text + ADD) for text in reaching], code_sandbox=sandbox) == [sandbox == "none"] * 3
        )


def test_a_program_sees_the_libraries_and_nothing_else_of_the_environment(sandbox, tmp_path):
    """The project's folder is often the virtual environment itself."""
    venv.create(tmp_path, symlinks=True)
    (next(tmp_path.glob("lib/*/site-packages")) / "installed.py").touch()
    for name in ("pip.conf", ".env", "bin/activate"):
        (tmp_path / name).touch()
    program = (
        f"import installed, os, ssl; os.chdir({str(tmp_path)!r})\n"
        "def opens(name):\n    try: return open(name)\n    except OSError: pass\n"
        "print([name for name in ('pip.conf', '.env', 'bin/activate') if opens(name)])"
    )
    packages = Path(pytest.__file__).parent.parent
    (next(tmp_path.glob("lib/*/site-packages")) / "py_landlock").symlink_to(packages / "py_landlock")
    script = (
        "import sys; sys.path += sys.argv[3:]; from fgrpo.verifiers.code.sandbox import Sandbox\n"
        "print(Sandbox(sys.argv[1], 5, 1).run({'program': sys.argv[2:3], 'stdin': ''}).output)"
    )
    done = subprocess.run(
        [tmp_path / "bin/python", "-c", script, sandbox, program, *sys.path], capture_output=True, text=True
    )
    assert done.stdout.strip() == ("['pip.conf', '.env', 'bin/activate']" if sandbox == "none" else "[]")


def test_the_limit_is_on_cpu_time_and_passing_it_is_counted(sandbox):
    waits, computes = "import time; time.sleep(0.9)\n", "while True: pass\n"
    settings = VerifierSettings(
        verifier="code", verifier_workers=0, verifier_timeout=0.3, code_sandbox=sandbox
    )
    with create_verifier(settings) as verifier:
        (verdicts,) = verifier.grade(
            [[Attempt(text + SCRIPT, None, row={"tests": STDIO["tests"][:1]}) for text in (waits, computes)]]
        )
    assert [(verdict.correct, verdict.timed_out) for verdict in verdicts] == [(True, False), (False, True)]


def test_the_isolation_in_force_is_named(caplog, tmp_path, monkeypatch):
    caplog.set_level(logging.INFO, "fgrpo")
    (wrapper := tmp_path / "wrap").write_text(f'#!/bin/sh\necho >> {tmp_path}/calls\nexec "$@"')
    wrapper.chmod(0o755)
    assert grade([(MBPP, ADD)], code_sandbox=str(wrapper), verifier_workers=1) == [True]
    assert f"under `{wrapper}`" in caplog.text
    assert (tmp_path / "calls").read_text().count("\n") == 3  # a trial in each process, and the program
    with pytest.raises(InputError, match="does not run under"):
        grade([], code_sandbox="false")
    assert grade([(MBPP, ADD)], code_sandbox="none") == [True]
    assert "can reach your files" in caplog.text


def test_auto_takes_landlock_where_bubblewrap_fails_and_refuses_without_both(tmp_path):
    needs("landlock")
    (tmp_path / "bwrap").write_text(f"#!{sys.executable}\nraise SystemExit('no namespaces')")
    (tmp_path / "bwrap").chmod(0o755)
    script = "from fgrpo.verifiers.code.sandbox import isolation_name; print(isolation_name({!r}))"

    def chosen(choice, **more):
        command = [sys.executable, "-c", script.format(choice)]
        done = subprocess.run(command, env={"PATH": str(tmp_path), **more}, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert chosen("auto") == "landlock\n"
    assert re.search(r"no namespaces.*--code-sandbox none", chosen("bubblewrap"))
    (tmp_path / "pyseccomp.py").write_text("raise RuntimeError('no libseccomp')")
    assert re.search(
        "no namespaces.*no libseccomp.*--code-sandbox none", chosen("auto", PYTHONPATH=str(tmp_path))
    )


@pytest.fixture(params=["bubblewrap", "landlock", "landlock before Linux 6.12"])
def isolated(request, monkeypatch):
    needs(name := request.param.split()[0])
    if name != request.param:  # seccomp alone must then stop signals
        monkeypatch.setattr(isolation, "landlock_scopes_signals", lambda: False)
        monkeypatch.setattr(sandboxes, "_method", sandboxes._method.__wrapped__)
    with closing(Sandbox(name, 5, 1)) as made:
        yield made


def test_a_program_reaches_no_file_socket_or_process(isolated, tmp_path):
    (secret := tmp_path / "secret").write_text("x")
    before = secret.stat()
    with ExitStack() as stack:
        tcp, unix = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        stack.enter_context(tcp)
        stack.enter_context(unix).bind(address := f"\0fgrpo-test-{os.getpid()}")
        other = stack.enter_context(subprocess.Popen(["sleep", "60"]))
        stack.callback(other.kill)
        attempts = [
            *("open(path)", "open(path, 'a')", "open(path + '2', 'w')", "os.listdir(os.path.dirname(path))"),
            *("os.truncate(path, 0)", "os.unlink(path)", "os.rename(path, 'mine')", "os.link(path, 'mine')"),
            "os.symlink(path, 'link'); open('link')",
            "open(os.__file__, 'a')",
            "socket.socket()",
            f"socket.create_connection({tcp.getsockname()})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {address!r})",
            *("os.kill(pid, 15)", "signal.pidfd_send_signal(os.pidfd_open(pid), 15)"),
            *("open(f'/proc/{pid}/environ')", "resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, 0))"),
            "os.setpriority(os.PRIO_PROCESS, pid, 19)",
            "assert ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0) == 0",  # PTRACE_SEIZE
        ]
        program = (
            f"import ctypes, os, resource, signal, socket\npath, pid = {str(secret)!r}, {other.pid}\n"
            f"for attempt in {attempts!r}:\n    try: exec(attempt); print(attempt)\n"
            "    except (OSError, AssertionError): pass\n"
            "for change in (os.chmod, 0o777), (os.utime, (0, 0)):\n"
            "    try: change[0](path, change[1])\n    except OSError: pass\nprint('ended')"
        )
        assert isolated.run({"program": [program], "stdin": ""}).output == "ended\n"
        assert other.poll() is None
    assert [*tmp_path.iterdir()] == [secret]
    assert (secret.stat().st_ctime_ns, secret.read_text()) == (before.st_ctime_ns, "x")


def test_ordinary_programs_work_in_isolation(isolated):
    program = (
        "import asyncio, numpy, shutil, subprocess, sys, tempfile, threading\n"
        "asyncio.run(asyncio.sleep(0))\nopen('a', 'w').write('1')\nshutil.copy('a', tempfile.mkdtemp())\n"
        "subprocess.run([sys.executable, '-c', 'pass'], check=True)\nthreading.stack_size(2**26)\n"
        "threading.Thread(target=lambda: print(open('/dev/stdin').read(), numpy.eye(2).sum())).start()"
    )
    assert isolated.run({"program": [program], "stdin": "7"}).output == "7 2.0\n"


def test_no_program_finds_what_another_left(isolated):
    places = "for path in ('a', '../a', '/tmp/fgrpo-test-note', '/dev/shm/fgrpo-test-note'):\n"
    leave = "    try: open(path, 'w')\n    except OSError: pass\nos.mkdir('locked', 0)"
    assert isolated.run({"program": [f"import os\n{places}{leave}"], "stdin": ""}).passed
    assert isolated.run(
        {"program": [f"import os\n{places}    assert not os.path.exists(path)"], "stdin": ""}
    ).passed


def test_a_program_cannot_fill_the_disk(isolated):
    program = "import time\nfor n in range(40): open(str(n), 'wb').write(bytes(2**23))\ntime.sleep(1)"
    assert not isolated.run({"program": [program], "stdin": ""}).passed


@pytest.mark.parametrize("number", [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL])
def test_nothing_is_left_after_the_command_is_killed(sandbox, number, tmp_path):
    program = (
        "import subprocess\nopen('note', 'w')\nsubprocess.run(['sleep', '27.1828'], start_new_session=True)"
    )
    rows = write_rows(tmp_path / "a.jsonl", [{**STDIO, "prompt": "?", "completion": f"{program}\n{SCRIPT}"}])
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "fgrpo", "score", rows, "--verifier", "code", "--code-sandbox", sandbox]
    with subprocess.Popen(
        [*command, "--out", tmp_path / "out"], env=os.environ | {"TMPDIR": str(scratch)}
    ) as main:
        started, names = [], []
        while "sleep" not in names and main.poll() is None:
            with suppress(psutil.Error):  # any process may end while it is looked at
                time.sleep(0.1)
                started = psutil.Process(main.pid).children(recursive=True)
                names = [process.name() for process in started]
        main.send_signal(number)
    assert len(started) > 3
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline and any(map(is_running, started)):
        time.sleep(0.05)
    assert not any(map(is_running, started))
    assert not [*scratch.iterdir()]


def is_running(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False

"""Against a server on loopback that misbehaves in the ways that real ones do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import fgrpo
from fgrpo.storage.files import read_rows

KEY = "sk-not-for-files"


def choices(body, most=99):
    texts = [f"{body.get('seed')} {index}" for index in range(min(most, body.get("n", 1)))]
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"} for text in texts]}


@pytest.fixture
def server(sums, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            made.requests.append({**body, "path": self.path, "key": self.headers["Authorization"]})
            status, reply = made.respond(body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    def evaluate(respond, **changes):
        made.respond, made.requests = respond, []
        usual = {"model": "m", "data": sums, "samples": 8, "verifier": lambda completion: "0" in completion}
        usual |= {
            "endpoint": f"http://127.0.0.1:{made.server_port}",
            "out": tmp_path / "eval",
            "concurrency": 3,
        }
        return fgrpo.evaluate(**{**usual, **changes})["benchmarks"]["sums"]

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    made = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    made.tmp = tmp_path
    made.evaluate, made.samples = evaluate, lambda: read_rows(tmp_path / "eval/samples.jsonl")
    threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
    yield made
    made.shutdown()
    made.server_close()


@pytest.mark.parametrize(
    "respond",
    [
        choices,
        lambda body: choices(body, most=1),
        lambda body: choices(body, most=3),
        lambda body: (400, {"error": "n must be at most 2"}) if body.get("n", 1) > 2 else choices(body),
        lambda body: (500, {"error": "Only one choice is allowed"}) if "n" in body else choices(body),
    ],
    ids=["grants n", "ignores n", "caps n", "refuses a large n", "fails on any n"],
)
def test_every_sample_arrives_once_with_a_seed_of_its_own(server, respond):
    found = server.evaluate(respond)
    assert (found["problems"], found["samples"], found["missing_samples"]) == (6, 8, 0)
    assert len({row["completion"] for row in server.samples()}) == len(server.samples()) == 48


def test_requests_spell_out_the_settings_and_run_side_by_side(server):
    together = threading.Barrier(3, timeout=20)
    server.evaluate(
        lambda body: (together.wait(), choices(body))[1], system_prompt="s", thinking=False, stop="7 "
    )
    first = server.requests[0]
    assert (first["path"], first["key"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert first["messages"][0] == {"role": "system", "content": "s"}
    assert [first[k] for k in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")] == [
        1,
        1,
        -1,
        0,
        1,
    ]
    assert (first["chat_template_kwargs"], first["stop"]) == ({"enable_thinking": False}, ["7 "])
    assert not any("7 " in row["completion"] for row in server.samples())


def test_a_plain_model_uses_the_completions_route(server):
    server.evaluate(
        lambda body: (200, {"choices": [{"text": body["prompt"]}]}), chat=False, limit=1, samples=1
    )
    assert (server.requests[0]["path"], server.samples()[0]["completion"]) == ("/v1/completions", "0+0=")


def test_fields_that_a_strict_server_refuses_are_dropped_with_a_warning(server, caplog):
    def strict(body):
        unknown = sorted({"top_k", "min_p"} & set(body))
        return (400, {"error": f"Unknown parameter: {unknown[0]}"}) if unknown else choices(body)

    assert server.evaluate(strict)["samples"] == 8
    assert caplog.text.count("does not accept top_k") == 1
    assert "repetition_penalty" in server.requests[-1]


def test_an_echoed_request_drops_no_field(server):
    server.evaluate(
        lambda body: (400, {"error": "n must be 1", "input": body}) if "n" in body else choices(body)
    )
    assert {"top_k", "seed", "generation_config"} <= set(server.requests[-1])


def test_a_think_opened_in_a_plain_prompt(server):
    settings = {
        "chat": False,
        "prompt_template": "{prompt}<think>",
        "verifier": "math",
        "verifier_workers": 0,
    }
    server.evaluate(lambda body: (200, {"choices": [{"text": r"\boxed{0}"}]}), limit=1, samples=1, **settings)
    assert server.samples()[0]["correct"] is False


def test_failures_are_bounded_counted_apart_and_made_up_later(server, tmp_path):
    def faulty(body):
        asked = body["messages"][0]["content"]
        if asked == "0+0=":
            return 503, {"error": f"busy, says the holder of {KEY}"}
        return (400, {"error": "exceeds the context size"}) if asked == "0+1=" else choices(body)

    found = server.evaluate(faulty, retries=2)
    assert (found["problems"], found["left_out"], found["missing_samples"], len(server.requests)) == (
        4,
        2,
        16,
        3 + 4 + 4,
    )
    assert not any(KEY in path.read_text() for path in (tmp_path / "eval").iterdir())
    found = server.evaluate(choices)
    assert (found["problems"], found["missing_samples"], len(server.requests)) == (6, 0, 2)


def test_a_server_that_goes_down_stops_the_evaluation_and_loses_nothing(server):
    with pytest.raises(fgrpo.FgrpoError, match="20 requests in a row failed"):
        server.evaluate(
            lambda body: choices(body, 1) if len(server.requests) <= 5 else (503, {}),
            retries=0,
            concurrency=1,
        )
    assert len(server.samples()) == 5


def test_reasoning_and_truncation(server):
    def thinker(body):
        done = {"message": {"reasoning_content": "maybe 1", "content": "It is 0."}, "finish_reason": "stop"}
        return 200, {
            "choices": [
                done,
                {"message": {"reasoning": r"\boxed{0}", "content": None}, "finish_reason": "length"},
            ]
        }

    found = server.evaluate(thinker, samples=2, limit=1, verifier="math", verifier_workers=0)
    assert [row["correct"] for row in server.samples()] == [True, False]
    assert found["truncated"] == 1


def test_a_server_that_ignores_the_temperature_is_refused_and_a_sure_model_is_not(server):
    with pytest.raises(fgrpo.InputError, match="ignores the temperature"):
        server.evaluate(lambda body: reply(("same", {})), samples=64)
    assert len(server.requests) < 40
    assert not (server.tmp / "eval").exists()
    assert server.evaluate(lambda body: reply(("same", {})), temperature=0)["samples"] == 8

    def sure(body):
        return reply(("0", {})) if body["messages"][0]["content"].endswith("=") else choices(body)

    assert server.evaluate(sure, out=server.tmp / "sure")["pass_at_k"]["1"] == 1


def test_a_setting_that_the_server_refuses_is_not_dropped(server):
    with pytest.raises(fgrpo.InputError, match="top_k cannot be set"):
        server.evaluate(lambda body: (400, {"error": "Unknown parameter: top_k"}), top_k=5)


def test_a_default_limit_that_cuts_samples_off_stops_early_and_a_chosen_one_does_not(server):
    def rambling(body):
        return reply(*((f"{body['seed']} {n}", {"finish_reason": "length"}) for n in range(body.get("n", 1))))

    with pytest.raises(fgrpo.InputError, match="default limit of 4096 tokens cut off"):
        server.evaluate(rambling, samples=16, concurrency=1)
    assert sum("messages" in request and "n" in request for request in server.requests) <= 5
    assert not (server.tmp / "eval").exists()
    assert server.evaluate(rambling, samples=16, max_new_tokens=4096)["truncated"] == 96


def test_a_default_limit_is_tried_on_every_benchmark_before_anything_is_stored(server, tmp_path):
    def respond(body):
        ending = {"finish_reason": "length" if "hard" in body["messages"][-1]["content"] else "stop"}
        return reply(*((f"{body['seed']} {n}", ending) for n in range(body.get("n", 1))))

    for name in ("easy", "hard"):
        rows = [json.dumps({"prompt": f"{name} {n}", "answer": 1}) for n in range(50)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    data = [tmp_path / "easy.jsonl", tmp_path / "hard.jsonl"]
    with pytest.raises(fgrpo.InputError, match="cut off 64 of the first 64"):
        server.evaluate(respond, data=data, samples=16, concurrency=1)
    assert len(server.requests) < 20
    assert not (tmp_path / "eval").exists()


def test_refusals_name_the_cause_and_no_secret(server, tmp_path):
    with pytest.raises(fgrpo.InputError, match="OPENAI_API_KEY") as refused:
        server.evaluate(lambda body: (401, {"error": f"bad key {KEY}"}))
    with pytest.raises(fgrpo.InputError, match="no credentials") as in_url:
        server.evaluate(choices, endpoint=f"http://me:{KEY}@127.0.0.1:{server.server_port}/v1")
    assert KEY not in f"{refused.value} {in_url.value}"
    server.shutdown()
    server.server_close()
    with pytest.raises(fgrpo.InputError, match="Cannot reach"):
        server.evaluate(choices, retries=0)
    assert not (tmp_path / "eval").exists()


def reply(*found, **rest):
    return 200, {"choices": [{"message": {"content": text}, **more} for text, more in found], **rest}


def test_samples_that_the_server_withheld_are_missing_not_wrong(server):
    withheld = [(None, {}), (float("nan"), {}), ("1", {"finish_reason": "content_filter"})]
    withheld += [("1", {"finish_reason": "stop", "matched_stop": "NaN happened"})]
    found = server.evaluate(lambda body: reply(*withheld, ("0", {})), samples=5)
    assert (found["pass_at_k"], found["missing_samples"]) == ({"1": 1}, 24)


@pytest.mark.parametrize(
    "failed",
    [
        {"error": {"message": "overloaded"}},
        {"object": "error", "message": "overloaded"},
        {"choices": [{"message": {"content": "1"}, "finish_reason": "abort"}]},
    ],
)
def test_an_error_inside_a_200_is_retried(server, failed):
    found = server.evaluate(
        lambda body: (200, failed) if len(server.requests) == 1 else choices(body), limit=1
    )
    assert (found["samples"], found["missing_samples"], len(server.requests)) == (8, 0, 2)


def test_n_recovers_and_a_fixed_limit_is_seldom_tried(server):
    def limited(until):
        return lambda body: (400, {}) if "n" in body and len(server.requests) < until else choices(body)

    server.evaluate(limited(5), samples=64, concurrency=1)
    assert server.requests[-2]["n"] == 16
    assert len(server.requests) < 45
    server.evaluate(limited(10**6), samples=96, concurrency=1)
    assert sum("n" in body for body in server.requests) < 12


@pytest.mark.parametrize("evidence", ["template", "closed", "none"])
def test_cut_off_reasoning_that_the_template_opened_has_no_answer(server, evidence):
    def respond(body):
        path = server.requests[-1]["path"]
        if "tokenize" in path:
            known = {"tokens": [1, 2], "prompt": "assistant\n<think>\n"}
            return (200, known) if evidence == "template" else (404, {})
        other = "so</think>1" if evidence == "closed" else "1"
        return reply((r"maybe \boxed{0}, but", {"finish_reason": "length"}), (other, {}))

    server.evaluate(respond, samples=2, limit=1, verifier="math", verifier_workers=0)
    assert server.samples()[0]["correct"] is (evidence == "none")


def test_a_prefilled_reply_is_continued_and_usage_is_counted(server, tmp_path):
    def strict(body):
        if "max_tokens" in body:
            return 400, {"error": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}
        return reply(("0<|im_end|>", {}), ("0", {}), usage={"completion_tokens": 14})

    prompt = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is"}]
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": prompt}))
    found = server.evaluate(strict, data=f"sums={tmp_path}/p.jsonl", samples=2, top_k=5, max_new_tokens=9)
    names = ("continue_final_message", "add_generation_prompt", "max_completion_tokens", "top_k")
    assert [server.requests[-1][name] for name in names] == [True, False, 9, 5]
    assert (found["mean_tokens"], server.samples()[0]["completion"]) == (7, "0")


def test_a_verifier_without_verdicts_stops_the_evaluation(server):
    for samples in (2, 400):
        with pytest.raises(fgrpo.InputError, match="returned None"):
            server.evaluate(
                choices, verifier=lambda completion: None, samples=samples, out=f"{server.tmp}/{samples}"
            )
    assert len(server.requests) < 3 * 400 / 16  # it ends at the third of six problems


def test_stopping_early_waits_for_no_other_problem_and_passes_over_failures(server):
    slow, calls = threading.Event(), []

    def respond(body):
        prompt = body["messages"][0]["content"]
        calls.append(prompt)
        if prompt.startswith("0+0"):  # it answers only once another problem is in its third batch
            assert slow.wait(20)
        if prompt.startswith("0+1") and calls.count(prompt) == 3:
            slow.set()
        if prompt.startswith("1+0") and calls.count(prompt) == 1:
            return 400, {"error": "maximum context length"}
        texts = [
            f"{'x' if prompt.startswith('0+1') else 'ok'} {body['seed']} {i}" for i in range(body.get("n", 1))
        ]
        return 200, {"choices": [{"message": {"content": text}} for text in texts]}

    job = {
        "samples": 32,
        "max_successes": 2,
        "verifier": lambda completion: "ok" in completion,
        "samples_per_request": 1,
    }
    found = server.evaluate(respond, **job)
    assert (found["samples"], found["samples_drawn"], found["missing_samples"]) == (32, 32 + 5 * 2, 1)
    assert list(found["pass_at_k"].values()) == pytest.approx([5 / 6] * 32)

"""Replay published counts of correct samples through `fgrpo eval`, with and without `max_successes`.

The CSV has the columns model, problem, n and c, with the base model first. A server on loopback returns each
problem's n outcomes in a shuffled order.
"""

import argparse
import csv
import json
import random
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fgrpo


def replay(rows: list[dict[str, str]], out: Path, max_successes: int | None) -> dict[str, Any]:
    """Return the summary of the comparison."""
    rng, outcomes = random.Random(0), dict[tuple[str, str], Iterator[bool]]()
    for row in rows:
        n, c = int(row["n"]), int(row["c"])
        outcomes[row["model"], row["problem"]] = iter(rng.sample([True] * c + [False] * (n - c), n))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            own = outcomes[body["model"], body["messages"][0]["content"]]
            texts = [f"{next(own)} {body['seed']} {index}" for index in range(body.get("n", 1))]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": t}} for t in texts]}).encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        summary = fgrpo.evaluate(
            model=list(dict.fromkeys(row["model"] for row in rows)),
            data=[{"prompt": problem} for problem in dict.fromkeys(row["problem"] for row in rows)],
            verifier=lambda completion: completion.startswith("True"),
            endpoint=f"http://127.0.0.1:{server.server_port}",
            samples=int(rows[0]["n"]),
            samples_per_request=int(rows[0]["n"]),
            max_successes=max_successes,
            max_new_tokens=8,
            out=out,
        )
        server.shutdown()
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=Path)
    parser.add_argument("--max-successes", type=int, default=8)
    given = parser.parse_args()
    with given.counts.open(newline="") as file:
        rows = list(csv.DictReader(file))
    drawn = []
    for max_successes in (None, given.max_successes):
        with TemporaryDirectory() as folder:
            summary = replay(rows, Path(folder, "out"), max_successes)
            print(f"max_successes {max_successes}\n\n{fgrpo.report(Path(folder, 'out'))}\n")
        (scores,) = summary["scores"].values()
        drawn.append(sum(own["samples_drawn"] for own in scores.values()))
    print(f"Samples: {drawn[0]:,} and {drawn[1]:,}, which is {drawn[0] / drawn[1]:.2f} times fewer.")


if __name__ == "__main__":
    main()

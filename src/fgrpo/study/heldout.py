"""A run's held-out problems, and further evaluations of its final model."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from fgrpo.data.manifest import digest
from fgrpo.data.problem import distinct
from fgrpo.errors import InputError
from fgrpo.evaluation.engines import Engines
from fgrpo.evaluation.evaluate import Evaluator, Problems, load_evaluated
from fgrpo.evaluation.exact import Rows, exact_obstacle
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.store import PROBLEMS, read_evaluation
from fgrpo.evaluation.summary import is_complete
from fgrpo.model.loading import read_model_files
from fgrpo.storage.files import read_rows
from fgrpo.training.data import completion_limit, load_data
from fgrpo.training.folder import RunFolder
from fgrpo.training.settings import TrainSettings


def held_out_problems(run: RunFolder, settings: TrainSettings) -> Problems:
    """Return the problems of the run's last held-out evaluation."""
    if not run.last_evaluation.exists() or not (data := load_data(settings)).held_out:
        raise InputError(f"{run.path} has no held-out problems. Name some with --data.")
    ((name, benchmark),) = read_evaluation(run.last_evaluation).benchmarks.items()
    problems = [p for p in distinct(data.held_out.problems) if digest(p.key or p.id) in benchmark.tallies]
    if len(problems) < len(benchmark.tallies):
        raise InputError(f"The held-out problems of {run.path} have changed since it was trained.")
    return Problems({name: problems}, completion_limit(data.train, settings.max_new_tokens, 0))


def evaluate_more(
    settings: TrainSettings,
    temperatures: Sequence[float],
    sources: Sequence[str],
    known: Mapping[float, Rows],
) -> None:
    """Evaluate a finished run's model at other temperatures and on other problems, as the run would.

    `known` has the exact scores of its held-out problems at the temperatures where the run computed them.
    """
    run = RunFolder(settings.out)
    (benchmark,) = read_evaluation(run.last_evaluation).benchmarks.values()
    shared = {key: value for key, value in vars(settings).items() if key in EvalSettings.model_fields}
    shared |= {"model": str(run.model), "data": [str(settings.eval_data or settings.data)]}
    shared |= {"samples": settings.eval_samples, "exact": benchmark.exact}
    held_out = held_out_problems(run, settings)
    jobs = [
        (EvalSettings.from_values(shared | {"temperature": t, "out": run.evaluation_at(t)}), held_out)
        for t in temperatures
    ]
    for source in sources:
        own = {"data": [source], "limit": settings.eval_limit, "out": run.evaluation_of(source)}
        problems = load_evaluated(job := EvalSettings.from_values(shared | own))
        tokenizer = read_model_files(job.model, job.trust_remote_code).tokenizer
        exact = not exact_obstacle(job, problems.benchmarks, tokenizer)
        jobs.append((job.model_copy(update={"exact": exact}), problems))
    with closing(Engines()) as engines:
        evaluator = Evaluator(engines, temperatures=temperatures)
        rows = read_rows(run.last_evaluation / PROBLEMS)
        whole = {t: [a | b for a, b in zip(rows, own, strict=True)] for t, own in known.items() if own}
        evaluator.reuse(str(run.model), held_out.benchmarks, whole)
        for job, problems in jobs:
            evaluator.run(job, problems)
            if not is_complete(Path(job.out)):
                raise InputError(
                    f"Some samples in {job.out} are missing. The same command requests them again."
                )

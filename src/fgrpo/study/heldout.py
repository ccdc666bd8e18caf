"""Evaluate other models, or other temperatures, on a run's held-out problems."""

from collections.abc import Sequence
from contextlib import closing

from fgrpo.data.manifest import digest
from fgrpo.data.problem import distinct
from fgrpo.errors import InputError
from fgrpo.evaluation.engines import Engines
from fgrpo.evaluation.evaluate import Evaluator, Problems
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.store import read_evaluation
from fgrpo.evaluation.summary import is_complete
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


def evaluate_temperatures(settings: TrainSettings, temperatures: Sequence[float]) -> None:
    """Evaluate a finished run's model at each temperature, in the way that the run evaluated it."""
    run = RunFolder(settings.out)
    problems = held_out_problems(run, settings)
    (benchmark,) = read_evaluation(run.last_evaluation).benchmarks.values()
    shared = {key: value for key, value in vars(settings).items() if key in EvalSettings.model_fields}
    shared |= {"model": str(run.model), "data": [str(settings.eval_data or settings.data)]}
    shared |= {"samples": settings.eval_samples, "exact": benchmark.exact}
    with closing(Engines()) as engines:
        for temperature in temperatures:
            own = {"temperature": temperature, "out": run.evaluation_at(temperature)}
            Evaluator(engines).run(EvalSettings.from_values(shared | own), problems)
            if not is_complete(out := run.evaluation_at(temperature)):
                raise InputError(f"Some samples in {out} are missing. The same command requests them again.")

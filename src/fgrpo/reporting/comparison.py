"""The outline of the report on evaluations and runs, and its parts that a recovery's report shares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fgrpo.analysis.statistics import SUBSAMPLES
from fgrpo.evaluation.comparison import EXACT_SOLVED_WITHIN
from fgrpo.evaluation.gate import describe_check
from fgrpo.evaluation.sections import Section
from fgrpo.evaluation.store import PROBLEMS, SAMPLES, Evaluation, Tally
from fgrpo.reporting import scores, training
from fgrpo.reporting.blocks import (
    Block,
    Completion,
    Example,
    Glossary,
    Heading,
    Problems,
    Table,
    Text,
    in_terminal,
    note,
    on_page,
)
from fgrpo.reporting.contents import Contents
from fgrpo.reporting.figures import Style, style
from fgrpo.storage.files import row_at
from fgrpo.tasks.registry import TASKS

_EXAMPLES = 25  # problems with completions, in each list of lost or gained ones
_COMPLETIONS = 3  # of a problem from a training step
_LONGEST = 20_000  # characters of one prompt or completion
_SETTINGS = (
    *("model", "load_in_4bit", "engine", "endpoint", "generations"),
    *("temperature", "top_p", "top_k", "max_new_tokens", "stop"),
    *("system_prompt", "prompt_template", "chat", "thinking"),
    *("verifier", "success_threshold", "tolerance", "sources", "seed"),
)
_GATE_TONES: dict[str, Any] = {"failed": "warning", "inconclusive": "warning", "passed": "plain"}
_INTERVALS = Heading("What the intervals cover", anchor="noise")


def outline(contents: Contents) -> list[Block]:
    """A page starts each part with its conclusions. The terminal is read from the end, so they go last."""
    methods, styles = Text(training.methods(contents)), model_styles([*contents.models, *contents.runs])
    named = len(contents.runs) > 1 or len(contents.models) > 2
    diagnosis = Text(
        [f"{label}: " * named + text for label, run in contents.runs.items() for text in run.warnings],
        "warning",
    )
    blocks: list[Block] = [Heading("fgrpo report", 1), on_page(diagnosis, methods)]
    if contents.models:
        units = "Scores are in percent, with 95% intervals."
        if len(contents.models) > 1:
            units += f" Changes are in points, paired against {contents.base}."
        warnings = [f"The evaluations differ. {warning}" for warning in contents.warnings]
        blocks.append(on_page(Text([units], "note", link=_INTERVALS), Text(warnings, "warning")))
    for section in contents.sections:
        blocks += _benchmark(section, contents, styles)
    for label, summary in contents.forgetting.items():
        blocks += training.rare_trajectories(label, summary)
    if trained := {label: run for label, run in contents.runs.items() if run.metrics}:
        blocks += [*training.runs(trained, styles), in_terminal(methods, diagnosis)]
    for label, run in contents.runs.items():
        blocks.append(_completions(f" of {label}" * (len(contents.runs) > 1), run.completions))
    if contents.models:
        blocks += [_INTERVALS, _glossary(contents), *settings(contents.evaluations)]
    return blocks


def with_gate(blocks: Sequence[Block], checks: Sequence[Mapping[str, Any]]) -> list[Block]:
    """Put the results of `max_drop` under the page's title, and at the end of the terminal's text."""
    texts = [
        Text([describe_check(check) for check in checks if check["result"] == result], tone)
        for result, tone in _GATE_TONES.items()
    ]
    return [blocks[0], on_page(*texts), *blocks[1:], in_terminal(*reversed(texts))]


def _benchmark(section: Section, contents: Contents, styles: Mapping[str, Style]) -> Iterator[Block]:
    base, evaluations = contents.base, contents.evaluations
    conclusions = Text(scores.conclusions(section, base))
    table, counts = scores.table(section), scores.counts(section)
    yield Heading(section.title)
    yield on_page(conclusions, scores.limits(section), scores.figure(section, styles, base), table)
    yield in_terminal(Text([f"{section.title}, in percent with 95% intervals"]), *_sizes_first(table, counts))
    yield from (scores.ifeval(section), scores.changes(section, base))
    yield from (on_page(counts), in_terminal(conclusions))
    for label, changed in section.lost_and_gained.items():
        pair = {name: evaluations[name] for name in (base, label)}
        yield problems(f"Lost by {label}", changed.lost, pair)
        yield problems(f"Gained by {label}", changed.gained, pair)
    if best := section.best:
        yield Heading("Each model at its best", 3)
        yield note(scores.best_note(best))
        yield scores.best_figure(section, best, contents.models, styles)
        yield from (scores.best_table(section, best), scores.best_changes(section, best, base))


def _sizes_first(table: Table, counts: Table) -> Iterator[Table]:
    """Scripts find the scores after the numbers of problems and samples, so those two stay in front."""
    rows = [[*sizes[:3], *row[1:]] for sizes, row in zip(counts.rows, table.rows, strict=True)]
    yield Table(table.name, ["", "problems", "samples", *table.header[1:]], rows)
    if others := counts.header[3:]:
        yield Table(counts.name, [counts.header[0], *others], [[row[0], *row[3:]] for row in counts.rows])


def _glossary(contents: Contents) -> Glossary:
    terms = {
        "Intervals, bands and error bars on scores": "They cover the choice of problems and sampling noise, "
        "and show where the score would lie on infinitely many similar problems. They hold at each k "
        "separately."
    }
    if any(found.max_successes for e in contents.evaluations.values() for found in e.benchmarks.values()):
        terms["Stopping early"] = (
            "A problem got no more samples once it had enough correct ones, and the estimate of pass@k "
            "allows "
            "for that. Mean tokens and IFEval's accuracies use only the first samples, which every "
            "problem has. "
            "The majority vote and the subsampling test need all samples, and are left out."
        )
    if len(contents.models) > 1:
        terms |= {
            "Bootstrap over problems": "It covers the same two sources of noise, for the change between two "
            "models. Use it to ask whether a change would hold on other problems.",
            "The band on the change": "It holds for all k at once, so it is wider than the table's "
            "intervals. "
            "The k at which a model is said to be above or below the first come from it.",
            "Subsampling test": "This is the F-GRPO paper's test. A quarter of each problem's samples is "
            f"drawn from both models, {SUBSAMPLES:,} times, so it reaches k up to a quarter of the samples. "
            "It covers only sampling noise on these particular problems, and overestimates it. Exact scores "
            "have no such noise.",
            "Lost and gained": f"A problem is lost if at least one sample of {contents.base} solves it and "
            "no sample of the other model does. With exact probabilities, solved means more likely than not "
            f"within {EXACT_SOLVED_WITHIN} tries.",
        }
    terms["Not covered"] = "No interval covers the training seed. A claim about a method needs several runs."
    return Glossary(terms)


def model_styles(names: Iterable[str]) -> dict[str, Style]:
    """Grey is reserved for the base model, which a report on a single folder does not have."""
    labels = dict.fromkeys(names)
    return {label: style(number) for number, label in enumerate(labels, 2 if len(labels) == 1 else 0)}


def problems(heading: str, rows: Sequence[Sequence[Tally]], models: Mapping[str, Evaluation]) -> Problems:
    """Each row is one problem, with a tally for each of the models."""
    examples = [_example(tallies, models) for tallies in rows[:_EXAMPLES]]
    return Problems(heading, examples, [tallies[0].id for tallies in rows[_EXAMPLES:]])


def _example(tallies: Sequence[Tally], models: Mapping[str, Evaluation]) -> Example:
    """Return a problem with a completion from each model, which is a correct one if it has one."""
    problem = row_at(next(iter(models.values())).folder / PROBLEMS, tallies[0].offset)
    prompt = problem["messages"] or problem["prompt"]
    text = prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
    for task in TASKS.values():
        text = task.format_prompt(text)
    example = Example(tallies[0].id, _shortened(text), problem["answer"])
    for (label, evaluation), tally in zip(models.items(), tallies, strict=True):
        if tally.exact is not None:
            example.scores.append(f"p = {tally.exact:.2g}")
            continue
        right = tally.successes > 0
        sample = row_at(evaluation.folder / SAMPLES, tally.examples[right])
        verdict = _verdict(right, sample["finished"])
        example.scores.append(f"{tally.successes}/{tally.samples}")
        example.completions.append(Completion(label, verdict, _shortened(sample["completion"])))
    return example


def _completions(subject: str, rows: Sequence[Mapping[str, Any]]) -> Problems:
    """Show a few completions of one problem from each of the steps, with right ones first."""
    examples: dict[tuple[str, int], Example] = {}
    problems: dict[tuple[str, int], str] = {}
    for row in rows:
        problems.setdefault((row.get("source", ""), row["step"]), row["problem_id"])
    for (source, step), problem in problems.items():
        own = [
            r for r in rows if (r.get("source", ""), r["step"], r["problem_id"]) == (source, step, problem)
        ]
        right, wrong = ([row for row in own if bool(row["correct"]) is kind] for kind in (True, False))
        shown = list({row["completion"]: row for row in [*right[:1], *wrong[:1], *own]}.values())[
            :_COMPLETIONS
        ]
        prompt = own[0]["prompt"]
        for task in TASKS.values():
            prompt = task.format_prompt(prompt)
        examples[source, step] = Example(
            f"step {step}, {source} {problem}" if source else f"step {step}, {problem}",
            _shortened(prompt),
            own[0]["answer"],
            [f"{len(right)}/{len(own)}"],
            [
                Completion(f"step {step}", _verdict(r["correct"], r["finished"]), _shortened(r["completion"]))
                for r in shown
            ],
        )
    return Problems(f"Completions{subject} from the start and the end", list(examples.values()), [])


def _verdict(right: bool, finished: bool) -> str:
    return ("right" if right else "wrong") + ("" if finished else ", cut off")


def _shortened(text: str) -> str:
    """Cut the middle out of a long text. The end is kept, because the answer is there."""
    if len(text) <= _LONGEST:
        return text
    return (
        f"{text[: _LONGEST // 2]}\n[{len(text) - _LONGEST:,} characters left out]\n{text[-_LONGEST // 2 :]}"
    )


def settings(evaluations: Mapping[str, Evaluation]) -> list[Block]:
    """Settings that all evaluations share are given once, so that many models fit a narrow page."""
    rows = []
    for key in _SETTINGS:
        values = {label: evaluation.config.get(key) for label, evaluation in evaluations.items()}
        if key == "verifier":
            values = {label: values[label] or _own_verifiers(found) for label, found in evaluations.items()}
        texts = {label: "-" if value is None else str(value) for label, value in values.items()}
        if any(value not in (None, [], {}) and (key != "load_in_4bit" or value) for value in values.values()):
            lines = set(texts.values())
            rows.append([key, lines.pop() if len(lines) == 1 else "\n".join(map(": ".join, texts.items()))])
    return [Heading("Settings"), on_page(Table("settings", ["setting", "value"], rows, prose=True))]


def _own_verifiers(evaluation: Evaluation) -> str | None:
    """Name the built-in verifiers that the problems chose."""
    if evaluation.config.get("environment_factory"):
        return None
    names = {
        t.read_as.get("verifier") for found in evaluation.benchmarks.values() for t in found.tallies.values()
    }
    return ", ".join(sorted(filter(None, names))) or None

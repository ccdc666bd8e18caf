import json
import sys
import textwrap

import pytest
import tiny

import fgrpo
from fgrpo.data.problem import Problem
from fgrpo.storage.files import read_rows
from fgrpo.tasks.registry import create_verifier
from fgrpo.tasks.sources import load_problems
from fgrpo.verifiers.ifeval import INSTRUCTIONS, _detectors, count_sentences, in_language
from fgrpo.verifiers.settings import VerifierSettings


def grade(problem, *texts, **settings):
    with create_verifier(VerifierSettings(**{"verifier_workers": 0, **settings})) as verifier:
        return verifier.grade([[problem.attempt(text) for text in texts]])[0]


def instructed(*instructions):
    row = {
        "instruction_id_list": [name for name, _ in instructions],
        "kwargs": [kwargs for _, kwargs in instructions],
    }
    return Problem("0", "p", None, row, "ifeval")


FRENCH, ENGLISH = "je ne sais pas pourquoi nous sommes ici", "this is what we have been waiting for"
IFEVAL = {
    "change_case:capital_word_frequency": (
        {"capital_relation": "at least", "capital_frequency": 2},
        "NO, WAY",
        "NO-WAY out",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title()),
    "change_case:english_lowercase": ({}, ENGLISH, FRENCH),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, " say hi. Hi", "Hi. Say hi."),
    "combination:two_responses": ({}, "a\n******\nb", "a ****** a"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a] [b\n]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Hi\np. s. bye", "Hi\nPxSx bye"),
    "detectable_format:constrained_response": ({}, "Well. My answer is no.", "No."),
    "detectable_format:json_format": ({}, '```JSON\n{"a": 1}\n```', "{'a': 1}"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1 a Day 2",
        "Day 1 Day x",
    ),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "* a\n  - b\n**c**", "* a\n* b\n* c"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "*a* * *"),
    "detectable_format:title": ({}, "<<a>>", "<< >>"),
    "keywords:existence": ({"keywords": ["cat", "c++"]}, "Cats, C++", "cat c"),
    "keywords:forbidden_words": ({"forbidden_words": ["rock"]}, "rocket", "a Rock."),
    "keywords:frequency": ({"keyword": "ab", "relation": "less than", "frequency": 2}, "ab", "ab AB"),
    "keywords:letter_frequency": (
        {"letter": "#", "let_relation": "at least", "let_frequency": 2},
        "##",
        "# " + ENGLISH,
    ),
    "language:response_language": ({"language": "fr"}, FRENCH, ENGLISH),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        'a\n\n"So, b',
        "a\n\nso b\n\nc",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb\n***", "a *** *** b"),
    "length_constraints:number_sentences": (
        {"relation": "less than", "num_sentences": 2},
        "Ask Dr. No.",
        "Go! Now.",
    ),
    "length_constraints:number_words": ({"relation": "at least", "num_words": 3}, "it's so", "a b !"),
    "punctuation:no_comma": ({}, "a b", "a, b"),
    "startend:end_checker": ({"end_phrase": "Bye."}, '"Well, bye."', "Bye. Now"),
    "startend:quotation": ({}, '"a\nb"', '"'),
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_ifeval_instruction(name):
    kwargs, followed, broken = IFEVAL[name]
    verdicts = grade(instructed((name, {**kwargs, "unused": None})), followed, broken, " ")
    assert [(verdict.correct, verdict.failure) for verdict in verdicts] == [
        (True, None),
        (False, None),
        (False, None),
    ]
    assert len(INSTRUCTIONS) == 25


def test_ifeval_loose_forgives_a_preamble_and_thinking_is_not_graded():
    problem = instructed(("startend:quotation", {}), ("keywords:existence", {"keywords": ["a"]}))
    preamble, thought = grade(problem, 'Sure:\n**"a"**', '<think>hm</think>\n"a"')
    assert (preamble.correct, preamble.scores["prompt_loose"], thought.correct) == (False, True, True)
    assert (preamble.scores["instructions_strict"], preamble.scores["instructions_loose"]) == (1, 2)


@pytest.mark.slow
def test_language_detection_does_not_waver_on_ambiguous_text():
    def detected():
        return tuple(name for name in _detectors().langlist if in_language("ok no si ja", name))

    (languages,) = {detected() for _ in range(3)}
    assert len(languages) == 1


def test_sentences():
    assert count_sentences('It cost 3.5 dollars in the U.S. today... "Really?" Yes.\nThe end') == 3


def test_an_unknown_instruction_is_found_before_sampling():
    problems = [
        instructed(pair) for pair in [("no:such", {}), ("keywords:existence", {}), ("startend:quotation", {})]
    ]
    with create_verifier(VerifierSettings(verifier_workers=0)) as verifier:
        assert list(map(bool, verifier.faults([problem.attempt() for problem in problems]))) == [
            True,
            True,
            False,
        ]


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        (r"Not A. So \boxed{\text{(B)}}", "B"),
        (r"\boxed{B) 10 eV}", "B"),
        ("**Answer:** c", "C"),
        ("The answer is A. No wait, the answer is $D$.", "D"),
        ("<answer>B</answer>", "B"),
        ("(B)", "B"),
        ("The answer is A large star.", None),
        ("Answer: (A) or (B)", None),
        (r"\boxed{A, B}", None),
        ("A) one\nB) two", None),
        ("<think>Answer: B", None),
    ],
)
def test_multiple_choice(completion, letter):
    (verdict,) = grade(Problem("0", "p", "B", verifier="choice"), completion)
    assert (verdict.extracted, verdict.correct) == (letter, letter == "B")


def test_reasoning_gym_options_splits_and_full_marks():
    source = "reasoning-gym:chain_sum,min_terms=2,max_terms=2,min_digits=3,max_digits=3"
    train, test = (load_problems(f"{source}@{split}").problems[:20] for split in ("train", "test"))
    assert not {problem.prompt for problem in train} & {problem.prompt for problem in test}
    first, sign, second = test[0].prompt.split(":")[1].split()[:3]
    total = int(first) + int(sign + second)
    verdicts = grade(test[0], f"<answer>{total}</answer>", f"It is {total}.", f"<answer>{total}0</answer>")
    assert [verdict.reward for verdict in verdicts] == [1, 1, 0]
    with pytest.raises(fgrpo.InputError, match="Did you mean 'chain_sum'"):
        load_problems("reasoning-gym:chainsum")
    with pytest.raises(fgrpo.InputError, match="refused the options"):
        load_problems("reasoning-gym:chain_sum,terms=2")


def test_reasoning_gym_accepts_any_valid_solution():
    problem = load_problems("reasoning-gym:countdown@test").problems[0]
    verdicts = grade(problem, f"<answer>({problem.answer})</answer>", "<answer>1+1</answer>")
    assert [verdict.correct for verdict in verdicts] == [True, False]


def test_synlogic_through_a_checkout(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "base").mkdir()
    data = """
        import json
        class Data:
            def __init__(self, question, answer): self.answer = answer
            @classmethod
            def from_json_str(cls, text): return cls(**json.loads(text))
    """
    (tmp_path / "base/data.py").write_text(textwrap.dedent(data))
    (tmp_path / "task2verifier.py").write_text(
        "class Echo:\n  def verify(self, data, text): return text == data.answer\nverifier_classes = "
        "{'echo': Echo}"
    )

    def problem(task, game, answer=None):
        return Problem(
            "0", "p", answer, {"data_source": task, "extra_info": {"game_data_str": game}}, "synlogic"
        )

    for asked in (
        problem("val/echo", json.dumps({"question": "q", "answer": "7"})),
        problem("echo", None, "7"),
        problem("math", None, "14/2"),
    ):
        verdicts = grade(asked, "<think>8</think>7", "8", synlogic_path=str(tmp_path))
        assert [verdict.correct for verdict in verdicts] == [True, False]
    worked = Problem("0", "p", "7", verifier="math", raw_answer="Add them.\n#### 7")
    assert grade(worked, "7", verifier="synlogic", synlogic_path=str(tmp_path))[0].correct
    with pytest.raises(fgrpo.InputError, match="--synlogic-path"):
        grade(asked, "7")


@pytest.mark.slow
def test_one_file_may_mix_verifiers_in_training(model_folder, tmp_path):
    rows = [
        {"prompt": "1+1=", "answer": "2"},
        {"prompt": "a?", "answer": "A", "verifier": "choice"},
        {"prompt": "b?", "instruction_id_list": ["keywords:existence"], "kwargs": [{"keywords": ["b"]}]},
        load_problems("reasoning-gym:gcd@test").problems[0].row | {"prompt": "c?"},
    ]
    settings = {"steps": 1, "prompts_per_step": 4, "group_size": 32, "max_new_tokens": 6, "log_groups": 4}
    data = tiny.write_rows(tmp_path / "mixed.jsonl", rows)
    run = fgrpo.train(
        model=model_folder,
        data=data,
        out=tmp_path / "run",
        verifier_workers=1,
        prompt_template="{prompt}:",
        **settings,
    )
    rollouts = read_rows(run.out / "rollouts.jsonl")
    assert {row["prompt"] for row in rollouts} == {"1+1=:", "a?:", "b?", "c?:"}
    assert run.metrics[0]["verifier_failures"] == 0
    keyword = [(row["correct"], "b" in row["completion"]) for row in rollouts if row["prompt"] == "b?"]
    assert set(keyword) == {(True, True), (False, False)}


def test_the_game_of_24_needs_the_right_value(tmp_path, monkeypatch):
    """The stand-in accepts any value, as SynLogic's own verifier does."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ("task2verifier", "base", "base.data"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/data.py").write_text(
        "import json, types\nclass Data:\n"
        "  from_json_str = lambda text: types.SimpleNamespace(**json.loads(text))"
    )
    (tmp_path / "task2verifier.py").write_text(
        "class Any:\n  verify = lambda *_: True\nverifier_classes = {'mathador': Any}"
    )
    game = json.dumps({"metadata": {"numbers": [3, 3, 8, 8], "result": 24}})
    problem = Problem(
        "0", "p", None, {"data_source": "mathador", "extra_info": {"game_data_str": game}}, "synlogic"
    )
    replies = [f"```python\n{text}\n```" for text in ("8/(3-8/3)", "3+3+8+8", "3*8")]
    verdicts = grade(problem, *replies, synlogic_path=str(tmp_path))
    for name in ("task2verifier", "base", "base.data"):
        sys.modules.pop(name, None)
    assert [verdict.correct for verdict in verdicts] == [True, False, False]


@pytest.mark.parametrize(
    ("verifier", "completion", "gold", "correct"),
    [
        (
            "choice",
            r"Perhaps \boxed{B}. Then again it may be \boxed{D}, and I am unable to choose.",
            "D",
            False,
        ),
        ("choice", r"I get \boxed{B}. Checking gives \boxed{D}. I cannot decide.", "D", False),
        ("choice", r"It may be \boxed{B}. Wait, that is wrong. The answer is \boxed{D}.", "D", True),
        ("choice", "<answer>B</answer> It could also be <answer>D</answer>", "D", False),
        ("math", r"So $\boxed{3}$. Alternatively, the answer is $\boxed{5}$.", "5", False),
        ("choice", r"It is \boxed{B}, though \boxed{D} is also possible.", "D", False),
        ("math", r"Maybe \boxed{3}. Another possibility is \boxed{4}.", "4", False),
        ("math", r"Maybe \boxed{3}. It could also be that the answer is \boxed{4}.", "4", False),
        ("math", r"Maybe \boxed{3}, or maybe x = \boxed{4}.", "4", False),
        ("math", r"Perhaps \boxed{3}. It may be \boxed{4}. Perhaps \boxed{4}.", "4", False),
        ("math", r"Perhaps \boxed{3}. It may be \boxed{4}. Checking confirms \boxed{4}.", "4", True),
        ("math", r"There are \boxed{12} seats. The largest that n can be is \boxed{4}.", "4", True),
        ("math", r"Each gets \boxed{12}. Shared equally: \boxed{4}", "4", True),
        ("math", r"The total is \boxed{120}. So the undecided voters number \boxed{45}.", "45", True),
        ("math", r"In all \boxed{10}. The ways where we cannot pick two reds are \boxed{4}.", "4", True),
        ("math", r"First \boxed{12}. So it is \boxed{4}. If you are not sure, ask!", "4", True),
        ("math", r"First $x=\boxed{3}$. Adding two gives \boxed{5}.", "5", True),
        ("math", r"It is \boxed{5}. Or maybe \boxed{5}.", "5", True),
        ("math", r"\boxed{\frac12}, which may be written as \boxed{0.5}", "0.5", True),
        ("math", r"\boxed{f(x)=2x \text{ for every real } x}", "f(x)=2x", True),
        ("math", r"\boxed{f(x)=2x \quad \forall x \in \mathbb{R}}", "f(x)=2x", True),
        ("math", r"\boxed{f(x)=2x \text{ for all real x}}", "f(x)=2x", True),
        ("math", r"\boxed{f(x)=2x \text{ for every odd } x}", "f(x)=2x", False),
    ],
)
def test_a_hedge_is_wrong_and_a_correction_or_a_remark_is_not(verifier, completion, gold, correct):
    assert grade(Problem("0", "p", gold, verifier=verifier), completion)[0].correct is correct

"""TRL's `GRPOTrainer` and transformers' `generate`, on our prompts in our order, with our verifier."""

from contextlib import ExitStack
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from fgrpo.model.prompts import PromptRenderer
from fgrpo.model.settings import PromptSettings
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.tasks.registry import create_verifier
from fgrpo.tasks.sources import load_problems
from fgrpo.training.curriculum import ShuffledEpochs
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verifier import Verifier
from speed.engine import Clock
from speed.workloads import Workload, alternating


def train(clock: Clock, workload: Workload, continuous: bool, micro_batch: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    render = PromptRenderer(tokenizer, PromptSettings())
    size = workload.prompts * workload.group_size
    everything = load_problems(workload.data).problems
    problems = ShuffledEpochs(everything, (0, SeedPurpose.DATA_ORDER)).draw(
        workload.prompts * (workload.steps + 2)
    )
    rows = [{"prompt": render(problem).text, "number": n} for n, problem in enumerate(problems)]

    def reward(completions: list[str], completion_ids: list[list[int]], number: list[int], **_: Any) -> Any:
        attempts = [
            problems[n].attempt(text, ids[-1] == tokenizer.eos_token_id)
            for n, text, ids in zip(number, completions, completion_ids, strict=True)
        ]
        groups = [attempts[i : i + workload.group_size] for i in range(0, size, workload.group_size)]
        rewards = [[verdict.reward for verdict in group] for group in verifier.grade(groups)]
        clock.record["active"] = fmean(len(set(group)) > 1 for group in rewards)
        clock.record["length"] = fmean(map(len, completion_ids))
        return [value for group in rewards for value in group]

    class Steps(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            step.enter_context(clock.step())
            step.enter_context(clock.phase("updating"))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.record["updating"] -= clock.record.pop("rolling")
            step.close()

    step = ExitStack()
    clock.time(GRPOTrainer, "_generate_and_score_completions", "rolling")
    clock.time(Verifier, "grade", "verifying")
    function = alternating if workload.all_active else None
    with TemporaryDirectory() as out, create_verifier(VerifierSettings(), function) as verifier:
        verifier.grade([[problems[0].attempt()]])  # starts its workers
        config = GRPOConfig(
            out,
            bf16=workload.dtype == "bfloat16",  # autocast over float32 weights, as ours
            use_cpu=not torch.cuda.is_available(),
            activation_checkpointing=False,
            use_transformers_continuous_batching=continuous,
            # Room for every rollout. Left alone, it would take half the machine's memory.
            transformers_continuous_batching_config={"num_blocks": 3 * size, "max_batch_tokens": 2048},
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=size // micro_batch,
            num_generations=workload.group_size,
            max_completion_length=workload.max_new_tokens,
            model_init_kwargs={"dtype": torch.float32},
            optim="adamw_torch_fused",
            lr_scheduler_type="constant",
            weight_decay=0.01,
            disable_dropout=True,
            shuffle_dataset=False,
            num_train_epochs=1,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        dataset = Dataset.from_list(rows)
        GRPOTrainer(
            workload.model, reward, config, dataset, processing_class=tokenizer, callbacks=[Steps()]
        ).train()


def evaluate(clock: Clock, workload: Workload, batch_size: int) -> None:
    """Like ours, it is timed from loading the model to the last verdict."""
    clock.note_memory_before(Verifier, "__exit__")
    plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    clock.time(Verifier, "grade", "verifying")
    while True:
        with clock.step(), create_verifier(VerifierSettings()) as verifier:
            tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
            model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
            model.to("cuda" if torch.cuda.is_available() else "cpu")
            render = PromptRenderer(tokenizer, PromptSettings())
            problems = load_problems(workload.data).problems[: workload.prompts]
            verifier.faults([problem.attempt() for problem in problems])
            # Sorted, so that a batch of two problems has the least padding.
            rows = sorted([*problems] * workload.group_size, key=lambda p: (len(render(p).tokens), p.id))
            for start in range(0, len(rows), batch_size):
                batch = rows[start : start + batch_size]
                prompts = {"input_ids": [render(problem).tokens for problem in batch]}
                inputs = tokenizer.pad(prompts, return_tensors="pt").to(model.device)
                with clock.phase("generating"):
                    output = model.generate(**inputs, **plain, max_new_tokens=workload.max_new_tokens)
                attempts = []
                for problem, ids in zip(batch, output[:, inputs.input_ids.shape[1] :].tolist(), strict=True):
                    finished = tokenizer.eos_token_id in ids
                    ids = ids[: ids.index(tokenizer.eos_token_id)] if finished else ids
                    clock.record["length"] += (len(ids) + finished) / len(rows)
                    attempts.append([problem.attempt(tokenizer.decode(ids), finished)])
                verifier.grade(attempts)

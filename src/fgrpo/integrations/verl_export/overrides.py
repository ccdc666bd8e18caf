"""A recipe's settings as verl's Hydra overrides, or the reasons why verl cannot run it."""

import re
from typing import Any

from fgrpo.config import MAY_CHANGE, Affects
from fgrpo.errors import InputError
from fgrpo.model.source import model_source
from fgrpo.objective.settings import ADVANTAGES, CORRECTNESS_ONLY
from fgrpo.rollout.settings import ToolSettings
from fgrpo.runtime.user_code import is_function_spec
from fgrpo.tasks.registry import task_model
from fgrpo.training.settings import OptimizerSettings, TrainSettings
from fgrpo.verifiers.settings import VerifierSettings

# What the export gives to verl. Any other setting must have its default, unless it changes no result.
EXPORTED = {
    *TrainSettings.tagged(Affects.PROBLEMS, Affects.GRADING, Affects.PROMPTS),
    *OptimizerSettings.model_fields,
    *(
        "model",
        "out",
        "steps",
        "epochs",
        "prompts_per_step",
        "group_size",
        "updates_per_step",
        "seed",
        "inherit",
    ),
    *("dynamic_sampling", "max_new_tokens", "temperature", "trust_remote_code", "verifier_workers"),
    *("micro_batch_tokens", "lora_rank", "lora_alpha", "lora_targets", "algorithm", "gamma", "advantage"),
    *("surrogate", "ratio_min", "ratio_max", "aggregation", "kl_coef", "entropy_coef", "overlong_buffer"),
    *("overlong_penalty", "eval_every", "eval_samples", "save_every", "keep_checkpoints", "log_to"),
    *(
        "pass_k",
        "positive_advantage_weight",
        "min_focal_weight",
        "importance_sampling_level",
        "eval_at_start",
        "rewards",
    ),
} - {
    "chat",
    "optimizer",
    "lr_scheduler",
    "rare_trajectories",
    "sources",
    "data_weights",
    *ToolSettings.model_fields,
}
_ONE_VALUE = ("chat", "dtype", "simko")  # a recipe may spell out what verl does anyway; see the rules below

_AGGREGATIONS = {
    "token_mean": "token-mean",
    "sequence_mean": "seq-mean-token-mean",
    "constant": "seq-mean-token-sum-norm",
}
_LOSS_MODES = {("clip", "token"): "vanilla", ("cispo", "token"): "cispo", ("clip", "sequence"): "gspo"}
_REASONS = dict.fromkeys(["tools", "environment_factory"], "verl needs its own tool classes and agent loop.")
_NO_DUAL_CLIP = 1e9  # above e^20, where verl caps the ratio


def check_expressible(settings: TrainSettings) -> None:
    allowed = {*EXPORTED, *_ONE_VALUE, *TrainSettings.tagged(MAY_CHANGE, but=~MAY_CHANGE)}
    usual = TrainSettings.from_values({key: getattr(settings, key) for key in EXPORTED}).model_dump()
    faults = [
        f"{key}: {_REASONS.get(key, 'verl has no such setting.')}"
        for key in settings.differences(usual, [key for key in usual if key not in allowed])
    ]
    rules = [
        (task_model(settings.model), "model: a task's untrained model exists only in `fgrpo train`."),
        (
            isinstance(settings.gamma, str),
            "gamma: verl does not give an estimator the step, so it cannot follow a schedule.",
        ),
        (
            settings.parts.advantage == "smoothed",
            "advantage: smoothed reads log-probabilities, which verl does not give an estimator.",
        ),
        (
            settings.parts.advantage not in ADVANTAGES,
            "advantage: the export cannot carry your function. Give the script "
            "+algorithm.focal_advantage=FILE.py:FUNCTION instead.",
        ),
        (settings.parts.simko, "simko: verl does not give its loss the likeliest tokens' log-probabilities."),
        (
            (settings.parts.surrogate, settings.parts.importance_sampling_level) not in _LOSS_MODES,
            "importance_sampling_level: verl has a sequence-level ratio only with the clip surrogate.",
        ),
        (settings.mixed, "data, eval_data: the export takes one source for each."),
        (settings.push_to_hub, "push_to_hub: verl uploads nothing."),
        (settings.chat is False, "chat: verl always applies a chat template."),
        (settings.dtype == "float32", "dtype: verl samples and trains in bfloat16."),
        (settings.steps == 0, "steps: verl needs at least one."),
        ((settings.lora_alpha or 0) % 1, "lora_alpha: verl takes a whole number."),
        (
            settings.prompts_per_step % settings.updates_per_step,
            "updates_per_step: verl's mini-batches are equal, so it must divide prompts_per_step.",
        ),
    ]
    faults += [message for broken, message in rules if broken]
    if faults:
        raise InputError("verl cannot run this recipe.\n" + "\n".join(faults))


def custom_verifier(settings: TrainSettings) -> bool:
    return is_function_spec(settings.verifier or "")


def overrides(
    settings: TrainSettings, prompt_tokens: int, new_tokens: int, validates: bool
) -> dict[str, Any]:
    """Return all overrides except for paths and machine counts, which the script fills in when it runs."""
    sections = {
        "algorithm": _algorithm(settings),
        "data": {
            "train_batch_size": settings.prompts_per_step,
            "max_prompt_length": prompt_tokens,
            "max_response_length": new_tokens,
            "filter_overlong_prompts": settings.max_prompt_tokens is not None,
            "seed": settings.seed,
            "trust_remote_code": settings.trust_remote_code,
            "+apply_chat_template_kwargs.enable_thinking": settings.thinking,
        },
        "actor_rollout_ref.model": _model(settings),
        "actor_rollout_ref.actor": _actor(settings, prompt_tokens, new_tokens),
        "actor_rollout_ref.rollout": {
            "name": "vllm",
            "n": settings.group_size,
            "temperature": settings.temperature,
            "seed": settings.seed,
            "tensor_model_parallel_size": 1,
            "max_model_len": prompt_tokens + new_tokens,
            "load_format": "safetensors" if settings.lora_rank else None,
            "agent.default_agent_loop": "fgrpo",
            "val_kwargs.do_sample": True,
            "val_kwargs.temperature": settings.temperature,
            "val_kwargs.n": settings.eval_samples,
        },
        "reward": _reward(settings, new_tokens),
        "trainer": {
            "total_training_steps": settings.steps,
            "total_epochs": settings.steps,  # so that the steps run out first
            "val_before_train": validates and settings.eval_at_start,
            "test_freq": (settings.eval_every or settings.steps) if validates else -1,
            "save_freq": settings.save_every or settings.steps,  # verl's only model is a checkpoint
            "max_actor_ckpt_to_keep": settings.keep_checkpoints,
            "logger": ["console", "file", *settings.log_to],
            "checkpoint_callback_class": "fgrpo.integrations.verl_hooks.SaveAdapter"
            if settings.lora_rank
            else None,
            "project_name": "fgrpo",
        },
    }
    return {
        f"{'+' * key.startswith('+')}{section}.{key.lstrip('+')}": value
        for section, values in sections.items()
        for key, value in values.items()
        if value is not None
    }


def hydra_value(value: Any) -> str:
    """Format a value in the grammar of Hydra's command line."""
    if isinstance(value, list):
        return f"[{','.join(map(hydra_value, value))}]"
    if not isinstance(value, str):
        return repr(value)
    if re.fullmatch(r"(?!(true|false|null|inf|nan)$)[a-z/][\w./:-]*", value, re.ASCII | re.IGNORECASE):
        return value
    if "${" in value:  # verl resolves its config more than once, so no escape would last
        raise InputError(f"verl would read the ${{ in {value!r:.60} as a reference to another setting.")
    # A backslash counts only before a quote or the end.
    escaped = re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + found[2].replace('"', r"\""), value)
    return f'"{escaped}"'


def _algorithm(settings: TrainSettings) -> dict[str, Any]:
    threshold = settings.success_threshold if custom_verifier(settings) else None
    hides_correctness = settings.rewards or settings.overlong_buffer or custom_verifier(settings)
    rule = settings.parts.advantage
    kwargs = settings.model_dump(
        include={"pass_k", "positive_advantage_weight", "min_focal_weight"}, exclude_defaults=True
    )
    return {
        "adv_estimator": "fgrpo",
        "+focal_advantage": rule if rule in CORRECTNESS_ONLY else None,
        **{f"+focal_advantage_kwargs.{key}": value for key, value in kwargs.items()},
        "+focal_gamma": settings.gamma,
        "+focal_reward": "acc" if hides_correctness else None,
        "+focal_threshold": threshold,
        "norm_adv_by_std_in_grpo": settings.parts.advantage == "standardized",
        "use_kl_in_reward": False,
        "filter_groups.enable": settings.dynamic_sampling,
        "filter_groups.metric": "acc" if settings.dynamic_sampling else None,
    }


def _model(settings: TrainSettings) -> dict[str, Any]:
    lora = {
        "lora_rank": settings.lora_rank,
        "lora_alpha": int(settings.lora_alpha or 2 * settings.lora_rank),
        "target_modules": settings.lora_targets or "all-linear",
    }
    model = {
        "path": model_source(settings.model),
        "trust_remote_code": settings.trust_remote_code,
        "external_lib": "fgrpo.integrations.verl_hooks",  # registers the agent loop
    }
    return model | (lora if settings.lora_rank else {})


def _actor(settings: TrainSettings, prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
    parts = settings.parts
    return {
        "optim.lr": settings.peak_lr,
        "optim.lr_warmup_steps": settings.lr_warmup_steps,
        "optim.weight_decay": settings.weight_decay,
        "optim.clip_grad": settings.max_grad_norm,
        "ppo_mini_batch_size": settings.prompts_per_step // settings.updates_per_step,
        "policy_loss.loss_mode": _LOSS_MODES[parts.surrogate, parts.importance_sampling_level],
        # Distances from 1, for CISPO too.
        "clip_ratio_low": round(1 - parts.ratio_min, 12),
        "clip_ratio_high": round(parts.ratio_max - 1, 12),
        "clip_ratio_c": _NO_DUAL_CLIP,
        "loss_agg_mode": _AGGREGATIONS[parts.aggregation],
        "loss_scale_factor": new_tokens if parts.aggregation == "constant" else None,
        "use_kl_loss": settings.kl_coef > 0,
        "kl_loss_coef": settings.kl_coef,
        "kl_loss_type": "low_var_kl",
        "entropy_coeff": settings.entropy_coef,
        "use_dynamic_bsz": True,
        "ppo_max_token_len_per_gpu": max(settings.micro_batch_tokens or 16384, prompt_tokens + new_tokens),
        "checkpoint.save_contents": ["model", "optimizer", "extra", "hf_model"],
    }


def _reward(settings: TrainSettings, new_tokens: int) -> dict[str, Any]:
    verifier = settings.model_dump(include={*VerifierSettings.model_fields, "rewards"}, exclude_defaults=True)
    overlong = {
        "+reward_kwargs.max_resp_len": new_tokens,
        "+reward_kwargs.overlong_buffer_cfg.enable": True,
        "+reward_kwargs.overlong_buffer_cfg.len": settings.overlong_buffer,
        "+reward_kwargs.overlong_buffer_cfg.penalty_factor": settings.overlong_penalty,
        "+reward_kwargs.overlong_buffer_cfg.log": False,
    }
    return {
        "custom_reward_function.path": "pkg://fgrpo.integrations.verl",
        "custom_reward_function.name": "compute_score",
        **{f"+custom_reward_function.reward_kwargs.{key}": value for key, value in verifier.items()},
        "reward_manager.source": "importlib",
        "reward_manager.module.path": "pkg://fgrpo.integrations.verl_rewards",
        "reward_manager.name": "RewardManager",
        **(overlong if settings.overlong_buffer else {}),
    }

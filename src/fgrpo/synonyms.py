"""What TRL and verl call our settings. The nearest spelling of such a name is often the wrong setting."""

# A name of verl's is given by its last parts, as many as make it unambiguous.
_THEIRS = {
    "model": "model_name_or_path model_name model.path",
    "data": "train_dataset dataset_name datasets train_files",
    "eval_data": "eval_dataset val_files",
    "out": "output_dir default_local_dir",
    "steps": "max_steps total_training_steps",
    "epochs": "num_train_epochs total_epochs",
    "prompts_per_step": "per_device_train_batch_size generation_batch_size train_batch_size",
    "group_size": "num_generations rollout.n",
    "updates_per_step": "num_iterations steps_per_generation ppo_mini_batch_size ppo_epochs",
    "micro_batch_tokens": "gradient_accumulation_steps ppo_micro_batch_size_per_gpu "
    "ppo_max_token_len_per_gpu",
    "dynamic_sampling": "filter_groups.enable",
    "max_prompt_tokens": "max_prompt_length",
    "max_new_tokens": "max_completion_length max_response_length",
    "algorithm": "loss_type adv_estimator",
    "advantage": "scale_rewards norm_adv_by_std_in_grpo focal_advantage",
    "gamma": "focal_gamma",
    "kl_coef": "beta kl_loss_coef use_kl_loss",
    "entropy_coef": "entropy_coeff",
    "ratio_min": "epsilon clip_ratio clip_ratio_low",
    "ratio_max": "epsilon_high clip_ratio_high",
    "aggregation": "loss_agg_mode",
    "mask_truncated": "mask_truncated_completions",
    "lr": "learning_rate optim.lr",
    "lr_scheduler": "lr_scheduler_type warmup_style",
    "lr_warmup_steps": "warmup_steps warmup_ratio lr_warmup_steps_ratio",
    "max_grad_norm": "grad_clip",
    "optimizer": "optim",
    "dtype": "bf16 fp16 torch_dtype",
    "activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "lora_rank": "lora_r use_peft",
    "lora_targets": "lora_target_modules target_modules",
    "verifier": "custom_reward_function.path",
    "rewards": "reward_funcs reward_weights",
    "max_turns": "max_tool_calling_iterations max_assistant_turns",
    "engine": "use_vllm vllm_mode rollout.name",
    "endpoint": "vllm_server_base_url",
    "vllm_args": "vllm_gpu_memory_utilization gpu_memory_utilization vllm_tensor_parallel_size",
    "eval_every": "eval_steps test_freq",
    "eval_at_start": "eval_on_start val_before_train",
    "eval_samples": "num_generations_eval val_kwargs.n",
    "keep_best": "load_best_model_at_end metric_for_best_model",
    "save_every": "save_steps save_freq",
    "keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "resume": "resume_from_checkpoint resume_mode",
    "log_to": "report_to trainer.logger",
}
_OURS = {theirs: ours for ours, names in _THEIRS.items() for theirs in names.split()}


def our_name(name: str) -> str | None:
    """Return our setting for one of TRL's or verl's, which may be written as a flag or a Hydra override."""
    parts = name.lstrip("+-").partition("=")[0].replace("-", "_").split(".")
    own = parts[-1] if len(parts) > 1 and parts[-1] in _THEIRS else None
    return _OURS.get(".".join(parts[-2:])) or _OURS.get(parts[-1]) or own

"""What to suggest for a key that a config does not have."""

import difflib
from collections.abc import Sequence

from jengine.errors import suggest

# For each key, what TRL, PEFT, Axolotl and common habit call it. They are only hints, since the meanings differ.
OTHER_NAMES = {
    "model.name": "base_model model_name model_name_or_path model_id pretrained_model_name_or_path",
    "model.revision": "model_revision revision_of_model",
    "model.tokenizer": "tokenizer_config tokenizer_name tokenizer_name_or_path tokenizer_path",
    "model.dtype": "torch_dtype bf16 fp16 bfloat16 mixed_precision precision",
    "model.lora": "use_peft use_lora peft_config",
    "model.lora.rank": "r lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.targets": "target_modules lora_target_modules lora_target_linear lora_target",
    "model.lora.experts": "target_parameters lora_target_parameters",
    "model.lora.tokens": "trainable_token_indices modules_to_save lora_modules_to_save",
    "model.new_tokens": "special_tokens additional_special_tokens add_special_tokens new_special_tokens",
    "model.adapter": "lora_model_dir adapter_name_or_path",
    "model.quantize": "quantise quantization load_in_4bit load_in_8bit bnb_4bit_quant_type quantization_bit",
    "model.freeze": "unfrozen_parameters frozen_parameters",
    "model.overrides": "model_init_kwargs overrides_of_model_config",
    "data.train": "dataset datasets dataset_name dataset_path train_dataset train_file data_files",
    "data.eval": "test_datasets eval_dataset validation_file eval_file val validation",
    "data.eval_share": "val_set_size val_size test_size validation_split_percentage",
    "data.columns": "dataset_text_field field_messages",
    "data.max_length": "sequence_len max_seq_length max_seq_len seq_len cutoff_len block_size",
    "data.overlong": "truncation_mode excess_length_strategy",
    "data.chat_template": "chat_template_path chat_template_jinja",
    "data.template_args": "chat_template_kwargs enable_thinking",
    "loss.name": "loss_type pref_loss",
    "loss.sft_coef": "rpo_alpha cpo_alpha loss_weights pref_ftx",
    "loss.gamma": "simpo_gamma",
    "loss.center_coef": "center_rewards_coefficient",
    "loss.teacher": "teacher_model_name_or_path teacher_model",
    "train.steps": "max_steps num_steps",
    "train.epochs": "num_train_epochs num_epochs",
    "train.batch_size": "per_device_train_batch_size micro_batch_size global_batch_size gradient_accumulation_steps",
    "train.seed": "data_seed",
    "train.eval_every": "eval_steps eval_strategy evals_per_epoch",
    "train.dpo_beta": "beta rl_beta",
    "train.packing": "sample_packing padding_free",
    "train.recompute": "gradient_checkpointing activation_checkpointing",
    "rl.reward": "reward_funcs reward_fn reward_function rewards",
    "rl.environment": "environment_factory env",
    "rl.max_turns": "max_tool_calling_iterations",
    "rl.group_size": "num_generations",
    "rl.max_tokens": "max_completion_length max_new_tokens",
    "rl.eval_samples": "num_generations_eval",
    "rl.loss": "importance_sampling_level",
    "rl.clip_high": "epsilon_high",
    "rl.mask_truncated": "mask_truncated_completions",
    "rl.minibatches": "steps_per_generation",
    "rl.passes": "num_iterations ppo_epochs",
    "optimizer.name": "optim",
    "optimizer.learning_rate": "lr",
    "optimizer.warmup_steps": "warmup warmup_ratio num_warmup_steps",
    "optimizer.decay": "lr_scheduler_type lr_scheduler scheduler schedule",
    "optimizer.final_ratio": "cosine_min_lr_ratio min_lr_rate min_lr",
    "optimizer.weight_decay": "wd",
    "optimizer.beta1": "adam_beta1 b1 betas",
    "optimizer.beta2": "adam_beta2 b2",
    "optimizer.eps": "adam_epsilon epsilon",
    "optimizer.max_grad_norm": "gradient_clipping grad_clip",
    "mesh.data": "fsdp fsdp_config deepspeed dp_shard_size",
    "mesh.replica": "dp_replicate_size",
    "mesh.context": "context_parallel_size sequence_parallel_degree",
    "mesh.tensor": "tensor_parallel_size tensor_parallel_degree tp_size",
    "checkpoint.every": "save_steps save_strategy saves_per_epoch",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.keep_best": "load_best_model_at_end metric_for_best_model",
    "log.tensorboard": "use_tensorboard logging_dir",
    "log.wandb": "wandb_project report_to use_wandb",
    "log.samples": "eval_table_size do_causal_lm_eval log_completions",
    "output_dir": "resume_from_checkpoint auto_resume_from_checkpoints out_dir save_dir",
}
_MEANT = {name: key for key, names in OTHER_NAMES.items() for name in names.split()}


def hint(key: str, keys: Sequence[str]) -> str:
    """The end of a message about the unknown `key`. `keys` are those that exist."""
    section, _, name = key.rpartition(".")
    name = name.lstrip("-").replace("-", "_").lower()
    if (meant := _meant(key, section, name, keys)) in keys:
        return f"did you mean {meant!r}?"
    return suggest(key, [known for known in keys if known.startswith(f"{section}.")] or keys)


def _meant(key: str, section: str, name: str, keys: Sequence[str]) -> str | None:
    same_name = [known for known in keys if known.rpartition(".")[2] == name]
    if same_name:
        return max(same_name, key=lambda known: difflib.SequenceMatcher(None, key, known).ratio())
    # Under another trainer's section, such as `peft_config.r`, the last part says more than the first.
    return _MEANT.get(name) or _MEANT.get(section)

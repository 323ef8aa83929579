"""Hugging Face's Trainer on a tiny random BERT. In its first life, rank 1 fails in step 3."""

import os
import sys

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Fault(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if checkpoint is None and state.global_step == 2:
            torch.distributed.barrier()
            if args.process_index == 1:
                raise RuntimeError("the planned failure")


torch.manual_seed(0)
config = BertConfig(
    vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
)
records = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (64, 8))]
arguments = TrainingArguments(
    sys.argv[1], max_steps=4, save_steps=2, logging_steps=1, use_cpu=True, ddp_backend="gloo"
)
checkpoint = get_last_checkpoint(arguments.output_dir)
print(f"resumes from {checkpoint} with {arguments.world_size} ranks")
trainer = Trainer(BertForMaskedLM(config), arguments, train_dataset=records, callbacks=[Fault()])
trainer.train(resume_from_checkpoint=checkpoint)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.stdout.flush()
# Gloo's threads outlive the group, and abort the process if they free a tensor while Python
# shuts down. Leaving at once gives them no such moment.
os._exit(0)

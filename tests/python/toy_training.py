"""A short run of transformers' Trainer, in which every kind of state changes the result."""

import random

import forked_jobs
import numpy as np
import torch
import transformers as hf
from toy_models import tokenizer, toy

from mstore.transformers import Trainer

STEPS = 7
EXAMPLES = torch.randint(3, 40, (16, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in EXAMPLES]

# Imported once, before the jobs are forked.
_ = hf.GPT2LMHeadModel, hf.BertTokenizer, hf.Seq2SeqTrainer


def model(**changes):
    torch.manual_seed(1)
    return toy("gpt2", **{"num_hidden_layers": 1} | changes)


def noisy_loss(outputs, labels, num_items_in_batch=None):
    loss = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    return loss * (1 + random.random() + np.random.rand())


class Killer(hf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            forked_jobs.die()


def arguments(output, cls=hf.TrainingArguments, **changes):
    settings = {
        "max_steps": STEPS,
        "save_steps": 2,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 2 if torch.distributed.is_initialized() else 4,
        "per_device_eval_batch_size": 16,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return cls(str(output), **settings | changes)


def trainer(output, *, cls=Trainer, build=model, kill_at=None, callbacks=(), scores=None, args=None, **options):
    """`scores` gives the metric of each step, and makes it evaluate at each checkpoint."""
    args = dict(args or {})
    if scores is not None:
        args |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}
        options["compute_metrics"] = lambda _: {"score": scores[made.state.global_step]}
    made = cls(
        model=build(),
        args=arguments(output, **args),
        train_dataset=DATA,
        eval_dataset=DATA[:2],
        processing_class=tokenizer(),
        data_collator=hf.default_data_collator,
        compute_loss_func=noisy_loss,
        callbacks=[*callbacks, *([Killer(kill_at)] if kill_at else [])],
        **options,
    )
    # Ranks that drew the same numbers would hide one's state given to another.
    hf.set_seed(10 + made.args.process_index)
    return made


def outcome(trainer):
    def whole(value):
        return value.full_tensor() if hasattr(value, "full_tensor") else value

    moments = trainer.optimizer.state_dict()["state"]
    return {
        "weights": {name: whole(value) for name, value in trainer.model.state_dict().items()},
        "moments": {number: {key: whole(value) for key, value in own.items()} for number, own in moments.items()},
        "losses": [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry],
        "is_sharded": any(hasattr(each, "full_tensor") for each in trainer.model.parameters()),
        "scaler": trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
    }


def job(output, *, resume=None, ranks=1, prepare=None, **options):
    """The outcome on each rank. `prepare` gets the trainer first."""

    def work():
        made = trainer(output, **options)
        if prepare is not None:
            prepare(made)
        made.train(resume)
        return outcome(made)

    return forked_jobs.run(work, ranks)

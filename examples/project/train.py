"""Tunes distilgpt2's last layer, and goes on from the newest checkpoint if it is started again."""

from pathlib import Path

import rhymes
import transformers

OUTPUTS = Path("outputs")


class NameNewest(transformers.TrainerCallback):
    """A checkpoint that a kill has cut short is then never used."""

    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            (OUTPUTS / "newest.draft").write_text(f"checkpoint-{state.global_step}")
            (OUTPUTS / "newest.draft").replace(OUTPUTS / "newest")


arguments = transformers.TrainingArguments(
    OUTPUTS,
    max_steps=6,
    save_steps=2,
    per_device_train_batch_size=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
)
with arguments.main_process_first(local=False):
    lines = rhymes.tokenized_lines()
model = transformers.AutoModelForCausalLM.from_pretrained(rhymes.MODEL)
model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
trainer = transformers.Trainer(model, arguments, train_dataset=lines, callbacks=[NameNewest()])
newest = OUTPUTS / "newest"
trainer.train(str(OUTPUTS / newest.read_text()) if newest.exists() else None)
if trainer.is_world_process_zero():
    (OUTPUTS / "done").touch()

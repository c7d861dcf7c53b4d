dataset_type: sft

data:
  batch_size: 8  # rows per step

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # small enough for a CPU
  tuning: lora
  qlora_rank: 16

trainer:
  num_epochs: 2
  learning_rate: 5e-4  # for LoRA; full tuning has a far lower default

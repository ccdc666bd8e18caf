# What the maze studies share: the starting model and the budget. It is a plain recipe, not a study.
model: maze:small
data: maze:11
out: runs/studies/maze
seed: 100
sft_steps: 2000

steps: 250
prompts_per_step: 32
group_size: 8
lr: 1e-4
gamma: 0

eval_every: 0
sampling_batch_size: 256

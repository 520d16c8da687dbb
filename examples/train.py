"""A training loop with autocast, clipping, a compiled optimizer and a schedule."""

import torch
from torch import nn

import torch_accy

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
points = torch.randn(256, 16, device=device)
labels = points[:, :4].argmax(1)

model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 4)).to(device)
torch_accy.compile(model)

# A rate that is a tensor can change without a new compilation.
optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.02, device=device))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10)


@torch_accy.compile
def update() -> None:
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


for step in range(10):
    with torch.autocast(device, torch.bfloat16):
        loss = nn.functional.cross_entropy(model(points), labels)
    loss.backward()
    update()
    optimizer.zero_grad()
    schedule.step()
    print(f"step {step}: loss {loss.item():.3f}")

"""Fits a PyTorch model with whelp's AdamW, which also clips the gradients and scales the loss."""

import torch
import whelp.torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.GELU(), torch.nn.Linear(64, 1)).to(device)
x = torch.linspace(-3, 3, 256, device=device).unsqueeze(1)

optimizer = whelp.torch.AdamW(model.parameters(), lr=0.03, max_norm=1.0, loss_scale=whelp.torch.LossScaling())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=300)
for step in range(1, 301):
    loss = torch.nn.functional.mse_loss(model(x), x.sin())
    torch.autograd.backward(optimizer.scale(loss))
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % 100 == 0 and (check := optimizer.last_check):
        print(f"step {step}: loss {loss.item():.5f}, gradient norm {check.norm.item():.5f}")

"""nanoGPT with squared ReLU, QK-norm and a soft cap on its logits, defined in Python.

Run it as `python nanogpt.py TEXT_FILE [STEPS]`. Without a file, it reads its own source for a few steps.
"""

import math
import sys

import whelp
from whelp import nn


class NanoGPT(nn.Definition):
    expansion: int = 4
    soft_cap: float = 30.0

    def block(self, scope: nn.Scope, x: nn.Value, sizes: nn.Sizes) -> nn.Value:
        # Projections into the residual stream start smaller, so that its variance does not grow with depth.
        std = 0.02 / math.sqrt(2 * sizes.layers)

        normed = nn.layer_norm(scope / "ln_1", x, bias=False)
        qkv = nn.linear(scope / "attn.qkv", normed, 3 * sizes.width, bias=False)
        mixed = nn.causal_attention(scope / "attn", qkv, heads=sizes.heads, qk_norm=True, dropout=sizes.dropout)
        x = x + nn.dropout(nn.linear(scope / "attn.out", mixed, sizes.width, bias=False, std=std), sizes.dropout)

        normed = nn.layer_norm(scope / "ln_2", x, bias=False)
        hidden = nn.relu(nn.linear(scope / "mlp.up", normed, self.expansion * sizes.width, bias=False)) ** 2
        return x + nn.dropout(nn.linear(scope / "mlp.down", hidden, sizes.width, bias=False, std=std), sizes.dropout)

    def logits(self, root: nn.Scope, sizes: nn.Sizes) -> nn.Logits:
        words = nn.table(root / "wte", sizes.vocabulary, sizes.width)
        positions = nn.table(root / "wpe", sizes.context, sizes.width)
        x = nn.checkpoint(nn.dropout(nn.token_embedding(words) + nn.position_embedding(positions), sizes.dropout))
        for layer in range(sizes.layers):
            x = nn.checkpoint(self.block(root / "h" / layer, x, sizes))
        return nn.output_head(nn.layer_norm(root / "ln_f", x, bias=False), words, soft_cap=self.soft_cap)


if __name__ == "__main__":
    text = sys.argv[1] if len(sys.argv) > 1 else __file__
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 2000 if len(sys.argv) > 1 else 20

    # The preset gives the sizes and the schedule. With resume=True, running this again continues the run.
    result = whelp.train(text, definition=NanoGPT(), model="gpt2-tiny", steps=steps, out="nanogpt", resume=True)
    with whelp.load(result.out, definition=NanoGPT) as model:
        print(model.generate("\n", max_tokens=200))

"""`harden`: fine-tune against a panel, choose the weights, and judge them as an adversary would."""

"""What sparse tensors need beyond being sent: optimizer steps, collating, gathering rows, and DDP."""

"""The live view of a training run, in visdom."""

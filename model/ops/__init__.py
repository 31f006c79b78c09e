"""RoI pooling and NMS for every device, and the speed tricks that the model files leave out."""

"""What TensorRT-LLM's own proxy does besides handing requests off."""
